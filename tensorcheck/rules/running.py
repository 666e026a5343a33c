"""What goes wrong while a model runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tensorcheck.records import Finding, Rule
from tensorcheck.words import listed, number

if TYPE_CHECKING:  # every scan loads the rules
    from tensorcheck.records.tracing import ModuleStatistics, Origin

TITLE = "What goes wrong while a model runs"

BAD_ACTIVATION = Rule(
    "bad-activation",
    "error",
    "The module in which the first NaN or Inf was born. That may be in either pass, and masks may hold -Inf. A "
    "note names the module that has the least headroom to the limit of F16.",
    "Look there for a root, a logarithm or a quotient at zero, or for a value that grows without bound. "
    "`tensorcheck.scan(model)` says whether its weights are sound.",
)
OVERFLOWED = (
    "F16 holds no more than 65,504. Run this module in BF16 or F32. `tensorcheck.scan(model)` says whether its weights "
    "are sound."
)
FROM_OUTSIDE = {
    "forward": "The fault lies before the model. Look at the batch.",
    "backward": "The fault lies outside this rank's model: in the loss, or on another rank.",
}
SKIPPED = "The loss scaler skips this step and lowers its scale, so there is nothing to do unless that goes on."
FITS = "With less than 1, the module overflows in F16, and must run in BF16 or F32."


def findings_of(
    origin: Origin | None, skipped: Origin | None, modules: Sequence[ModuleStatistics]
) -> Iterator[Finding]:
    if origin:
        yield finding_at(origin)
    if skipped:
        yield finding_at(skipped).excused(SKIPPED)
    if not origin and (tightest := min(modules, key=lambda module: module.headroom(), default=None)):
        problem = f"It has the least headroom to the limit of F16: a factor of {number(tightest.headroom())}"
        if first := _first_to_overflow(modules):
            problem += f". The first to overflow would be {first.name or first.kind}"
        yield BAD_ACTIVATION.finding(problem, None, tightest.name or tightest.kind, severity="note", advice=FITS)


def _first_to_overflow(modules: Sequence[ModuleStatistics]) -> ModuleStatistics | None:
    """A module begins before its children, and ends after them."""
    first = None
    for module in modules:
        is_inside = not first or not first.name or module.name.startswith(f"{first.name}.")
        if is_inside and module.headroom() < 1:
            first = module
    return first


def finding_at(origin: Origin) -> Finding:
    counts = {"NaN": origin.nan, "+Inf": origin.posinf, "-Inf": origin.neginf}
    bad = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    problem = f"In the {origin.phase} pass, {origin.place}, {origin.dtype} {list(origin.shape)}, holds {bad}"
    if origin.index:
        problem += f", first at {list(origin.index)}"
    if origin.given:
        largest = sorted(origin.given.items(), key=lambda given: -given[1])
        problem += f". It was given magnitudes up to {listed([f'{number(peak)} {source}' for source, peak in largest])}"
    advice = None
    if origin.is_inherited:
        advice = FROM_OUTSIDE[origin.phase]
    elif origin.dtype == "F16" and (origin.posinf or origin.neginf):
        advice = OVERFLOWED
    return BAD_ACTIVATION.finding(problem, None, origin.module or origin.kind, origin.index, advice=advice)
