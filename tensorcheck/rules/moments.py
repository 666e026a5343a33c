"""The rule about the moments that Adam keeps."""

import math
from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, Scope, TensorReport, Threshold
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.words import counted, percent

TITLE = "Optimizer state"

SHARE = Threshold("share", 0.5, "the share of a tensor's values for which only the second moment may be zero")
FLUSHED_MOMENTS = Rule(
    "flushed-moments",
    "warning",
    "Adam's second moments that were rounded to zero. They are mostly zero where the first moments are not. It is fine "
    "if both are zero, as for a token that was never seen.",
    "They were cast to F16, which rounds values under 6e-8 to zero. Adam divides by their square root, so the first "
    "steps after resuming will be far too large. Save them as F32 or BF16.",
    (SHARE,),
    scope=Scope.TRAINING,
)

# The first moment's name for each name of the second: in PyTorch, optax, Paddle and MLX.
FIRST_OF = {"exp_avg_sq": "exp_avg", "nu": "mu", "moment2": "moment1", "v": "m"}
_SECOND = regex(r"exp_avg_sq|(?<![^./])nu(?![^./])|moment2|(?<=\.)v\Z")
MIN_VALUES = 64
NEGLIGIBLE = 1e-15  # a first moment that moves no weight, even when it is divided by epsilon alone


@each_checkpoint
def flushed_moments(checkpoint: CheckpointContext) -> Iterator[Finding]:
    flushed = []
    for first, second in _pairs_with_zeros(checkpoint):
        moving, kept = (moments.count - (moments.zeros or 0) for moments in (first, second))
        limit = checkpoint.policy.settings(second.name).limit(SHARE)
        if moving >= MIN_VALUES and moving - kept > limit * moving and _matters(first, second, kept):
            flushed.append((moving - kept, moving, second))
    if flushed:
        lost, moving, second = max(flushed, key=lambda pair: pair[0])
        problem = (
            f"At least {percent(lost / moving)} of these {second.dtype} values are zero where the first moment is not"
        )
        others = f"; the same goes for {counted(len(flushed) - 1, 'more tensor')}" if len(flushed) > 1 else ""
        yield checkpoint.finding(FLUSHED_MOMENTS, problem + others, second.name)


def _pairs_with_zeros(checkpoint: CheckpointContext) -> Iterator[tuple[TensorReport, TensorReport]]:
    words = "exp_avg_sq", "nu", "moment2", ".v"
    for table, row in ((file.table, row) for file in checkpoint.files for row in file.table.named(*words)):
        name = table.names[row]
        matches = list(_SECOND.finditer(name))
        if matches and (second := table[row]).zeros and second.dtype[0] not in "IU":
            match = matches[-1]
            first = checkpoint.statistics(name[: match.start()] + FIRST_OF[match[0]] + name[match.end() :])
            if first and first.shape == second.shape and first.l2:
                yield first, second


def _matters(first: TensorReport, second: TensorReport, kept: int) -> bool:
    """Whether the lost moments would move a weight.

    The square of a gradient under 1e-22 is zero in F32 too, and no harm comes of that.
    (L1 / L2)² is about the number of values that are not tiny beside the others.
    """
    l1, l2 = first.l1 or 0, first.l2 or 1
    has_the_range = second.dtype in ("F32", "BF16", "F64")
    return not has_the_range or (l2 / math.sqrt(first.count) > NEGLIGIBLE and (l1 / l2) ** 2 > kept)
