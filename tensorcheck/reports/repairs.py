"""The text of `repair`: what was changed, what was left, and then the scan of the copy."""

from collections.abc import Iterator
from itertools import groupby

from click import style

from tensorcheck.paths import below, join
from tensorcheck.records.repairs import RepairReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, finding_lines, gap_lines
from tensorcheck.reports.text import scan_lines
from tensorcheck.words import counted, printable

INDENT = " " * 12
SHOWN = 20  # of one kind in a row


def repair_lines(report: RepairReport, view: View) -> Iterator[str]:
    def entries(word: str, items: list[tuple[str, str | None, str]]) -> Iterator[str]:
        label = style(f"{word:8}", fg="yellow" if word == "left" else None, bold=True)
        for path, tensor, detail in items[:SHOWN]:
            name = below(path, report.written) if path.startswith(join(report.written, "")) else path
            yield f"  {label}  {printable(name if tensor is None else f'{tensor}  in {name}')}"
            yield INDENT + printable(detail)
        if len(items) > SHOWN:
            yield f"  {label}  and {len(items) - SHOWN:,} more, which --format json lists"

    if not view.quiet:
        changes = f"with {counted(len(report.changes), 'change')}" if report.changes else "with no change"
        yield f"wrote {printable(report.written)}, {changes}"
        for action, alike in groupby(report.changes, lambda change: change.action):
            yield from entries(action, [(change.path, change.tensor, change.description) for change in alike])
    yield from entries("left", [(left.path, left.tensor, left.reason) for left in report.unmended])
    yield from scan_lines(report.scan, view)
    yield from finding_lines(report.findings[len(report.scan.findings) :])
    if not view.quiet:
        yield from gap_lines(report.not_checked[len(report.scan.not_checked) :])
        if report.opened:
            yield f"the safetensors library can open {counted(len(report.opened), 'file')}"
    if report.verdict != report.scan.verdict:
        yield f"{badge(report.verdict.upper())}: the repair as a whole"
