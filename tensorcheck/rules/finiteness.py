"""Rules about NaN and Inf."""

from tensorcheck.records import Finding, Rule, TensorReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import Matches, TensorContext, each_tensor, no_sheet

TITLE = "NaN and Inf"

NAN = Rule(
    "nan",
    "error",
    "Any NaN, in any dtype.",
    "Training diverged, or a merge or conversion went wrong. Go back to an earlier checkpoint, or redo that step. If "
    "only a few values are bad, `tensorcheck repair` can replace them, with `--from` or `--fill zero`.",
)


@each_tensor.among(no_sheet)
def nan(subject: TensorContext) -> Finding | None:
    if not (count := subject.found.nan):
        return None
    return subject.located(NAN, f"{count:,} NaN", Matches(count, subject.measured.first_nan or 0))


INF = Rule(
    "inf",
    "error",
    "Any +Inf or -Inf. These uses are healthy, and give only a note: -Inf in a mask; a constant that a graph or a "
    "module uses for filling or masking; a single bookkeeping number, such as a best score or a loss; a clipping "
    "bound, such as `input_min`; and a quantisation observer that has seen no data, whose `min_val` is all +Inf or "
    "whose `max_val` is all -Inf.",
    "A value overflowed, in training or in a cast to a narrower dtype. Go back to an earlier checkpoint, or convert to "
    "a dtype with more range. If only a few values are bad, `tensorcheck repair` can replace them, with `--from` or "
    "`--fill zero`.",
)
IN_MASK = "Masks and fill values hold -Inf on purpose, so there is nothing to do."
IN_BOOKKEEPING = "A score or a loss starts at Inf on purpose, and no weight depends on it."
IN_BOUND = "It means that nothing is clipped on this side, so there is nothing to do."
IN_OBSERVER = "A quantisation observer holds Inf until it has seen data. Calibrate it if it is meant to be used."


@each_tensor.among(no_sheet)
def inf(subject: TensorContext) -> Finding | None:
    found, measured, excuse = subject.found, subject.measured, None
    if not found.posinf and not found.neginf:
        return None
    signs = {
        "+Inf": Matches(found.posinf or 0, measured.first_posinf or 0),
        "-Inf": Matches(found.neginf or 0, measured.first_neginf or 0),
    }
    if _is_unused_observer(found):
        excuse = IN_OBSERVER
    elif roles.is_bookkeeping(subject.tensor):
        excuse = IN_BOOKKEEPING
    elif roles.is_bound(subject.tensor):
        excuse = IN_BOUND
    elif subject.is_fill and (found.count == 1 or not found.posinf):
        excuse = IN_MASK
    elif roles.is_mask(subject.tensor):
        excuse = None if found.posinf else IN_MASK
        del signs["-Inf" if found.posinf else "+Inf"]
    signs = {sign: where for sign, where in signs.items() if where.number}
    what = " and ".join(f"{where.number:,} {sign}" for sign, where in signs.items())
    counts, firsts = zip(*signs.values(), strict=True)
    return subject.located(INF, what, Matches(sum(counts), min(firsts)), "", "note" if excuse else None, excuse)


def may_hold_inf(tensor: Tensor, has_posinf: bool, has_neginf: bool) -> bool:
    """Whether these infinities are of a healthy use, for a command that has not counted them."""
    last = tensor.name.rpartition(".")[2]
    if roles.is_bookkeeping(tensor) or roles.is_bound(tensor) or (roles.is_constant(tensor) and tensor.count == 1):
        return True
    is_mask = roles.is_mask(tensor) or roles.is_constant(tensor)
    return (not has_posinf and (is_mask or last == "max_val")) or (not has_neginf and last == "min_val")


def _is_unused_observer(found: TensorReport) -> bool:
    """torch's observers start with `min_val` at +Inf and `max_val` at -Inf."""
    untouched = {"min_val": found.posinf, "max_val": found.neginf}
    return untouched.get(found.name.rpartition(".")[2]) == found.count
