"""CSV: a row for each finding, or for each tensor."""

import csv
import io
from collections.abc import Iterable, Iterator

from tensorcheck.records import ScanReport
from tensorcheck.reports.text import STATISTICS
from tensorcheck.words import printable

FORMULA_STARTS = ("=", "+", "-", "@")


def finding_lines(report: ScanReport) -> Iterator[str]:
    """A checkpoint without findings has a row too, and so has all that was not checked or was suppressed."""
    yield _line(("checkpoint", "verdict", "severity", "rule", "path", "tensor", "index", "message"))
    for checkpoint in report.checkpoints:
        rows = [(f.severity, f.rule, f.path, f.tensor, f.index, f.message) for f in checkpoint.findings]
        yield from (_line((checkpoint.path, checkpoint.verdict, *row)) for row in rows)
        if not rows:
            yield _line((checkpoint.path, checkpoint.verdict, *[None] * 6))
    for gap in report.not_checked:
        yield _line(
            (None, "incomplete" if gap.blocking else None, "not-checked", None, gap.path, None, None, gap.reason)
        )
    for item in report.suppressed:
        yield _line((None, None, "suppressed", item.rule, None, None, None, f"{item.count}: {item.reason}"))


def tensor_lines(report: ScanReport) -> Iterator[str]:
    fields = "name", "dtype", "shape", "count", *STATISTICS
    yield _line(("checkpoint", "verdict", "path", *fields))
    for checkpoint in report.checkpoints:
        for file in checkpoint.files:
            for tensor in file.tensors:
                yield _line((checkpoint.path, checkpoint.verdict, file.path, *(getattr(tensor, f) for f in fields)))


def _line(cells: Iterable[object]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(map(_cell, cells))
    return line.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run a name such as `=cmd|...`, unless it comes after an apostrophe."""
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(FORMULA_STARTS) + printable(value)
    return list(value) if isinstance(value, tuple) else value
