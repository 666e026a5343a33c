"""The text of a tracer's result."""

from collections.abc import Iterator, Sequence

from tensorcheck.records.tracing import ModuleStatistics, TraceReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, finding_lines, table_lines
from tensorcheck.words import counted, number, printable

# The headings of the figures that `figures_of` gives.
FIGURES = "peak", "norm", "inner peak", "F16 headroom", "FP8 headroom", "gradient peak", "gradient norm"


def trace_lines(report: TraceReport, view: View) -> Iterator[str]:
    yield f"{badge(report.verdict.upper())}  {printable(summary_of(report))}"
    yield from finding_lines(report.findings)
    yield from module_lines(report.modules)


def summary_of(report: TraceReport) -> str:
    return f"{report.model}   {counted(report.calls, 'call')} of its modules"


def module_lines(modules: Sequence[ModuleStatistics]) -> Iterator[str]:
    """Gives a row for each module, and leaves out the columns that none has."""
    columns = zip(FIGURES, zip(*map(figures_of, modules), strict=True), strict=False)
    shown = {heading: column for heading, column in columns if any(figure is not None for figure in column)}
    names = [printable(module.name or module.kind) for module in modules]
    rows = [(name, *map(number, figures)) for name, *figures in zip(names, *shown.values(), strict=True)]
    return table_lines(("module", *shown), rows, text_columns=1)


def figures_of(module: ModuleStatistics) -> tuple[float | None, ...]:
    headrooms = (module.headroom(dtype) if module.peak or module.inner_peak else None for dtype in ("F16", "FP8"))
    return module.peak, module.norm, module.inner_peak, *headrooms, module.gradient_peak, module.gradient_norm
