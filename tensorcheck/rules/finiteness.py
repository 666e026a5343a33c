"""Rules about NaN and Inf."""

from collections.abc import Iterator

from tensorcheck.records import Finding, Measurement
from tensorcheck.rules import Rule, roles

NAN = Rule(
    "nan",
    "error",
    "Training diverged, or a merge or conversion went wrong. Go back to an earlier checkpoint, or redo that step.",
)
INF = Rule(
    "inf",
    "error",
    "A value overflowed, in training or in a cast to a narrower dtype. Go back to an earlier checkpoint, or convert "
    "to a dtype with more range.",
)
INF_IN_MASK = Rule("inf", "note", "Masks and fill values hold -Inf on purpose, so there is nothing to do.")
INF_IN_OBSERVER = Rule(
    "inf", "note", "A quantisation observer starts this way. Calibrate it if it is meant to be used."
)


def check(measured: Measurement, path: str | None) -> Iterator[Finding]:
    tensor, found = measured.tensor, measured.statistics

    def finding(rule: Rule, counts: dict[str, int | None], *firsts: int | None) -> Finding:
        index = tensor.index(min(first for first in firsts if first is not None))
        what = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        total = sum(count or 0 for count in counts.values())
        if not index:
            problem = what
        elif total == 1:
            problem = f"{what}, at {list(index)}"
        else:
            problem = f"{what} in {found.count:,} values, the first at {list(index)}"
        return rule.finding(problem, path, tensor.name, index)

    if found.nan:
        yield finding(NAN, {"NaN": found.nan}, measured.first_nan)
    if found.posinf or found.neginf:
        if _is_unused_observer(measured):
            rule = INF_IN_OBSERVER
        elif not roles.is_mask(tensor):
            rule = INF
        elif found.posinf:
            yield finding(INF, {"+Inf": found.posinf}, measured.first_posinf)
            return
        else:
            rule = INF_IN_MASK
        yield finding(rule, {"+Inf": found.posinf, "-Inf": found.neginf}, measured.first_posinf, measured.first_neginf)


def _is_unused_observer(measured: Measurement) -> bool:
    """torch's observers start with `min_val` at +Inf and `max_val` at -Inf."""
    found = measured.statistics
    untouched = {"min_val": found.posinf, "max_val": found.neginf}
    return untouched.get(found.name.rpartition(".")[2]) == found.count
