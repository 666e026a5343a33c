"""CSV: a row for each finding, or for each tensor."""

import csv
import io
from collections.abc import Iterable, Iterator

from tensorcheck.records import ScanReport
from tensorcheck.records.columns import FIELDS
from tensorcheck.reports import View
from tensorcheck.words import printable

FORMULA_STARTS = ("=", "+", "-", "@")


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    return _tensor_lines(report) if view.in_full else _finding_lines(report)


def _finding_lines(report: ScanReport) -> Iterator[str]:
    """Gives a row for each finding, each checkpoint without any, and all that was not checked or was suppressed."""
    yield _line(("checkpoint", "verdict", "severity", "rule", "path", "tensor", "index", "message"))
    for checkpoint in report.checkpoints:
        rows = [(f.severity, f.rule, f.path, f.tensor, f.index, f.message) for f in checkpoint.findings]
        yield from (_line((checkpoint.path, checkpoint.verdict, *row)) for row in rows)
        if not rows:
            yield _line((checkpoint.path, checkpoint.verdict, *[None] * 6))
    for gap in report.not_checked:
        verdict = "incomplete" if gap.blocking else None
        yield _line((None, verdict, "not-checked", None, gap.path, None, None, gap.reason))
    for item in report.suppressed:
        yield _line((None, None, "suppressed", item.rule, None, None, None, f"{item.count}: {item.reason}"))


def _tensor_lines(report: ScanReport) -> Iterator[str]:
    yield _line(("checkpoint", "verdict", "path", *FIELDS))
    for checkpoint in report.checkpoints:
        for file in checkpoint.files:
            for tensor in file.tensors:
                yield _line((checkpoint.path, checkpoint.verdict, file.path, *(getattr(tensor, f) for f in FIELDS)))


def _line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_cell, cells))
    return line.getvalue()


def _cell(value: object) -> object:
    """Escapes text. A spreadsheet would run a name such as `=cmd|...`, unless it comes after an apostrophe."""
    if isinstance(value, str):
        return f"'{printable(value)}" if value.lstrip().startswith(FORMULA_STARTS) else printable(value)
    return list(value) if isinstance(value, tuple) else value
