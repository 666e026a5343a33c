"""How a report shows itself in Python: as the terminal shows it, and in a notebook with its colours."""

import io
from collections.abc import Iterable

from click import unstyle

from tensorcheck.records import CheckpointReport, Report, ScanReport
from tensorcheck.records.comparisons import DiffReport, KlReport, TimelineReport
from tensorcheck.records.operators import NormReport
from tensorcheck.records.probing import ProbeReport
from tensorcheck.records.tracing import TraceReport
from tensorcheck.reports import View, comparisons, operators, probing, text, timeline, tracing
from tensorcheck.reports.findings import badge, gap_lines, why_incomplete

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
    """Gives what the command prints, followed by what it says on standard error."""
    lines = list(_lines(report)) or [badge(report.verdict.upper())]
    return "\n".join([*lines, *(f"tensorcheck: {cause}" for cause in why_incomplete(report))])


def _lines(report: Report) -> Iterable[str]:
    match report:
        case ScanReport():
            return text.scan_lines(report, View())
        case CheckpointReport():
            is_read = any(tensor.nan is not None for file in report.files for tensor in file.tensors)
            return *text.checkpoint_lines(report, is_read, stats=False, quiet=False), *gap_lines(report.not_checked)
        case DiffReport():
            return comparisons.diff_lines(report, View())
        case KlReport():
            return comparisons.kl_lines(report, View())
        case TimelineReport():
            return timeline.timeline_lines(report, View())
        case NormReport():
            return operators.norm_lines(report, View())
        case ProbeReport():
            return probing.probe_lines(report, View())
        case TraceReport():
            return tracing.trace_lines(report, View())
    return ()
