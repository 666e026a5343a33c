"""The text of `timeline`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tensorcheck.paths import join
from tensorcheck.records import Finding
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, capped_lines, finding_lines, footer_lines, is_a_problem, table_lines
from tensorcheck.words import counted, listed, number, printable

LOGGED = {"loss": "loss", "grad norm": "grad_norm", "learning rate": "learning_rate"}  # the field of each column
TOLD_NOTES = ("loss-diverged",)  # the others are about each save alike, and `scan` shows them
NO_LOSS = "no loss was read, so the saves were judged by their tensors alone"
LEVELS, WIDTH = "▁▂▃▄▅▆▇█", 60  # of a sparkline


def timeline_lines(report: TimelineReport, view: View) -> Iterator[str]:
    quiet, columns = view.quiet, logged_columns(report)
    if not report.steps:
        return
    if quiet and not any(map(is_a_problem, report.findings)):
        yield from footer_lines(report, quiet)
        return
    charts = f"L2 {_sparkline([step.l2 for step in report.steps])}"
    losses = [step.loss for step in report.steps]
    if "loss" in columns and not any(loss and loss < 0 for loss in losses):
        charts += f"   loss {_sparkline(losses)}"
    yield f"{badge(report.verdict.upper())}  {summary(report)}   {charts}"
    rows = [
        (
            *(step.verdict, step_name(report, step), remarks_on(step), number(step.step), norm_of(step)),
            *(number(getattr(step, field)) for field in columns.values()),
        )
        for step in report.steps
    ]
    heading = "verdict", "checkpoint", "findings", "step", "L2 norm", *columns
    yield from table_lines(heading, [] if quiet else rows, 3)
    yield from (f"{name}: {value}" for name, value in turning_points(report).items())
    if not quiet:
        yield f"loss: {loss_source(report)}" if report.loss_source else NO_LOSS
    went = [(printable(name), _sparkline(norms)) for name, norms in report.went_first.items()]
    yield from capped_lines(("went first", "norm by step"), went, lambda row: row, 2, False, "--format json")
    yield from finding_lines(_told(report, quiet))
    yield from footer_lines(report, quiet)
    if report.policy is not None and not quiet:
        yield f"policy: {printable(report.policy)}"


def _sparkline(values: Sequence[float | None]) -> str:
    """Draws values on a log scale that spans a tenth at least, so that noise stays flat. NaN or Inf is a `!`."""
    step = -(-len(values) // WIDTH) or 1
    parts = ([x for x in values[i : i + step] if x is not None] for i in range(0, len(values), step))
    peaks = [max(part, key=lambda x: x if x == x else math.inf) if part else None for part in parts]
    logs = [math.log(x) for x in peaks if x and math.isfinite(x)] or [0]
    low, span = min(logs), max(max(logs) - min(logs), 0.1)

    def mark(x: float | None) -> str:
        if x is None or not math.isfinite(x):
            return " " if x is None else "!"
        return LEVELS[round((math.log(x) - low) / span * (len(LEVELS) - 1)) if x else 0]

    return "".join(map(mark, peaks))


def _told(report: TimelineReport, quiet: bool) -> list[Finding]:
    """Gives each rule's findings at the first save that has any."""
    told: list[Finding] = []
    for step in report.steps:
        known = {(finding.rule, finding.severity) for finding in told}
        fresh = (finding for finding in step.findings if (finding.rule, finding.severity) not in known)
        told += (f for f in fresh if is_a_problem(f) or (f.rule in TOLD_NOTES and not quiet))
    return told


def summary(report: TimelineReport) -> str:
    bad = sum(step.verdict == "fail" for step in report.steps)
    return f"{printable(report.run)}   {counted(len(report.steps), 'checkpoint')}, {bad:,} bad"


def logged_columns(report: TimelineReport) -> dict[str, str]:
    return {name: field for name, field in LOGGED.items() if any(getattr(s, field) is not None for s in report.steps)}


def turning_points(report: TimelineReport) -> dict[str, str]:
    steps = {"last good": report.last_good, "first bad": report.first_bad}
    return {name: printable(step.path) if step else "none" for name, step in steps.items()}


def loss_source(report: TimelineReport) -> str:
    if not (source := report.loss_source):
        return NO_LOSS
    logs = listed([path.removeprefix(join(report.run, "")) for path in source.paths])
    return printable(f"{source.name}, up to {source.unit} {source.last:,}, from {logs}")


def step_name(report: TimelineReport, step: Step) -> str:
    return printable(step.path.removeprefix(join(report.run, "")) or step.path)


def norm_of(step: Step) -> str:
    return f"{step.l2:.6g}" if step.l2 and step.l2 < 1e300 else number(step.l2)


def remarks_on(step: Step) -> str:
    caveat = f"not for resuming: {printable(step.caveat)}" if step.caveat else ""
    return "; ".join(filter(None, (_rules_of(step.findings), caveat)))


def _rules_of(findings: Iterable[Finding]) -> str:
    return listed(list(dict.fromkeys(finding.rule for finding in findings if finding.severity != "note")))


def passed_over(report: TimelineReport) -> str | None:
    """Says which bad saves are newer than the last good one."""
    later = report.steps[report.steps.index(report.last_good) + 1 :] if report.last_good else ()
    bad = [f"{step_name(report, s)} ({_rules_of(s.findings) or s.verdict})" for s in later if s.verdict != "pass"]
    return f"passed over {listed(bad)}" if bad else None


def watching(run: str, exists: bool) -> str:
    return f"watching {printable(run)}{'' if exists else ', which does not exist yet'}; Ctrl-C ends it"


def stalled_line(path: str, seconds: float, patience: float) -> str:
    problem = f"{printable(path)} looks unfinished, and has not changed for {seconds:g} s"
    return f"{problem}; it will be judged as it is after {patience / 60:g} minutes"


def news_line(report: TimelineReport, step: Step) -> str:
    return save_line(step_name(report, step), step)


def save_line(name: str, step: Step) -> str:
    figures = {"step": step.step, **{name: getattr(step, field) for name, field in LOGGED.items()}}
    known = [f"{name} {number(value)}" for name, value in figures.items() if value is not None]
    parts = name, *known, f"L2 {norm_of(step)}", remarks_on(step)
    return f"{badge(step.verdict.upper())}  {'   '.join(filter(None, parts))}"
