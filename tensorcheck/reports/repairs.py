"""The text of `repair`: what was changed, what was left, and then the scan of the copy."""

from collections.abc import Iterator

from click import style

from tensorcheck.records.repairs import RepairReport
from tensorcheck.reports.findings import badge, finding_lines, place_of
from tensorcheck.reports.text import scan_lines
from tensorcheck.words import below, counted, printable

INDENT = " " * 12


def repair_lines(report: RepairReport, *, quiet: bool = False) -> Iterator[str]:
    def entry(label: str, path: str, tensor: str | None, detail: str) -> Iterator[str]:
        name = below(path, report.written) if path.startswith(f"{report.written}/") else path
        yield f"  {label}  {printable(name if tensor is None else f'{tensor}  in {name}')}"
        yield INDENT + printable(detail)

    if not quiet:
        changes = f"with {counted(len(report.changes), 'change')}" if report.changes else "with no change"
        yield f"wrote {printable(report.written)}, {changes}"
        for change in report.changes:
            yield from entry(style(f"{change.action:8}", bold=True), change.path, change.tensor, change.description)
    for left in report.unmended:
        yield from entry(style(f"{'left':8}", fg="yellow"), left.path, left.tensor, left.reason)
    yield from scan_lines(report.scan, quiet=quiet)
    yield from finding_lines(report.findings[len(report.scan.findings) :], place_of)
    if report.opened and not quiet:
        yield f"the safetensors library opens {counted(len(report.opened), 'file')}"
    if report.verdict != report.scan.verdict:
        yield f"{badge(report.verdict.upper())}: the repair as a whole"
