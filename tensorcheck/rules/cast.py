"""The rule behind `--cast`."""

import math
from collections.abc import Iterator
from functools import cache

from tensorcheck.dtypes import DTYPES, F8_E8M0, DType, Kind, Specials
from tensorcheck.records import Finding, Rule
from tensorcheck.rules import masks
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.subjects import CheckpointContext, TensorContext, Watcher, watchers
from tensorcheck.words import counted, number

TITLE = "Casts to another dtype"

TARGETS = tuple(dtype for dtype in DTYPES.values() if dtype.kind is Kind.FLOAT and dtype is not F8_E8M0)
CAST_OVERFLOW = Rule(
    "cast-overflow",
    "error",
    "With `--cast`, values that are too large for that dtype. In a mask they give a note. Another note counts the "
    "values that would be rounded to zero. No scale is applied.",
    "They would become Inf or NaN, or be clamped. Keep this tensor in a dtype with more range, or scale it first.",
)
IN_MASK = "A mask still works with -Inf, as long as the dtype has -Inf and no row is completely masked."
ACTIVATIONS = "A model whose weights fit can still overflow as it runs, so try it on real inputs."


@cache
def flush_bands(target: DType) -> dict[DType, tuple[float, float]]:
    """Gives the lowest and the highest magnitude that would flush to zero, for each dtype that has any."""
    return {dtype: (dtype.smallest, target.smallest / 2) for dtype in TARGETS if dtype.smallest < target.smallest}


@watchers
class Cast(Watcher):
    """What rounding to the nearest value of the policy's `cast` would do to one checkpoint."""

    @staticmethod
    def is_on(policy: Policy) -> bool:
        return policy.cast is not None

    def __init__(self, policy: Policy) -> None:
        assert policy.cast
        self.target = target = policy.cast
        self.fits = True
        self.flushed = self.flushing = 0  # values, and the tensors that they are in
        self.worst = 0.0, ""  # the largest share of a tensor that is flushed
        # A tie goes to the even mantissa. The largest value's is odd, unless NaN has taken the pattern above it.
        tie = target.largest + math.ldexp(0.5, math.frexp(target.largest)[1] - 1 - target.mantissa)
        self.overflow = math.nextafter(tie, math.inf) if target.specials is Specials.ALL_ONES_NAN else tie

    def see(self, subject: TensorContext) -> Iterator[Finding]:
        tensor, target = subject.tensor, self.target
        if tensor.dtype not in TARGETS or not subject.peak or subject.is_codes:
            return
        band = flush_bands(target).get(tensor.dtype)
        flushed = subject.magnitudes(*band).number if band else 0
        if flushed:
            self.flushed, self.flushing = self.flushed + flushed, self.flushing + 1
            self.worst = max(self.worst, (flushed / tensor.count, tensor.name))
        if subject.peak >= self.overflow:
            where = subject.magnitudes(self.overflow)
            what = f"{where.number:,} beyond {target.name}'s ±{target.largest:g}"
            more = f"; the largest magnitude is {number(subject.peak)}"
            more += f"; {flushed:,} would flush to zero" if flushed else ""
            if masks.is_mask(subject):
                yield subject.located(CAST_OVERFLOW, what, where, more, "note", IN_MASK)
            else:
                self.fits = False
                yield subject.located(CAST_OVERFLOW, what, where, more)

    def end_checkpoint(self, contents: CheckpointContext) -> Iterator[Finding]:
        if not contents.statistics:
            return
        all_read = contents.is_whole and len(contents.statistics) == len(contents.tensors)
        weights = "Weights" if all_read else "Of those that were read, the weights"
        problem = f"{weights} {'fit' if self.fits else 'do not fit'} {self.target.name}; activations not checked"
        if self.flushed:
            share, name = self.worst
            problem += (
                f". {counted(self.flushed, 'value')} in {counted(self.flushing, 'tensor')} would flush to zero, at "
                f"worst {100 * share:.3g}% of {name}"
            )
        yield CAST_OVERFLOW.finding(problem, contents.path, severity="note", advice=ACTIVATIONS)
