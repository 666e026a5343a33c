"""Rules that hold a checkpoint to a reference or a policy."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked, Rule, Scope, Threshold
from tensorcheck.records.documents import Compared, Documents
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, Reference, TensorContext, each_checkpoint, each_tensor
from tensorcheck.rules.descriptions import Comparison
from tensorcheck.words import counted, matches

TITLE = "`--like` and a policy's expectations"

UNLIKE_REFERENCE = Rule(
    "unlike-reference",
    "error",
    "With `--like`, something is missing, extra or of another shape. That is a tensor; or a config, a tokenizer, a "
    "chat template or a subfolder that only the reference has. Names pair as in `diff`, and dtypes and quantisation "
    "may differ. These are fine: rows for added tokens; a tied head that only one side stores; buffers that "
    "only some versions of transformers save, such as `position_ids`; and a trainer's save or a file that was "
    "named alone, without the reference's documents.",
    "The save dropped, renamed or resized it, or this is another architecture. Save the whole, unwrapped model, or "
    "choose another reference.",
    scope=Scope.OWN_WEIGHTS,
)
SAVE_IT_TOO = "Save it beside the weights, as `save_pretrained` of the model and of the tokenizer do."
OLD_BUFFERS = regex(
    r"\.(position_ids|masked_bias|rotary_emb\.inv_freq|EncDecAttention\.relative_attention_bias\.weight)\Z"
    r"|\.(embed_positions\._float_tensor|(en|de)coder\.version)\Z"  # of fairseq
)
LOGITS_BIAS = "final_logits_bias"  # of BART's family, which is zeros if it is not stored
BASE_MODELS = "model", "transformer", "backbone", "language_model"
TAKEN_EITHER_WAY = "transformers takes the names of a base model with or without its prefix, and other loaders may not."


@each_checkpoint
def unlike_reference(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    if (reference := checkpoint.reference) is None:
        return
    own, other = checkpoint.documents, reference.documents
    common = [kind for kind in other.kinds if kind in own.kinds]
    count = counted(len(reference.pairs) + len(reference.missing), "tensor")
    yield Compared(f"the reference: {', '.join([count, *common])}")
    yield from _prefixes(checkpoint, reference)
    yield from _tensors(checkpoint, reference)
    lost = [kind for kind in reference.wanted if kind not in own.kinds and kind not in own.unreadable]
    for kind in lost:
        if kind != "chat template" or "tokenizer" not in lost:
            problem = f"It has no {kind}, and the reference has one"
            yield UNLIKE_REFERENCE.finding(problem, checkpoint.path, advice=SAVE_IT_TOO)
    if common:
        names, tensors = ("the reference", "this model"), list(checkpoint.weights.values())
        comparison = Comparison(
            other, own, names, checkpoint.path, reference.tensors, tensors, lambda t: checkpoint.statistics(t.name)
        )
        yield from comparison.run("warning")[1]


def _prefixes(checkpoint: CheckpointContext, reference: Reference) -> Iterator[Finding]:
    model_type = str(checkpoint.documents.settings.values.get("model_type") or "").replace("-", "_")
    for theirs, ours, count in reference.prefixes:
        how = " in place of ".join(f"`{x}` {side}" for x, side in ((ours, "here"), (theirs, "in the reference")) if x)
        finding = checkpoint.finding(UNLIKE_REFERENCE, f"{counted(count, 'name')} paired only despite the prefix {how}")
        if not all(word in BASE_MODELS or word in model_type for word in f"{theirs}{ours}".split(".")):
            yield finding
        else:
            yield replace(finding, severity="note" if model_type else "warning", advice=TAKEN_EITHER_WAY)


def _tensors(checkpoint: CheckpointContext, reference: Reference) -> Iterator[Finding]:
    own, other = checkpoint.documents, reference.documents
    may_be_tied = bool(other.settings.library) and not other.adapter_config and other.is_tied is not False
    is_tied = may_be_tied if own.is_tied is None else own.is_tied
    for tensor in reference.missing if checkpoint.is_whole else ():
        if not _is_a_buffer(tensor, other) and not (is_tied and _has_a_twin(tensor, checkpoint.weights.values())):
            problem = f"It is missing; the reference has it as {list(tensor.shape)}"
            yield checkpoint.finding(UNLIKE_REFERENCE, problem, tensor.name)
    for tensor in reference.extra:
        is_idle = _is_a_buffer(tensor, own) and not _is_a_bias_in_use(tensor, checkpoint)
        if not is_idle and not (may_be_tied and _has_a_twin(tensor, reference.tensors)):
            yield checkpoint.finding(UNLIKE_REFERENCE, "It is extra: the reference has no such tensor", tensor.name)
    reshaped = [(theirs, ours) for theirs, ours in reference.pairs if theirs.shape != ours.shape]
    resizing = _resizing(checkpoint, reference) if reshaped else {}
    for theirs, ours in reshaped:
        has_other_rows = bool(theirs.shape) and (resizing.get(theirs.shape[0]), *theirs.shape[1:]) == ours.shape
        is_a_resized_row = theirs.shape[:-1] == (1,) and (1, resizing.get(theirs.shape[-1])) == ours.shape  # a bias
        if not has_other_rows and not is_a_resized_row:
            problem = f"Its shape is {list(ours.shape)}, but {list(theirs.shape)} in the reference"
            yield checkpoint.finding(UNLIKE_REFERENCE, problem, ours.name)


def _is_a_buffer(tensor: Tensor, documents: Documents) -> bool:
    """Whether transformers makes it up if it is not stored, so that only some versions save it."""
    if tensor.name.endswith(LOGITS_BIAS):
        return documents.config.get("model_type") != "marian"  # whose converter fills it with trained values
    is_a_causal_mask = tensor.name.endswith(".bias") and tensor.shape[:-2] == (1, 1)  # as GPT-2's `attn.bias` is
    return is_a_causal_mask or bool(OLD_BUFFERS.search(tensor.name))


def _is_a_bias_in_use(tensor: Tensor, checkpoint: CheckpointContext) -> bool:
    found = checkpoint.statistics(tensor.name) if tensor.name.endswith(LOGITS_BIAS) else None
    return bool(found and found.l1)


def _has_a_twin(table: Tensor, others: Collection[Tensor]) -> bool:
    """Whether it is an embedding or a head, for which one of the others can stand in."""
    widths = (other.shape[1] for other in roles.token_tables(list(others)))
    return roles.is_token_table(table) and table.shape[1] in widths


def _resizing(checkpoint: CheckpointContext, reference: Reference) -> dict[int, int]:
    """Maps the rows of the reference's embedding to the checkpoint's, if its tokenizer explains the change."""
    theirs, ours = roles.embedding_among(reference.tensors), checkpoint.embedding
    before, now = reference.documents.tokenizer, checkpoint.documents.tokenizer
    if not theirs or not ours or not now or ours.shape[0] <= now.last_id:
        return {}
    has_more_tokens = now.last_id > (before.last_id if before else theirs.shape[0] - 1)
    lost_only_padding = ours.shape[0] < theirs.shape[0] and now.is_exact
    return {theirs.shape[0]: ours.shape[0]} if has_more_tokens or lost_only_padding else {}


MISSING_TENSOR = Rule(
    "missing-tensor",
    "error",
    "A tensor that the policy requires is missing. No tensor of the checkpoint matches a name or glob in `required`.",
    "The save left it out, or gave it another name. Save the whole model, or correct the policy.",
    scope=Scope.OWN_WEIGHTS,
)


@each_checkpoint
def missing_tensor(checkpoint: CheckpointContext) -> Iterator[Finding]:
    for glob in checkpoint.policy.required if checkpoint.is_whole else ():
        if not any(matches(name, glob) for name in checkpoint.tensors):
            yield checkpoint.finding(MISSING_TENSOR, "The policy requires it, and no tensor matches", glob)


WRONG_DTYPE = Rule(
    "wrong-dtype",
    "error",
    "A dtype that is not among the policy's `dtypes`.",
    "The model was loaded or saved in another precision than intended. Convert it, or allow the dtype for this tensor.",
    scope=Scope.OWN_WEIGHTS,
)


@each_checkpoint
def wrong_dtype(checkpoint: CheckpointContext) -> Iterator[Finding]:
    policy = checkpoint.policy
    if not policy.everywhere.dtypes and not any(scope.settings.dtypes for scope in policy.scopes):
        return  # spares a long policy a second match of each name
    for tensor in checkpoint.selected:
        if (allowed := policy.settings(tensor.name).dtypes) and tensor.type_name not in (d.name for d in allowed):
            problem = f"It is {tensor.type_name}, and the policy allows {', '.join(dtype.name for dtype in allowed)}"
            yield checkpoint.finding(WRONG_DTYPE, problem, tensor.name)


MAX_ABS = Threshold("max-abs", math.inf, "the largest magnitude that a value may have")
MIN_NORM = Threshold("min-norm", 0, "the smallest L2 norm that a tensor may have", higher_is_stricter=True)
MAX_NORM = Threshold("max-norm", math.inf, "the largest L2 norm that a tensor may have")
OUT_OF_BOUNDS = Rule(
    "out-of-bounds",
    "error",
    "A tensor that breaks a bound of the policy. One that holds NaN or Inf breaks every bound.",
    "Training has drifted or diverged, or the bound is too tight. Compare with an earlier checkpoint.",
    (MAX_ABS, MIN_NORM, MAX_NORM),
    scope=Scope.OWN_WEIGHTS,
)


@each_tensor.among(lambda file, settings: file.table.all if settings.limits else ())
def out_of_bounds(context: TensorContext) -> Finding | None:
    found, (max_abs, least, most) = context.found, map(context.limit, OUT_OF_BOUNDS.thresholds)
    if context.peak > max_abs:
        return context.over_the_limit(OUT_OF_BOUNDS, max_abs)
    if found.not_finite and (least or min(max_abs, most) < math.inf):
        return context.finding(OUT_OF_BOUNDS, "It holds NaN or Inf, which is within no bound")
    if not least <= (norm := found.l2 or 0.0) <= most:
        bound = f"over {most:g}" if norm > most else f"under {least:g}"
        return context.finding(OUT_OF_BOUNDS, f"Its L2 norm is {norm:.7g}, which is {bound}")
    return None
