"""How a report shows itself in Python: as the terminal shows it, in a notebook with its colours, or as JSON."""

import io
from collections.abc import Callable, Iterable
from typing import Any

from click import unstyle

from tensorcheck.printing import Form
from tensorcheck.records import CheckpointReport, Report, ScanReport
from tensorcheck.records.comparisons import CloseUp, DiffReport, KlReport, TimelineReport, TreeReport
from tensorcheck.records.operators import NormReport
from tensorcheck.records.probing import ProbeReport
from tensorcheck.records.repairs import RepairReport
from tensorcheck.records.seals import SealReport
from tensorcheck.records.tracing import TraceReport
from tensorcheck.reports import View, comparisons, json, operators, probing, repairs, text, timeline, tracing, tree
from tensorcheck.reports.findings import badge, gap_lines, why_incomplete
from tensorcheck.words import counted

PAGE = '<pre style="white-space: pre; overflow-x: auto">{code}</pre>'
Renderer = Callable[[Any, View], Iterable[str]]


def _checkpoint_lines(report: CheckpointReport, _view: View) -> Iterable[str]:
    is_read = any(tensor.nan is not None for file in report.files for tensor in file.tensors)
    return *text.checkpoint_lines(report, is_read, stats=False, quiet=False), *gap_lines(report.not_checked)


RENDERERS: dict[type[Report], tuple[Renderer, Renderer]] = {  # of text, and of JSON
    CheckpointReport: (_checkpoint_lines, lambda report, _: [json.checkpoint_record(report)]),
    CloseUp: (tree.show_lines, json.show_lines),
    DiffReport: (comparisons.diff_lines, json.diff_lines),
    KlReport: (comparisons.kl_lines, json.kl_lines),
    NormReport: (operators.norm_lines, json.norm_lines),
    ProbeReport: (probing.probe_lines, json.probe_lines),
    RepairReport: (repairs.repair_lines, json.repair_lines),
    ScanReport: (text.scan_lines, json.scan_lines),
    SealReport: (text.seal_lines, json.seal_lines),
    TimelineReport: (timeline.timeline_lines, json.timeline_lines),
    TraceReport: (tracing.trace_lines, json.trace_lines),
    TreeReport: (tree.show_lines, json.show_lines),
}


def render(report: Report, form: Form) -> str:
    """The text is what the command prints, followed by what it says on standard error."""
    if form == "brief":
        return f"<{type(report).__name__}: {report.verdict}, {counted(len(report.findings), 'finding')}>"
    text_lines, json_lines = RENDERERS[type(report)]
    if form == "json":
        return "\n".join(json_lines(report, View()))
    lines = list(text_lines(report, View())) or [badge(report.verdict.upper())]
    styled = "\n".join([*lines, *(f"tensorcheck: {cause}" for cause in why_incomplete(report))])
    return _as_html(styled) if form == "notebook" else unstyle(styled)


def _as_html(styled: str) -> str:
    from rich.console import Console
    from rich.text import Text

    console = Console(record=True, file=io.StringIO(), force_jupyter=False)
    console.print(Text.from_ansi(styled), soft_wrap=True)
    return console.export_html(inline_styles=True, code_format=PAGE)
