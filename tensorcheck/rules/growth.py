"""The rules that compare a checkpoint with the one before it."""

import math
from collections.abc import Mapping

from tensorcheck.records import Finding, Rule, Tensor, Threshold
from tensorcheck.rules import roles
from tensorcheck.rules.policy import Settings
from tensorcheck.words import counted, listed, number

TITLE = "What `timeline` finds"

FACTOR = Threshold("factor", 3, "the growth from one checkpoint to the next that is too much", least=1)
NEAR_ZERO = Threshold("near-zero", 0.001, "the root mean square under which a matrix starts near zero")
BLOW_UP = Rule(
    "blow-up",
    "error",
    "A matrix whose norm more than triples from one checkpoint to the next. LoRA B, and any other matrix that starts "
    "near zero, must grow; for those it is a warning, and only once their root mean square is above 1. Masks and "
    "optimizer state are exempt.",
    "Training is diverging, though the values are still finite. Go back to the last good checkpoint, and look at the "
    "learning rate and the data of the steps after it.",
    (FACTOR, NEAR_ZERO),
)


def is_learned(tensor: Tensor) -> bool:
    return not (tensor.dtype.is_integer or roles.is_mask(tensor) or roles.is_optimizer_state(tensor))


def blow_up(
    tensor: Tensor, path: str | None, first: float, before: float, now: float, settings: Settings
) -> Finding | None:
    """From its norm at the first checkpoint that had it, at the one before this, and now."""
    if not (now > settings.limit(FACTOR) * before and roles.is_matrix(tensor)):
        return None
    root = math.sqrt(tensor.count)
    must_grow = roles.is_lora_b(tensor) or min(first, before) <= settings.limit(NEAR_ZERO) * root
    if must_grow and now <= root:
        return None
    problem = f"Its norm went from {number(before)} to {number(now)}"
    return BLOW_UP.finding(problem, path, tensor.name, severity="warning" if must_grow else "error")


TENSORS_LOST = Rule(
    "tensors-lost",
    "warning",
    "Weights that the checkpoint before had, and that this one lacks or has in another shape.",
    "Unless the model was changed on purpose, the save is partial, as when sharded weights were not gathered.",
)


def tensors_lost(path: str, before: Mapping[str, object], now: Mapping[str, object]) -> Finding | None:
    """From the shapes at two steps."""
    if not (lost := [name for name, shape in before.items() if now.get(name) != shape]):
        return None
    return TENSORS_LOST.finding(f"{counted(len(lost), 'tensor')} gone or reshaped: {listed(lost)}", path)
