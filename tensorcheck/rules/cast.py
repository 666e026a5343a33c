"""The rule behind `--cast`."""

import math
from collections.abc import Iterator
from functools import cache

from tensorcheck.dtypes import DTYPES, F8_E8M0, DType, Kind, Specials
from tensorcheck.records import Finding, Rule, Scope
from tensorcheck.rules import masks
from tensorcheck.rules.contexts import CheckpointContext, FileContext, each_checkpoint, each_file
from tensorcheck.statistics import Rows, rows_where
from tensorcheck.words import counted, number

TITLE = "Casts to another dtype"

TARGETS = tuple(dtype for dtype in DTYPES.values() if dtype.kind is Kind.FLOAT and dtype is not F8_E8M0)
CAST_OVERFLOW = Rule(
    "cast-overflow",
    "error",
    "With `--cast`, values that are too large for that dtype. In a mask they give a note. Another note counts the "
    "values that would be rounded to zero. No scale is applied.",
    "They would become Inf or NaN, or be clamped. Keep this tensor in a dtype with more range, or scale it first.",
    scope=Scope.OWN_WEIGHTS,
)
IN_MASK = "A mask still works with -Inf, as long as the dtype has -Inf and no row is completely masked."
ACTIVATIONS = "A model whose weights fit can still overflow as it runs, so try it on real inputs."


@cache
def flush_bands(target: DType) -> dict[DType, tuple[float, float]]:
    """Gives the lowest and the highest magnitude that would flush to zero, for each dtype that has any."""
    return {dtype: (dtype.smallest, target.smallest / 2) for dtype in TARGETS if dtype.smallest < target.smallest}


@each_file
def cast_overflow(file: FileContext) -> Iterator[Finding]:
    """Finds what would overflow if it were rounded to the nearest value of the policy's `cast`."""
    if not (target := file.policy.cast):
        return
    # A tie goes to the even mantissa. The largest value's is odd, unless NaN has taken the pattern above it.
    tie = target.largest + math.ldexp(0.5, math.frexp(target.largest)[1] - 1 - target.mantissa)
    overflow = math.nextafter(tie, math.inf) if target.specials is Specials.ALL_ONES_NAN else tie
    for row in _castable(file, file.table.reaching(overflow)):
        context, flushed = file.tensor(row), file.table.flushed[row] if file.table.flushed else 0
        where = context.magnitudes(overflow)
        what = f"{where.number:,} beyond {target.name}'s ±{target.largest:g}"
        more = f"; the largest magnitude is {number(context.peak)}"
        more += f"; {flushed:,} would flush to zero" if flushed else ""
        yield context.located(CAST_OVERFLOW, what, where, more).excused(IN_MASK if masks.is_mask(context) else None)


@each_checkpoint
def cast_summary(checkpoint: CheckpointContext) -> Iterator[Finding]:
    files, target = [file for file in checkpoint.files if file.table], checkpoint.policy.cast
    if not target or not files:
        return
    read = sum(len(file.table) for file in files) - len(checkpoint.quantised.weights)
    weights = (
        "Weights" if checkpoint.is_whole and read >= len(checkpoint.tensors) else "Of those that were read, the weights"
    )
    overflows = any(found.rule == CAST_OVERFLOW.name and found.severity == "error" for found in checkpoint.findings)
    problem = f"{weights} {'do not fit' if overflows else 'fit'} {target.name}; activations not checked"
    flushing = [
        (file.table.flushed[row], file.table.tensors[row])
        for file in files
        for row in _castable(file, rows_where(file.table.flushed))
    ]
    if flushing:
        share, name = max((flushed / tensor.count, tensor.name) for flushed, tensor in flushing)
        problem += (
            f". {counted(sum(flushed for flushed, _ in flushing), 'value')} in {counted(len(flushing), 'tensor')} "
            f"would flush to zero, at worst {100 * share:.3g}% of {name}"
        )
    yield checkpoint.finding(CAST_OVERFLOW, problem).excused(ACTIVATIONS)


def _castable(file: FileContext, rows: Rows) -> Iterator[int]:
    """Keeps the rows of floats that are not the codes of a quantised weight."""
    for row in sorted(set(rows)):
        use = file.use_of(tensor := file.table.tensors[row])
        if tensor.dtype in TARGETS and not (use and use.is_codes):
            yield row
