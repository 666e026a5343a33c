"""Rules about NaN and Inf."""

from tensorcheck.records import Finding, Rule, TensorReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import Matches, Subject, each_tensor

TITLE = "NaN and Inf"

NAN = Rule(
    "nan",
    "error",
    "Any NaN, however the dtype spells it.",
    "Training diverged, or a merge or conversion went wrong. Go back to an earlier checkpoint, or redo that step.",
)


@each_tensor
def nan(subject: Subject) -> Finding | None:
    if not (count := subject.found.nan):
        return None
    return subject.located(NAN, f"{count:,} NaN", Matches(count, subject.measured.first_nan or 0))


INF = Rule(
    "inf",
    "error",
    "Any +Inf or -Inf. Two uses are healthy, and give a note: -Inf in a mask, and a quantisation observer that has "
    "seen no data, whose `min_val` is all +Inf or whose `max_val` is all -Inf.",
    "A value overflowed, in training or in a cast to a narrower dtype. Go back to an earlier checkpoint, or convert "
    "to a dtype with more range.",
)
IN_MASK = "Masks and fill values hold -Inf on purpose, so there is nothing to do."
IN_OBSERVER = "A quantisation observer starts this way. Calibrate it if it is meant to be used."


@each_tensor
def inf(subject: Subject) -> Finding | None:
    found, measured, excuse = subject.found, subject.measured, None
    if not found.posinf and not found.neginf:
        return None
    signs = {
        "+Inf": Matches(found.posinf or 0, measured.first_posinf or 0),
        "-Inf": Matches(found.neginf or 0, measured.first_neginf or 0),
    }
    if _is_unused_observer(found):
        excuse = IN_OBSERVER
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
    return (not has_posinf and (roles.is_mask(tensor) or last == "max_val")) or (not has_neginf and last == "min_val")


def _is_unused_observer(found: TensorReport) -> bool:
    """torch's observers start with `min_val` at +Inf and `max_val` at -Inf."""
    untouched = {"min_val": found.posinf, "max_val": found.neginf}
    return untouched.get(found.name.rpartition(".")[2]) == found.count
