"""The text of `norm` and `unscale`."""

from collections.abc import Iterator

from tensorcheck.records import JobReport
from tensorcheck.records.operators import NormReport, TensorNorm, UnscaleReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, finding_lines, footer_lines, table_lines
from tensorcheck.words import counted, natural, printable, value_count


def norm_lines(report: NormReport, view: View) -> Iterator[str]:
    """Gives the total, a row for each tensor, and the total again where the eye ends up."""
    name = "squared L2 norm" if report.squared else f"L{report.p:g} norm" if report.p >= 0 else f"p = {report.p:g} norm"
    total = "no norms"
    if report.total is not None:
        values = value_count(sum(norm.tensor.count for norm in report.tensors))
        part = "" if report.is_whole else ", of only what could be read"
        total = f"{counted(len(report.tensors), 'tensor')}  {values}  total {name} {_number(report.total)}{part}"
    yield from _verdict(report, total, view.quiet)
    if report.tensors and not view.quiet and not view.is_summary:
        columns = ("norm",) if report.axis is None else (f"norms along {report.axis}", "smallest", "largest")
        norms = sorted(report.tensors, key=lambda norm: natural(norm.tensor.name))
        rows = [_row(norm, report.axis) for norm in norms]
        if report.total is not None:
            rows.append(("total", *[""] * (len(columns) + 1), _number(report.total)))
        yield from table_lines(("tensor", "dtype", "shape", *columns), rows, 3 + (report.axis is not None))


def unscale_lines(report: UnscaleReport, view: View) -> Iterator[str]:
    if report.written is None:
        return _verdict(report, "nothing was written", view.quiet)
    parts = [f"{printable(report.written)}   {counted(report.unscaled, 'tensor')} divided by {report.scale:.10g}"]
    if report.copied:
        parts.append(f"{counted(report.copied, 'integer tensor')} copied")
    if report.overflowed:
        parts.append(f"{len(report.overflowed):,} overflowed")
    return _verdict(report, ", ".join(parts), view.quiet)


def _verdict(report: JobReport, summary: str, quiet: bool) -> Iterator[str]:
    if report.findings or not quiet:
        yield f"{badge(report.verdict.upper())}  {summary}"
        yield from finding_lines(report.findings)
        yield from footer_lines(report)


def _row(norm: TensorNorm, axis: int | None) -> tuple[str, ...]:
    tensor = printable(norm.tensor.name), norm.tensor.type_name, str(list(norm.tensor.shape))
    if axis is None:
        return *tensor, _number(norm.high)
    return *tensor, str(list(norm.shape)), *("-" if 0 in norm.shape else _number(x) for x in (norm.low, norm.high))


def _number(x: float) -> str:
    """Spells a norm with seven digits, and a count with all of its own."""
    return f"{x:.0f}" if x.is_integer() and x < 1e15 else f"{x:.7g}".replace("nan", "NaN").replace("inf", "Inf")
