"""Rules that hold a checkpoint to a reference or a policy."""

import math
from collections.abc import Iterator

from tensorcheck.records import Finding, Rule, Scope, Threshold
from tensorcheck.records.documents import Compared
from tensorcheck.rules.contexts import CheckpointContext, TensorContext, each_checkpoint, each_tensor
from tensorcheck.words import counted, matches, number

TITLE = "`--like` and a policy's expectations"

UNLIKE_REFERENCE = Rule(
    "unlike-reference",
    "error",
    "With `--like`, names or shapes that differ from the reference's. That is a tensor that is missing, extra or of "
    "another shape, or a missing subfolder, such as a pipeline's component. Dtypes may differ.",
    "The save dropped, renamed or resized it, or this is another architecture. Save the whole, unwrapped model, or "
    "choose another reference.",
    scope=Scope.OWN_WEIGHTS,
)


@each_checkpoint
def unlike_reference(checkpoint: CheckpointContext) -> Iterator[Finding | Compared]:
    if (reference := checkpoint.reference) is None:
        return
    yield Compared(f"the reference: {counted(len(reference), 'tensor')}")
    for name, model in reference.items():
        if name not in checkpoint.tensors and checkpoint.is_whole:
            yield checkpoint.finding(
                UNLIKE_REFERENCE, f"It is missing; the reference has it as {list(model.shape)}", name
            )
    for tensor in checkpoint.selected:
        if tensor.name not in reference:
            yield checkpoint.finding(UNLIKE_REFERENCE, "It is extra: the reference has no such tensor", tensor.name)
        elif tensor.shape != (shape := reference[tensor.name].shape):
            problem = f"Its shape is {list(tensor.shape)}, but {list(shape)} in the reference"
            yield checkpoint.finding(UNLIKE_REFERENCE, problem, tensor.name)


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


@each_tensor.among(lambda table, settings: table.all if settings.limits else ())
def out_of_bounds(context: TensorContext) -> Finding | None:
    if not context.settings.limits:
        return None
    found, (max_abs, least, most) = context.found, map(context.limit, OUT_OF_BOUNDS.thresholds)
    if context.peak > max_abs:
        where = context.beyond(max_abs)
        what, more = (
            f"{counted(where.number, 'magnitude')} over {max_abs:g}",
            f"; the largest is {number(context.peak)}",
        )
        return context.located(OUT_OF_BOUNDS, what, where, more)
    if (found.nan or found.posinf or found.neginf) and (least or min(max_abs, most) < math.inf):
        return context.finding(OUT_OF_BOUNDS, "It holds NaN or Inf, which is within no bound")
    if not least <= (norm := found.l2 or 0.0) <= most:
        bound = f"over {most:g}" if norm > most else f"under {least:g}"
        return context.finding(OUT_OF_BOUNDS, f"Its L2 norm is {norm:.7g}, which is {bound}")
    return None
