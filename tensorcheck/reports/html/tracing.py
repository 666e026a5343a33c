"""The HTML of a tracer's result."""

from collections.abc import Iterator, Sequence

from tensorcheck.records import Finding
from tensorcheck.records.tracing import ModuleStatistics, TraceReport
from tensorcheck.reports import View
from tensorcheck.reports.html.heatmap import Quantity, heat_map
from tensorcheck.reports.html.markup import Level, level_of
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.stacks import Mark
from tensorcheck.reports.tracing import FIGURES, figures_of, summary_of
from tensorcheck.words import number

PEAK = Quantity("largest magnitude", "all zero")
ORDER = "They are in the order in which they began to run. A headroom below 1 overflows."


def trace_lines(report: TraceReport, view: View) -> Iterator[str]:
    heading = Heading("Tracer", report.model, summary_of(report), {})
    return page(
        report, heading, module_maps(report.modules, report.findings), module_tables(report.modules, report.findings)
    )


def module_maps(modules: Sequence[ModuleStatistics], findings: Sequence[Finding]) -> Iterator[str]:
    forward = [
        Mark(name, max(module.peak or 0, module.inner_peak or 0), level, f"F16 headroom {number(module.headroom())}")
        for name, level, module in _marked(modules, findings)
        if module.peak is not None or level
    ]
    backward = [
        Mark(name, module.gradient_peak, level)
        for name, level, module in _marked(modules, findings)
        if module.gradient_peak is not None
    ]
    yield heat_map("What each module makes", PEAK, forward)
    yield heat_map("The gradients of its outputs", PEAK, backward)


def module_tables(modules: Sequence[ModuleStatistics], findings: Sequence[Finding]) -> Iterator[DataTable]:
    columns: dict[str, ColumnKind] = {"module": "name", "class": "text", "calls": "count"}
    columns |= dict.fromkeys(FIGURES, "number")
    rows = [(level, name, m.kind, m.calls, *figures_of(m)) for name, level, m in _marked(modules, findings)]
    if rows:
        yield DataTable("Modules", columns, rows, ORDER)


def _marked(
    modules: Sequence[ModuleStatistics], findings: Sequence[Finding]
) -> Iterator[tuple[str, Level, ModuleStatistics]]:
    for module in modules:
        name = module.name or module.kind
        yield name, level_of(finding for finding in findings if finding.tensor == name), module
