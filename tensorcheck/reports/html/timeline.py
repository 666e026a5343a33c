"""The HTML of `timeline`."""

import os
from collections.abc import Iterator
from itertools import pairwise

from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.reports import View, timeline
from tensorcheck.reports.html import plots
from tensorcheck.reports.html.markup import Level, level_of, model_name, shortened
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.plots import SavePoint
from tensorcheck.words import listed

MAX_TICK = 9  # characters


def timeline_lines(report: TimelineReport, view: View) -> Iterator[str]:
    steps, logged = report.steps, timeline.logged_columns(report)
    x_title, ticks = _ticks(report)
    points = [_point(report, step, tick) for step, tick in zip(steps, ticks, strict=True)]
    curves = {"L2 norm": [step.l2 for step in steps]}
    curves |= {name: [getattr(step, field) for step in steps] for name, field in logged.items()}
    titles = {"L2 norm": "Norm of the weights", "loss": "Loss", "grad norm": "Norm of the gradients"}
    figures = [
        plots.history(title, x_title, name, points, {"": curves[name]})
        for name, title in titles.items()
        if name in curves
    ]
    figures.insert(1, plots.history("What went first", x_title, "L2 norm", points, report.went_first))
    columns: dict[str, ColumnKind] = {"checkpoint": "name", "#": "count", "step": "count", "verdict": "text"}
    columns |= {**dict.fromkeys(curves, "number"), "findings": "prose"}
    rows = (
        (_level(step), point.name, place, step.step, step.verdict, *values, timeline.remarks_on(step))
        for place, (step, point, *values) in enumerate(zip(steps, points, *curves.values(), strict=True), 1)
    )
    facts = timeline.turning_points(report)
    facts["loss"] = timeline.loss_source(report)
    if report.went_first:
        facts["went first"] = listed(list(report.went_first))
    if report.policy is not None:
        facts["policy"] = report.policy
    heading = Heading("timeline", model_name(report.run), timeline.summary(report), facts)
    return page(report, heading, figures, [DataTable("Checkpoints", columns, rows), _culprits(report)])


def _ticks(report: TimelineReport) -> tuple[str, list[str]]:
    """Labels the axis of saves. They are spaced evenly, since steps may start afresh, and a final model has none."""
    known = [step.step for step in report.steps if step.step is not None]
    if not known or any(later < earlier for earlier, later in pairwise(known)):
        return "saves in order, by # in the table", [f"#{place + 1}" for place in range(len(report.steps))]
    return "saves in order, by step", [
        shortened(os.path.basename(step.path) if step.step is None else f"{step.step:,}", MAX_TICK)
        for step in report.steps
    ]


def _level(step: Step) -> Level:
    return "error" if step.verdict == "fail" else level_of(step.findings) or ("" if step.resumable else "warning")


def _point(report: TimelineReport, step: Step, tick: str) -> SavePoint:
    remark = timeline.remarks_on(step) or ("" if step.resumable else step.verdict)
    return SavePoint(
        timeline.step_name(report, step), tick, "good" if step == report.last_good else _level(step), remark
    )


def _culprits(report: TimelineReport) -> DataTable:
    bad = report.steps.index(report.went_first_in) if report.went_first_in else 0
    columns: dict[str, ColumnKind] = {"tensor": "name", "L2 norm before": "number", "when it failed": "number"}
    rows = (("error", name, norms[bad - 1] if bad else None, norms[bad]) for name, norms in report.went_first.items())
    return DataTable("Tensors that went first", columns, rows)
