"""The rules that compare a checkpoint with the one before it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.records import Finding, Rule, Threshold
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import Save, Trend, each_save
from tensorcheck.rules.policy import Policy
from tensorcheck.words import counted, listed, number

TITLE = "The weights of a run"

FACTOR = Threshold("factor", 3, "how many times larger a norm may be than in the previous checkpoint", least=1)
NEAR_ZERO = Threshold("near-zero", 0.001, "the root mean square under which a matrix counts as starting near zero")
BLOW_UP = Rule(
    "blow-up",
    "error",
    "A matrix whose norm more than triples from one checkpoint to the next. It also counts if it triples over "
    "several in which it keeps multiplying: by more than the cube root of the factor at each, and in the end faster "
    "than the square of the steps, which no warm-up does. "
    "All checkpoints fail from where the growth began, until the norm comes down again. "
    "Matrices that start near zero, such as LoRA B, are expected to grow. For those it is a warning, and only once "
    "their root mean square is above 1. Masks and optimizer state are exempt.",
    "Training is diverging, though the values are still finite. Go back to the last good checkpoint, and look at the "
    "learning rate and the data of the steps after it.",
    (FACTOR, NEAR_ZERO),
)


class Rise(NamedTuple):
    """How a norm multiplied between two saves. `save` is the place of the later one in the run."""

    trend: Trend
    save: int
    steps: range | None  # from the one to the other, if they are known

    def speeds_up(self, earlier: "Rise", policy: Policy) -> bool:
        """Whether the gain per step has multiplied too. In steady growth it has not, however the saves are spaced."""
        stretch = _length(self.steps) / _length(earlier.steps) if self.steps and earlier.steps else 1
        gain, earlier_gain = (rise.trend.now - rise.trend.before for rise in (self, earlier))
        return gain > pace(policy.settings(self.trend.tensor.name).limit(FACTOR)) * earlier_gain * stretch

    @property
    def outruns_a_warm_up(self) -> bool:
        """Whether it grew faster than the square of the steps, as a sound norm may while the learning rate rises."""
        return not self.steps or self.trend.now * self.steps.start**2 > self.trend.before * self.steps.stop**2


def _length(steps: range) -> int:
    """Counts the steps, since a number in a name may be too large for `len`."""
    return steps.stop - steps.start


def pace(factor: float) -> float:
    """Gives the growth at each save that reaches the factor in three."""
    return math.cbrt(factor)


def least_factor(policy: Policy) -> float:
    return min(settings.limit(FACTOR) for settings in (policy.everywhere, *(s.settings for s in policy.scopes)))


def has_multiplied(trend: Trend, policy: Policy) -> bool:
    """Whether a matrix grew fast enough to blow up if it goes on."""
    factor = policy.settings(trend.tensor.name).limit(FACTOR)
    return trend.now > pace(factor) * trend.before and roles.is_matrix(trend.tensor)


def must_grow(trend: Trend, policy: Policy) -> bool:
    """Whether it started near zero."""
    near_zero = policy.settings(trend.tensor.name).limit(NEAR_ZERO) * math.sqrt(trend.tensor.count)
    return roles.is_lora_b(trend.tensor) or min(trend.first, trend.before) <= near_zero


@each_save
def blow_up(save: Save) -> Iterator[Finding]:
    """Finds the matrices whose norm has multiplied. If it has kept on, a trend's `before` is from before it began."""
    policy, least = save.policy, least_factor(save.policy)
    for trend in (trend for trend in save.trends if trend.now > least * trend.before):
        tensor, path, _, before, now = trend
        if now > policy.settings(tensor.name).limit(FACTOR) * before and roles.is_matrix(tensor):
            is_expected = must_grow(trend, policy)
            if not is_expected or now > math.sqrt(tensor.count):
                problem = f"Its norm went from {number(before)} to {number(now)}"
                yield BLOW_UP.finding(problem, path, tensor.name, severity="warning" if is_expected else "error")


def over_saves(finding: Finding, count: int) -> Finding:
    return replace(finding, problem=f"{finding.problem} over {counted(count, 'save')}")


def on_the_way(failure: Finding, trend: Trend) -> Finding:
    """Gives the finding for an earlier save, in which a norm that has now blown up was already multiplying."""
    problem = f"Its norm went from {number(trend.before)} to {number(trend.now)}, and kept multiplying"
    return replace(failure, path=trend.path, problem=problem)


TENSORS_LOST = Rule(
    "tensors-lost",
    "warning",
    "Weights that have gone or changed shape since the previous checkpoint.",
    "Unless the model was changed on purpose, the save is partial, as when sharded weights were not gathered.",
)


@each_save
def tensors_lost(save: Save) -> Iterator[Finding]:
    if lost := [name for name, shape in save.earlier_shapes.items() if save.shapes.get(name) != shape]:
        yield TENSORS_LOST.finding(f"{counted(len(lost), 'tensor')} gone or reshaped: {listed(lost)}", save.path)
