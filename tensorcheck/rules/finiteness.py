"""Rules about NaN and Inf."""

from dataclasses import replace

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, Scope, TensorReport
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.rules import masks, roles
from tensorcheck.rules.contexts import TensorContext, each_tensor
from tensorcheck.statistics import Matches

TITLE = "NaN and Inf"

NAN = Rule(
    "nan",
    "error",
    "Any NaN, in any dtype. In a log or a metric that was pickled beside the weights, it is a note.",
    "Training diverged, or a merge or conversion went wrong. Go back to an earlier checkpoint, or redo that step.",
    scope=Scope.ALL,
)
MAX_FILLED = 0.01  # the share of a tensor's values that `repair` sets to 0, unless it is forced
MENDABLE = "safetensors, PyTorch zip and GGUF files"
ARE_FEW = f"In {MENDABLE}, `tensorcheck repair` can replace so few values, with `--from` a sound copy or `--fill zero`."
IN_LOG = "It is in a log or a metric, on which no weight depends. Loss scaling logs the steps that it skips."


@each_tensor.among(lambda file, _: file.table.where("nan"))
def nan(context: TensorContext) -> Finding | None:
    count = context.found.nan or 0
    finding = _located(context, NAN, f"{count:,} NaN", Matches(count, context.measured.first_nan or 0))
    return finding.excused(IN_LOG if context.tensor.purpose is Purpose.LOG else None)


INF = Rule(
    "inf",
    "error",
    "Any +Inf or -Inf. These uses are healthy, and give only a note: -Inf in a mask, which holds nothing else but 0 or "
    "1; a constant that a graph or a module uses for filling or masking; a log or a metric that was pickled beside the "
    "weights; a single bookkeeping number, such as a best score or a loss; a clipping bound, such as `input_min`; and "
    "a running minimum or maximum that has seen no data, such as an observer's `min_val` that is all +Inf.",
    "A value overflowed, in training or in a cast to a narrower dtype. Go back to an earlier checkpoint, or convert to "
    "a dtype with more range.",
    scope=Scope.ALL,
)
IN_BOOKKEEPING = "A score or a loss starts at Inf on purpose, and no weight depends on it."
IN_BOUND = "It means that nothing is clipped on this side, so there is nothing to do."
IN_OBSERVER = "An observer or a metric holds Inf until it has seen data. Calibrate an observer that is to be used."
RUNNING_EXTREME = regex(r"(?:^|\.)(min|max)_val(?:ue)?\Z")  # of torch's observers, and of torchmetrics


@each_tensor.among(lambda file, _: file.table.where("posinf", "neginf"))
def inf(context: TensorContext) -> Finding | None:
    tensor, found, measured = context.tensor, context.found, context.measured
    why_healthy, signs = why_inf_is_healthy(tensor, found), {}
    if found.posinf:
        signs["+Inf"] = Matches(found.posinf, measured.first_posinf or 0)
    is_a_damaged_mask = not why_healthy and roles.is_named_a_mask(tensor) and masks.looks_like_a_mask(tensor, found)
    if found.neginf and not is_a_damaged_mask:  # in which only +Inf is at fault
        signs["-Inf"] = Matches(found.neginf, measured.first_neginf or 0)
    what = " and ".join(f"{where.number:,} {sign}" for sign, where in signs.items())
    counts, firsts = zip(*signs.values(), strict=True)
    return _located(context, INF, what, Matches(sum(counts), min(firsts))).excused(why_healthy)


def are_few(bad: int, count: int) -> bool:
    return bad <= MAX_FILLED * count


def _located(context: TensorContext, rule: Rule, what: str, where: Matches) -> Finding:
    """Makes the finding. It advises a repair only if that would leave the tensor nearly whole."""
    finding, found = context.located(rule, what, where), context.found
    is_mendable = context.file.path is not None and are_few(found.not_finite, found.count)
    return replace(finding, advice=f"{rule.advice} {ARE_FEW}") if is_mendable else finding


def why_inf_is_healthy(tensor: Tensor, found: TensorReport) -> str | None:
    """Gives the advice for a healthy use of Inf, or None if this one is a fault."""
    if _has_seen_no_data(tensor, found):
        return IN_OBSERVER
    if tensor.purpose is Purpose.LOG:
        return IN_LOG
    if roles.is_bookkeeping(tensor):
        return IN_BOOKKEEPING
    if roles.is_bound(tensor):
        return IN_BOUND
    if masks.is_fill(tensor, found) and (found.count == 1 or not found.posinf):
        return masks.IN_MASK
    return masks.IN_MASK if masks.is_a_sound_mask(tensor, found) else None


def _has_seen_no_data(tensor: Tensor, found: TensorReport) -> bool:
    """Whether it is a running minimum that is still +Inf, or a maximum that is -Inf, in every channel."""
    named = RUNNING_EXTREME.search(tensor.name)
    if not named or roles.is_matrix(tensor):
        return False
    return found.count == (found.posinf if named[1] == "min" else found.neginf)
