"""The text of `probe`."""

from collections.abc import Callable, Iterator

from tensorcheck.records.probing import Layer, ProbeReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, finding_lines, footer_lines, is_a_problem, table_lines
from tensorcheck.words import counted, number, percent, printable

SHOWN = 10
COLUMNS: dict[str, tuple[str, Callable[[float | None], str]]] = {  # each with its field, and the way to write it
    "added error": ("added_error", percent),
    "weight error": ("weight_error", percent),
    "merged": ("merged", percent),
    "peak": ("peak", number),
    "F16 headroom": ("headroom", number),
}


def probe_lines(report: ProbeReport, view: View) -> Iterator[str]:
    findings = list(filter(is_a_problem, report.findings)) if view.quiet else report.findings
    if not findings and (view.quiet or (report.verdict == "incomplete" and not report.layers)):
        yield from footer_lines(report, quiet=True)
        return
    yield f"{badge(report.verdict.upper())}  {printable(summary_of(report))}"
    if not view.quiet:
        facts = facts_of(report)
        yield from (f"  {name:{max(map(len, facts))}}  {printable(fact)}" for name, fact in facts.items())
        yield from _layer_lines(report, view.in_full)
    yield from finding_lines(findings)
    yield from footer_lines(report, view.quiet)


def summary_of(report: ProbeReport) -> str:
    ran_as = f"   {report.architecture} in {report.dtype}" if report.architecture else ""
    return report.model + (f" against {report.reference}" if report.reference else "") + ran_as


def facts_of(report: ProbeReport) -> dict[str, str]:
    facts = {"inputs": report.inputs} if report.inputs else {}
    if report.loss is not None:
        facts["loss"] = f"{number(report.loss)}, where guessing gives {number(report.guessing)}"
    if ending := report.ending:
        facts["ends answers with"] = f"{ending.token!r}, on which it {'stops' if ending.stops else 'does not stop'}"
    if kl := report.kl:
        tail = f"median {number(kl.percentiles['50'])}, 99th percentile {number(kl.percentiles['99'])}"
        facts |= {"mean KL": f"{number(kl.mean)} nats; {tail}", "top-1 agreement": percent(kl.top1_agreement)}
    elif report.output_error is not None:
        facts["error of the output"] = percent(report.output_error)
    return facts


def _layer_lines(report: ProbeReport, in_full: bool) -> Iterator[str]:
    """Lists the worst layers, in the order in which they ran."""

    def badness(layer: Layer) -> tuple[float, float]:
        return layer.added_error or 0.0, layer.peak or 0.0

    worst = set(sorted(report.layers, key=badness, reverse=True)[: None if in_full else SHOWN])
    layers = [layer for layer in report.layers if layer in worst]
    columns = {name: own for name, own in COLUMNS.items() if any(getattr(x, own[0]) is not None for x in layers)}
    rows = [(printable(x.name or x.kind), *(write(getattr(x, key)) for key, write in columns.values())) for x in layers]
    yield from table_lines(("layer", *columns), rows, text_columns=1)
    if rest := len(report.layers) - len(layers):
        yield f"  and {counted(rest, 'layer')} with less; --all lists them"
