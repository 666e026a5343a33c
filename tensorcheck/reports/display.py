"""How a report shows itself in Python: as the terminal shows it, and in a notebook with its colours."""

import io
from collections.abc import Iterable

from click import unstyle

from tensorcheck.records import CheckpointReport, Report, ScanReport
from tensorcheck.records.comparisons import DiffReport, KlReport, TimelineReport
from tensorcheck.records.operators import NormReport
from tensorcheck.reports import comparisons, operators, text, timeline
from tensorcheck.reports.findings import badge, complaint, gap_lines

PAGE = '<pre style="white-space: pre; overflow-x: auto">{code}</pre>'


def plain(report: Report) -> str:
    return unstyle(_text(report))


def coloured(report: Report) -> str:
    from rich.console import Console
    from rich.text import Text

    console = Console(record=True, file=io.StringIO(), force_jupyter=False)
    console.print(Text.from_ansi(_text(report)), soft_wrap=True)
    return console.export_html(inline_styles=True, code_format=PAGE)


def _text(report: Report) -> str:
    """It ends with what the command says on standard error."""
    lines = list(_lines(report)) or [badge(report.verdict.upper())]
    return "\n".join([*lines, *(f"tensorcheck: {complaint(gap)}" for gap in report.not_checked if gap.blocking)])


def _lines(report: Report) -> Iterable[str]:
    match report:
        case ScanReport():
            return text.scan_lines(report)
        case CheckpointReport():
            is_read = any(tensor.nan is not None for file in report.files for tensor in file.tensors)
            return *text.checkpoint_lines(report, is_read, stats=False, quiet=False), *gap_lines(report.not_checked)
        case DiffReport():
            return comparisons.diff_lines(report)
        case KlReport():
            return comparisons.kl_lines(report)
        case TimelineReport():
            return timeline.timeline_lines(report)
        case NormReport():
            return operators.norm_lines(report)
    return ()
