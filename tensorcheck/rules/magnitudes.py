"""Rules that a tensor's extrema trip."""

import math
from dataclasses import replace

from tensorcheck.dtypes import F8_E8M0, F16
from tensorcheck.records import Finding, Rule, Scope, Threshold
from tensorcheck.records.tensors import Purpose
from tensorcheck.rules import masks, roles
from tensorcheck.rules.contexts import LARGEST, FileContext, TensorContext, each_tensor
from tensorcheck.rules.finiteness import IN_LOG
from tensorcheck.rules.policy import Settings
from tensorcheck.statistics import Rows
from tensorcheck.words import number

TITLE = "Values that are finite, but cannot be right"

WARNING_ABOVE = Threshold("warning-above", 1e6, "the magnitude above which it is a warning")
ERROR_ABOVE = Threshold("error-above", 1e30, "the magnitude above which it is an error")
HUGE_VALUE = Rule(
    "huge-value",
    "warning",
    "Values that are too large to come from training. Above `error-above` it is an error. Integers and E8M0 scales are "
    "exempt. Masks, fill values, logs, counters and bookkeeping numbers give a note. A variance is judged by its "
    "square root.",
    "Memory was saved before it was initialised, a bit flipped, or training is diverging. Compare with an earlier "
    "checkpoint or another copy, and check that every weight was loaded before the save.",
    (WARNING_ABOVE, ERROR_ABOVE),
    scope=Scope.TRAINING,
)
IN_COUNTER = "It is named like a counter, a score or a bound, which may be so large. As a weight, it is damaged."
MAX_COUNT = 2.0**64


def _limits(settings: Settings, is_variance: bool) -> tuple[float, float]:
    """Gives the magnitudes above which there is a finding, and an error."""
    fatal = settings.limit(ERROR_ABOVE)
    limit = min(settings.limit(WARNING_ABOVE), fatal)
    return (limit * limit, fatal * fatal) if is_variance else (limit, fatal)


def _large(file: FileContext, settings: Settings) -> Rows:
    return file.table.reaching(min(_limits(settings, is_variance)[0] for is_variance in (False, True)))


@each_tensor.among(_large)
def huge_value(context: TensorContext) -> Finding | None:
    tensor, peak = context.tensor, context.peak
    limit, fatal = _limits(context.settings, roles.is_variance(tensor))
    is_a_factor = context.use is not None and context.use.role == "factor"  # which may be an inverse
    if peak <= limit or tensor.dtype is F8_E8M0 or is_a_factor:
        return None
    if tensor.purpose is Purpose.OPTIMIZER and _is_a_count(context):
        return None
    finding = context.over_the_limit(HUGE_VALUE, fatal if peak > fatal else limit)
    return replace(finding, severity="error" if peak > fatal else "warning").excused(_why_large_is_healthy(context))


def _why_large_is_healthy(context: TensorContext) -> str | None:
    tensor, found = context.tensor, context.found
    if masks.is_fill(tensor, found) or masks.is_mask(context):
        return masks.IN_MASK
    if roles.is_rope_table(tensor) and (found.min or 0) > 0:
        return masks.IN_MASK
    if tensor.purpose is Purpose.LOG:
        return IN_LOG
    return IN_COUNTER if _is_a_count(context) or roles.is_bookkeeping(tensor) or roles.is_bound(tensor) else None


def _is_a_count(context: TensorContext) -> bool:
    return roles.is_counter(context.tensor) and (context.found.min or 0) >= 0 and context.peak <= MAX_COUNT


MIN_COUNT = Threshold("min-count", 1, "how many such values it takes", least=1)
SATURATED = Rule(
    "saturated",
    "warning",
    "F16 values at ±65504, the limit of F16. Masks give a note. FP8 is exempt, since it is scaled to reach its limit.",
    "Larger values were clamped in a cast to F16, or by hardware that saturates. Convert from the original again, to "
    "BF16 or F32.",
    (MIN_COUNT,),
    scope=Scope.TRAINING,
)


@each_tensor.among(lambda file, _: file.table.reaching(F16.largest))
def saturated(context: TensorContext) -> Finding | None:
    if context.tensor.dtype is not F16:
        return None
    where = context.magnitudes(F16.largest)
    if where.number < context.limit(MIN_COUNT):
        return None
    is_mask = masks.is_fill(context.tensor, context.found) or masks.is_mask(context)
    finding = context.located(SATURATED, f"{where.number:,} pinned at ±65504", where)
    return finding.excused(masks.IN_MASK if is_mask else None)


NEGATIVE_VARIANCE = Rule(
    "negative-variance",
    "error",
    "A variance below 0. It checks tensors named `running_var`, `exp_avg_sq` or `moving_variance`, and Keras's own.",
    "Its square root will be NaN. A merge that subtracts or extrapolates treated it as a weight, or the bytes are "
    "damaged. Copy it from one of the original models.",
    scope=Scope.TRAINING,
)


@each_tensor.among(lambda file, _: file.table.named(*roles.VARIANCES, roles.KERAS_NORM))
def negative_variance(context: TensorContext) -> Finding | None:
    least = context.found.min or 0
    if least >= 0 or context.tensor.dtype.is_integer or not roles.is_variance(context.tensor):
        return None
    where = context.between(-LARGEST, -math.ulp(0))
    return context.located(NEGATIVE_VARIANCE, f"{where.number:,} below 0", where, f"; the least is {number(least)}")
