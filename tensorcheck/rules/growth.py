"""The rules that compare a checkpoint with the one before it."""

import math
from collections.abc import Iterator

from tensorcheck.records import Finding, Rule, Threshold
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import Save, each_save
from tensorcheck.words import counted, listed, number

TITLE = "The weights of a run"

FACTOR = Threshold("factor", 3, "how many times larger a norm may be than in the previous checkpoint", least=1)
NEAR_ZERO = Threshold("near-zero", 0.001, "the root mean square under which a matrix counts as starting near zero")
BLOW_UP = Rule(
    "blow-up",
    "error",
    "A matrix whose norm more than triples from one checkpoint to the next. Later checkpoints fail too, until the norm "
    "comes down again. Matrices that start near zero, such as LoRA B, are expected to grow. For those it is a warning, "
    "and only once their root mean square is above 1. Masks and optimizer state are exempt.",
    "Training is diverging, though the values are still finite. Go back to the last good checkpoint, and look at the "
    "learning rate and the data of the steps after it.",
    (FACTOR, NEAR_ZERO),
)


@each_save
def blow_up(save: Save) -> Iterator[Finding]:
    policy = save.policy
    least = min(settings.limit(FACTOR) for settings in (policy.everywhere, *(s.settings for s in policy.scopes)))
    for tensor, path, first, before, now in (trend for trend in save.trends if trend.now > least * trend.before):
        settings = policy.settings(tensor.name)
        if now > settings.limit(FACTOR) * before and roles.is_matrix(tensor):
            root = math.sqrt(tensor.count)
            must_grow = roles.is_lora_b(tensor) or min(first, before) <= settings.limit(NEAR_ZERO) * root
            if not must_grow or now > root:
                problem = f"Its norm went from {number(before)} to {number(now)}"
                yield BLOW_UP.finding(problem, path, tensor.name, severity="warning" if must_grow else "error")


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
