"""Tells a mask by its values: only 0 or 1, and a fill of -Inf or the lowest float.

Its name matters only where the values leave a doubt. A weight that was wiped or starts at zero may look like a mask, so
what is named like a weight is none. A tensor of one value, or with another fill such as -1e9, must be named like one.
"""

import math
from collections.abc import Sequence

from tensorcheck.dtypes import ARITHMETIC, F16, Kind
from tensorcheck.records import TensorReport
from tensorcheck.records.columns import column_of
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import TensorContext

IN_MASK = "Masks and fill values hold such values on purpose, so there is nothing to do."
LOWEST = frozenset(-dtype.largest for dtype in ARITHMETIC)  # a mask keeps its fill when it is cast to a wider dtype
SMALLEST_FILL = F16.largest  # in magnitude, unless a name vouches for it


def is_mask(context: TensorContext) -> bool:
    """Whether it is a mask. One with a finite fill is read again, since the statistics lose the other values."""
    found = context.found
    if not looks_like_a_mask(context.tensor, found):
        return False
    if found.min is None or found.min >= 0:
        return True
    ones = context.between(1, 1).number if found.max == 1 else 0
    return context.between(found.min, found.min).number + ones == _finite_non_zeros(found)


def is_a_sound_mask(tensor: Tensor, found: TensorReport) -> bool:
    """A mask may hold -Inf, and no +Inf."""
    return not found.posinf and looks_like_a_mask(tensor, found)


def looks_like_a_mask(tensor: Tensor, found: TensorReport) -> bool:
    """Whether the statistics are a mask's, NaN and +Inf aside. That settles it unless the fill is finite."""
    if found.zeros in (None, found.count) or not _has_the_values(found) or not may_be_a_mask(tensor):
        return False
    is_vouched_for = roles.is_constant(tensor) or roles.is_named_a_mask(tensor)
    fill = -math.inf if found.neginf else min(found.min or 0, 0)
    has_zeros, has_ones = bool(found.zeros), found.max == 1
    if has_zeros + has_ones + bool(fill) < 2:
        return is_vouched_for and not (fill and roles.is_matrix(tensor))  # which would mask everything
    if fill in (0, -math.inf) or fill in LOWEST:
        return True
    return is_vouched_for and fill <= -1 and has_zeros != has_ones


def may_be_a_mask(tensor: Tensor) -> bool:
    """Whether all but its values allow it."""
    if tensor.dtype.kind is Kind.COMPLEX or not tensor.count:
        return False
    if roles.is_constant(tensor):
        return True
    if roles.is_optimizer_state(tensor) or roles.is_gradient_or_activation(tensor, None):
        return False
    if tensor.name.endswith("bias"):  # a layer's own is a vector, and attention's is a square
        return roles.is_named_a_mask(tensor) or (roles.is_matrix(tensor) and tensor.shape[-1] == tensor.shape[-2])
    is_learned = roles.is_weight(tensor) or roles.is_scale(tensor) or roles.is_statistic(tensor)
    return not is_learned and (tensor.count > 1 or roles.is_named_a_mask(tensor))


def is_fill(tensor: Tensor, found: TensorReport) -> bool:
    """Whether it is a constant of a model's code that fills or masks, as one value or with 0 or 1 above the rest."""
    return roles.is_constant(tensor) and (found.min == found.max or found.max in (0, 1))


def masks_among(tensors: Sequence[Tensor], reports: Sequence[TensorReport]) -> set[Tensor]:
    """Gives the masks that have a fill or are named so. One that is named so counts even while it masks nothing."""
    masks = set()
    highs = enumerate(column_of(reports, "max"))
    for place in [place for place, high in highs if high is None or high <= 0 or high == 1]:
        tensor, found = tensors[place], reports[place]
        has_a_fill = found.neginf or (found.min or 0) <= -SMALLEST_FILL
        if not has_a_fill and not roles.is_named_a_mask(tensor):
            continue
        if looks_like_a_mask(tensor, found) or (found.zeros == found.count and may_be_a_mask(tensor)):
            masks.add(tensor)
    return masks


def _has_the_values(found: TensorReport) -> bool:
    """Whether its finite values may all be 0, 1 or one fill."""
    low, high, l1, others = found.min or 0, found.max or 0, found.l1 or 0, _finite_non_zeros(found)
    if low >= 0:
        return high in (0, 1) and abs(l1 - others) < 1e-6  # a value between 0 and 1 would add less than 1
    if found.neginf:
        return False
    return high == 1 or (high <= 0 and math.isclose(l1, -low * others, rel_tol=1e-4))


def _finite_non_zeros(found: TensorReport) -> int:
    return found.count - (found.zeros or 0) - found.not_finite
