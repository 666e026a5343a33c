"""The HTML of `probe`."""

from collections.abc import Iterator

from tensorcheck.records.probing import ProbeReport
from tensorcheck.reports import View
from tensorcheck.reports.html.heatmap import Quantity, heat_map
from tensorcheck.reports.html.markup import level_of, model_name
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.stacks import Mark
from tensorcheck.reports.html.tracing import ORDER, PEAK
from tensorcheck.reports.probing import COLUMNS, facts_of, summary_of
from tensorcheck.words import percent

ERROR = Quantity("added error", "equal")


def probe_lines(report: ProbeReport, view: View) -> Iterator[str]:
    levels = {
        layer: level_of(finding for finding in report.findings if f"{finding.tensor}.".startswith(f"{layer.name}."))
        for layer in report.layers
    }
    figures = []
    for title, quantity, key in ("What each layer gets wrong", ERROR, "added_error"), ("What it makes", PEAK, "peak"):
        marks = [
            Mark(f"{x.name}.output", getattr(x, key), level)
            for x, level in levels.items()
            if getattr(x, key) is not None
        ]
        figures.append(heat_map(title, quantity, marks))
    columns: dict[str, ColumnKind] = {"layer": "name", "class": "text"}
    columns |= {name: "percent" if write is percent else "number" for name, (_, write) in COLUMNS.items()}
    rows = [(level, x.name, x.kind, *(getattr(x, key) for key, _ in COLUMNS.values())) for x, level in levels.items()]
    heading = Heading("probe", model_name(report.model), summary_of(report), facts_of(report))
    return page(report, heading, figures, [DataTable("Layers", columns, rows, ORDER)] if rows else [])
