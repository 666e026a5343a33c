"""Rules about weights that were never gathered, loaded or trained."""

import math
import re
from collections.abc import Iterator, Mapping
from operator import eq

from tensorcheck.dtypes import ARITHMETIC, F8_E8M0
from tensorcheck.records import Breach, Finding, NotChecked, Rule, Threshold
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.rules import masks, roles
from tensorcheck.rules.contexts import (
    CheckpointContext,
    FileContext,
    TensorContext,
    each_checkpoint,
    each_codes,
    each_tensor,
)
from tensorcheck.rules.policy import Settings
from tensorcheck.statistics import Rows, rows_where
from tensorcheck.words import counted, listed, number, ranges

TITLE = "Weights that hold nothing"

EMPTY_TENSOR = Rule(
    Breach.EMPTY_TENSOR.value,
    "error",
    "A weight with no values, or a checkpoint whose tensors are all empty. That includes a tensor that was saved from "
    "the meta device, or before a lazy module had run. These are fine: one rank's empty piece, a sparse tensor that is "
    "all zero, and a layer that AdaLoRA has pruned to rank 0. Empty floats with no weight's name give a note.",
    "The model was saved while ZeRO-3 or FSDP had it sharded. Gather the full state dict, and save again.",
)
MARKER = "Models keep empty tensors as markers, so there is nothing to do unless these are meant to be weights."


@each_checkpoint
def empty_tensor(checkpoint: CheckpointContext) -> Iterator[Finding]:
    if checkpoint.is_of_one_rank:
        return
    tensors, markers = checkpoint.tensors, []
    all_empty = checkpoint.is_whole and all(0 in tensor.shape for tensor in tensors.values())
    for tensor in (tensor for tensor in checkpoint.selected if 0 in tensor.shape):
        if roles.is_constant(tensor) or _is_sparse(tensor, tensors):
            continue
        if all_empty or (roles.is_weight(tensor) and not _is_pruned(tensor, tensors)):
            yield checkpoint.finding(EMPTY_TENSOR, "It has no values", tensor.name)
        elif tensor.dtype in ARITHMETIC and not tensor.purpose.is_training_state and not _is_pruned(tensor, tensors):
            markers.append(tensor.name)
    if markers:
        problem = "It has no values" + (f", and nor have {listed(markers[1:])}" if markers[1:] else "")
        yield checkpoint.finding(EMPTY_TENSOR, problem, markers[0]).excused(MARKER)


def _is_sparse(tensor: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is the values or the indices of a sparse tensor, of which there are as many."""
    values = tensor.name.removesuffix(".indices").removesuffix(".plain_indices")
    indices = tensors.get(f"{values}.indices") or tensors.get(f"{values}.plain_indices")
    return values in tensors and indices is not None and indices.dtype.is_integer and indices.shape[-1:] == (0,)


def _is_pruned(tensor: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    """Whether AdaLoRA has left its layer the rank 0, so that all three of its tensors are empty."""
    values = tensors.get(re.sub(r"lora_[AB]\b", "lora_E", tensor.name))
    return values is not None and "lora_E" in values.name and not values.count


CONSTANT_MATRIX = Rule(
    "constant-matrix",
    "warning",
    "A matrix whose values are all the same. A graph's constants, pickled training state, and the biases of Keras and "
    "Flax are exempt. What is named like a gradient, an activation or training state gives a note, and so do masks and "
    "scales unless they are zero. A LoRA B matrix of zeros is reported as `noop-adapter` instead.",
    "The layer was never loaded or trained, or its bytes were never written. Look for warnings from when the model was "
    "loaded, before this save. If the layer is meant to start this way, ignore the rule for it.",
)
NO_WEIGHT = "It is named like a mask, a scale or training state, which may be so. As a weight, it is damaged."

# By how a bias's name ends, how its kernel's does. Keras 3 only numbers a layer's variables.
KERNELS = {"bias": "kernel", "bias.value": "kernel.value", "bias:0": "kernel:0", "vars.1": "vars.0", "vars.2": "vars.0"}


def _constant_matrices(file: FileContext, settings: Settings) -> Rows:
    table = file.table
    constant = rows_where(map(eq, table.column("min"), table.column("max")))
    return (row for row in constant if len(table.tensors[row].shape) > 1)


@each_tensor.among(_constant_matrices)
def constant_matrix(context: TensorContext) -> Finding | None:
    tensor, found = context.tensor, context.found
    if found.not_finite or not found.count:
        return None
    if context.use or tensor.purpose not in (Purpose.UNKNOWN, Purpose.MODEL) or not roles.is_matrix(tensor):
        return None
    is_usual = tensor.dtype is F8_E8M0 if found.min else roles.is_lora_b(tensor)
    if is_usual or _is_bias(tensor, context.file.siblings):
        return None
    finding = context.finding(CONSTANT_MATRIX, f"All {found.count:,} values are {number(found.min)}")
    if roles.is_gradient_or_activation(tensor, context.file.path):
        return finding.excused(roles.IN_GRADIENTS)
    is_no_weight = roles.is_training_state(tensor) or masks.is_mask(context) or (found.min and roles.is_scale(tensor))
    return finding.excused(NO_WEIGHT if is_no_weight else None)


def _is_bias(tensor: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is a bias of Keras or Flax with several axes, as its layer's kernel shows. Those start constant."""
    name = tensor.name
    kernels = (name.removesuffix(ending) + own for ending, own in KERNELS.items() if name.endswith(ending))
    kernel = tensors.get(next(kernels, ""))
    if not kernel:
        return False
    if len(kernel.shape) > len(tensor.shape):
        return kernel.shape[-len(tensor.shape) :] == tensor.shape  # as attention's, of heads by their size
    return not name.endswith("vars.1") and tensor.shape == (2, *kernel.shape[1:])  # a GRU's, whose `vars.1` is a kernel


def _all_zero(file: FileContext, settings: Settings) -> Rows:
    return rows_where(map(eq, file.table.column("zeros"), file.table.column("count")))


@each_codes.among(_all_zero)
def wiped_codes(context: TensorContext) -> Finding | None:
    if not context.tensor.dtype.is_integer:
        return None
    return context.finding(CONSTANT_MATRIX, f"All {counted(context.tensor.size, 'byte')} of its codes are zero")


NOOP_ADAPTER = Rule(
    "noop-adapter",
    "error",
    "A LoRA adapter that changes nothing. Its B matrices (`lora_B`, `lora_up`, or AdaLoRA's `lora_E`) are all zero, as "
    "they are before training. It is a warning if only some of them are. It is a note for the copy that TRL keeps in "
    "`ref/`, and in a run for a save of the first step, whose learning rate a warm-up makes zero.",
    "It was saved before training, no gradient reached it, or a fresh adapter was saved in place of the trained one. "
    "Check that the adapter's weights are trainable and in the optimizer, and train or save again.",
)
NOT_YET_TRAINED = "It is the adapter as it was when training began, so there is nothing to do."


@each_checkpoint
def noop_adapter(checkpoint: CheckpointContext) -> Iterator[Finding]:
    halves = [tensor.name for tensor in checkpoint.loras if roles.is_lora_b(tensor) and tensor.count]
    halves = [own if (own := name.replace("lora_B", "lora_E")) in checkpoint.tensors else name for name in halves]
    read = filter(None, map(checkpoint.statistics, halves))
    idle = [found.name for found in read if found.zeros == found.count > 0]
    if idle and len(idle) == len(halves) and checkpoint.is_whole:
        problem = f"The adapter changes nothing: every LoRA B matrix is all zero ({len(idle):,} of {len(idle):,})"
        finding = checkpoint.finding(NOOP_ADAPTER, problem, idle[0] if len(idle) == 1 else None)
        yield finding.excused(NOT_YET_TRAINED if checkpoint.documents.is_a_reference_adapter else None)
    else:
        problem = f"It is all zero, so it changes nothing ({len(idle):,} of the {len(halves):,} LoRA B matrices are)"
        yield from (checkpoint.finding(NOOP_ADAPTER, problem, name, "warning") for name in idle)


RATIO = Threshold("ratio", 0.01, "the share of the median norm under which a row is dead", higher_is_stricter=True)
DEAD_ROWS = Rule(
    "dead-rows",
    "warning",
    "Rows of a token embedding or an output head that are nearly zero. Their norm is far below the median of the "
    "non-zero rows. The message gives their token ids. A single such row is taken to be padding, and gives a note. "
    "Rows past the tokenizer's last id are left out.",
    "These tokens were never trained, and using them in a fine-tune can give NaN gradients. Set their rows to the mean "
    "of the others, or ignore the rule if they only pad the vocabulary.",
    (RATIO,),
)
PADDING = "The row of a padding token is zero on purpose, so there is nothing to do if this is that token."
MAX_RANGES = 12


@each_checkpoint
def tables_without_row_norms(checkpoint: CheckpointContext) -> Iterator[NotChecked]:
    for file in checkpoint.files:
        for row, norms in file.table.row_norms.items():
            tensor = file.table.tensors[row]
            if tensor.count and max(len(norms), 1) < tensor.shape[0]:
                reason = f"dead-rows in {tensor.name}, which has too many rows or too long ones"
                yield NotChecked(path=file.path, reason=reason, blocking=False)


@each_tensor.among(lambda file, _: file.table.row_norms)
def dead_rows(context: TensorContext) -> Finding | None:
    norms = context.measured.row_norms
    if not norms or roles.is_training_state(context.tensor):
        return None
    ratio = context.limit(RATIO)
    if not context.found.nan and min(norms) >= ratio * max(norms):  # spares most tables the sort
        return None
    live = sorted(norm for norm in norms if 0 < norm < math.inf)
    if not live:
        return None
    median = (live[len(live) // 2] + live[(len(live) - 1) // 2]) / 2
    dead = [row for row, norm in enumerate(norms[: context.file.tokens]) if norm < ratio * median]
    if not dead:
        return None
    ids = ranges(dead)
    problem = (
        f"{counted(len(dead), 'row')} of {len(norms):,} under {ratio:g} of the median norm ({number(median)}): "
        f"id{'s' * (len(dead) > 1)} {', '.join(ids[:MAX_RANGES])}{' and more' * (len(ids) > MAX_RANGES)}"
    )
    finding = DEAD_ROWS.finding(problem, context.file.path, context.tensor.name, (dead[0], 0))
    if roles.is_gradient_or_activation(context.tensor, context.file.path):
        return finding.excused(roles.IN_GRADIENTS)
    return finding.excused(PADDING if len(dead) == 1 else None)
