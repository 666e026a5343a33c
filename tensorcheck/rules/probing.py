"""What `probe` finds when it loads a model, runs it, and holds it to a reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule
from tensorcheck.words import counted, listed, number, percent

if TYPE_CHECKING:  # every scan loads the rules
    from tensorcheck.records.probing import Layer

TITLE = "What `probe` finds"

LOAD_MISMATCH = Rule(
    "load-mismatch",
    "error",
    "Weights that the library's own loader cannot use. It raises, or leaves a weight at its random start. Weights that "
    "it ignores are a warning, unless they are the head of another task.",
    "The weights were saved from another class or config, or with a wrapper still on. Save them again from the model "
    "that the config describes.",
)
GIBBERISH = Rule(
    "gibberish",
    "error",
    "A loss that is about that of guessing. It is at least 90% of that, on each sample that fits the tokenizer.",
    "The weights do not go with the config or the tokenizer, or were never trained. `--against` a sound copy names "
    "the layer. If the model is not meant for such text, give it some with `--text`.",
)
OUTPUTS_DIFFER = Rule(
    "outputs-differ",
    "error",
    "A model that does not behave as its reference does. It names the first layer whose added error stands out, or is "
    "more than its weights' error explains. Otherwise the mean KL is over the bound, which by default is 1 nat.",
    "A conversion or a merge went wrong there. `tensorcheck diff` shows which weights differ. For a fine-tune, give "
    "`--max-mean`, and then only that bound counts.",
)
POOR_COPY = (
    "No one layer is at fault. Keep more bits, or look for a fault that all layers share with `tensorcheck diff`."
)
IGNORED = "The model runs without them, so it may not be the one that was saved. Compare the config with the weights."

GUESSING_SHARE = 0.9
# Heads that another class of the same model has, and weights that only training uses.
IS_OPTIONAL = regex(
    r"(\A|\.)(pooler|cls|classifier|classification_head|score|qa_outputs|lm_head|head|seq_relationship|vocab_\w+"
    r"|\w+_predictions|quantizer|project_\w+|masked_spec_embed|mask_token|mtp)(\.|\Z)"
)
MAY_BE_ABSENT = regex(r"(\A|\.)(pooler|masked_spec_embed|num_batches_tracked)(\.|\Z)")

# All of these are relative errors, or factors between two of them.
NOISE = 1e-4  # of the arithmetic in F32
RUINED = 0.8  # what a layer adds has little to do with the reference's
STANDS_OUT = 3  # times the median of its peers, or the rounding of its dtypes
AMPLIFIED = 50  # the most that a layer makes of an error in its weights
MOVED_SCALES = 0.01  # more than BF16 rounds a norm by
UNSEEN = 0.02  # in a weight that the inputs do not reach; less may be a few rows for unused tokens
MERGE_SLACK = 0.25


class ComparedLayer(NamedTuple):
    """A layer, with what is needed to judge it."""

    layer: Layer
    is_block: bool
    rounding: float  # the error that the storage of its weights explains
    vector_error: float = 0.0  # the largest among its norms and biases, which no quantiser rounds coarsely
    effect: float = 0.0  # of the adapter on what it adds


def load_findings(
    path: str | None, missing: Sequence[str], unused: Sequence[str], misshapen: Mapping[str, str]
) -> Iterator[Finding]:
    """Gives one finding at most, since a weight under a wrong name is both missing and unused."""
    missing = [name for name in missing if not MAY_BE_ABSENT.search(name)]
    unused = [name for name in unused if not IS_OPTIONAL.search(name)]
    ignores = f"ignores {counted(len(unused), 'tensor')}: {listed(unused)}"
    if misshapen:
        name, shapes = next(iter(misshapen.items()))
        others = f", and so it is with {counted(len(misshapen) - 1, 'other')}" if len(misshapen) > 1 else ""
        yield LOAD_MISMATCH.finding(f"The loader refuses it: {shapes}{others}", path, name)
    elif missing:
        problem = f"The loader leaves {counted(len(missing), 'weight')} at a random start: {listed(missing)}"
        yield LOAD_MISMATCH.finding(problem + (f". It {ignores}" if unused else ""), path, missing[0])
    elif unused:
        yield LOAD_MISMATCH.finding(f"The loader {ignores}", path, unused[0], severity="warning", advice=IGNORED)


def first_wrong(layers: Sequence[ComparedLayer]) -> Finding | None:
    """Judges each layer beside the other blocks of its class, or else beside all blocks."""
    blocks = [own.layer for own in layers if own.is_block and own.layer.added_error is not None]
    # AWQ and its like move scales from the norms into the matrices. Then the weights say nothing by themselves.
    are_scales_moved = _median([own.vector_error for own in layers if own.is_block]) > MOVED_SCALES
    for own in layers:
        others = [other for other in blocks if other is not own.layer]
        peers = [other for other in others if other.kind == own.layer.kind] or others
        if problem := _fault_of(own, peers, are_scales_moved):
            return OUTPUTS_DIFFER.finding(problem, None, own.layer.name)
    return None


def _fault_of(own: ComparedLayer, peers: Sequence[Layer], are_scales_moved: bool) -> str | None:
    """Says what is wrong with a layer, if its weights' error and its peers' do not explain its own."""
    error, moved = own.layer.added_error, own.layer.weight_error or 0.0
    usual = _median([peer.added_error or 0.0 for peer in peers])
    usually_moved = _median([peer.weight_error or 0.0 for peer in peers])
    is_beyond_rounding = moved > STANDS_OUT * own.rounding
    weight_stands_out = is_beyond_rounding and moved > STANDS_OUT * usually_moved and not are_scales_moved
    weights = f"one of its weights is off by {percent(moved)}"
    if error is None or (error <= NOISE and moved > UNSEEN):  # as in an expert or a row that no token takes
        return f"These inputs do not show it, but {weights}" if weight_stands_out else None
    if not math.isfinite(error):
        return "It cannot do what the reference's does: it is absent, has another shape, or gives NaN or Inf"
    if error <= NOISE:
        return None
    adds = f"Its added error is {percent(error)}"
    merged = own.layer.merged
    if merged is not None and abs(merged - 1) > MERGE_SLACK and abs(merged - 1) * own.effect > error / STANDS_OUT:
        return f"{adds}, and it has {percent(merged)} of the adapter's effect"
    if error > AMPLIFIED * max(moved, NOISE / AMPLIFIED):
        return f"{adds}, although " + (
            f"no weight is off by more than {percent(moved)}" if moved else "its weights are equal"
        )
    if is_beyond_rounding and error > RUINED:
        return f"{adds}, and {weights}"
    if peers and (weight_stands_out or (is_beyond_rounding and error > STANDS_OUT * usual)):
        return f"{adds}, where the median block's is {percent(usual)}, and {weights}"
    return None


def whole_output(
    layers: Sequence[Layer], error: float, kl: float | None, bound: float, is_exact: bool
) -> Finding | None:
    """Judges the outputs, once no layer is to blame. `is_exact` says that both models ran in F32."""
    if kl is not None and not kl <= bound:
        return OUTPUTS_DIFFER.finding(
            f"The mean KL is {number(kl)} nats, and the bound is {bound:g}", None, advice=POOR_COPY
        )
    if kl is None and not error <= RUINED:
        return OUTPUTS_DIFFER.finding(f"The outputs differ by {percent(error)}", None, advice=POOR_COPY)
    if is_exact and error > AMPLIFIED * max([NOISE / AMPLIFIED, sum(layer.added_error or 0.0 for layer in layers)]):
        problem = f"The outputs differ by {percent(error)}, although each layer agrees with the reference's"
        return OUTPUTS_DIFFER.finding(problem, None, advice="Look for a mask, a window or a scale in the two configs.")
    return None


def _median(numbers: Sequence[float]) -> float:
    return sorted(numbers)[(len(numbers) - 1) // 2] if numbers else 0.0
