"""Rules about the scales and other siblings of quantised weights."""

import math
import struct

from tensorcheck.dtypes import F8_E4M3, F8_E8M0, U8
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.weights import Use, matrix_of
from tensorcheck.records import Breach, Finding, Rule
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.contexts import FileContext, TensorContext, each_tensor
from tensorcheck.rules.policy import Settings
from tensorcheck.statistics import Matches, Rows, rows_where
from tensorcheck.words import counted

TITLE = "Quantised weights"

MISSING_SIBLING = Rule(
    Breach.MISSING_SIBLING.value,
    "error",
    "A tensor is missing from a group that belongs together. Either a quantised weight lacks its scale, its zero point "
    "or its codes, or an expert or a layer lacks a tensor that the others of its kind have. FP8 weights need scales "
    "only if the config says so, or other layers have them. Models that mix kinds of layer, or whose first layers have "
    "no experts, are fine.",
    "A conversion or a merge dropped it, or it lies in a shard of another save. Quantise or fetch the model again.",
)
BAD_SCALE = Rule(
    Breach.BAD_SCALE.value,
    "error",
    "A quantisation scale that cannot be right. It is NaN, or a byte that stands for NaN, such as 255; it is zero "
    "although values are divided by it, as by a global scale, an `input_scale`, a `k_scale` or a `v_scale`; or all the "
    "scales of a weight are zero. It also reports a scale or zero point whose shape does not fit its weight, a "
    "`g_idx` that is out of range, and symmetric GPTQ whose zero points are those of the other `checkpoint_format`. "
    "Negative scales are fine. In GGUF a weight's own `.scale` must not be zero; the other scales are inside the "
    "tensor, so a bad one is reported as `nan` or `inf`.",
    "The quantiser met a NaN, or its calibration data never reached this layer. Scan the original, and quantise again.",
)
NAN_BYTES = {F8_E8M0: (255,), F8_E4M3: (127, 255)}  # of scales that are stored as U8
PACKED_BY_SCALES = {"scales": "blocks", "weight_scale": "weight_packed"}
DIVISORS = ("input_scale", "input_global_scale", "k_scale", "v_scale", "kv_scale")
OTHER_FORMAT = "Every weight will be off by one step. Correct `checkpoint_format` in the quantisation's config."


def _scales(file: FileContext, settings: Settings) -> Rows:
    """Picks the parts of quantised weights, and what is named like a scale."""
    yield from file.table.named(*PACKED_BY_SCALES, *DIVISORS, "qzeros", ".scale")
    if file.uses:
        yield from rows_where(map(file.uses.__contains__, file.table.names))


@each_tensor.among(_scales)
def bad_scale(context: TensorContext) -> Finding | None:
    name, found = context.tensor.name, context.found
    if context.use and context.use.role in ("scales", "factor", "scales of scales"):
        return _of_a_weight(context, context.use)
    if context.use and context.use.role == "zeros":
        return _of_the_other_format(context, matrix_of(context.use.weight))
    if found.zeros and (weight := _scaled_in_gguf(context)):
        return _zeros(context, f"{weight.name} is multiplied by it")
    if found.max == 255 and context.tensor.dtype is U8:  # in memory, or in a layout that is not decoded
        packed = (name.removesuffix(end) + other for end, other in PACKED_BY_SCALES.items() if name.endswith(end))
        if any(other in context.file.siblings for other in packed):
            return _nan_bytes(context, 255)
    if found.zeros and any(f".{name}".endswith((f".{end}", f"_{end}")) for end in DIVISORS):
        return _zeros(context, "values are divided by this scale")
    return None


def _of_a_weight(context: TensorContext, use: Use) -> Finding | None:
    found, weight = context.found, use.weight.name
    if found.nan:
        where = Matches(found.nan, context.measured.first_nan or 0)
        return context.located(BAD_SCALE, f"{found.nan:,} NaN", where, f"; it spoils {weight}")
    for byte in NAN_BYTES.get(use.dtype, ()) if context.tensor.dtype is U8 else ():
        if byte <= (found.max or 0) and (finding := _nan_bytes(context, byte)):
            return finding
    matrix = matrix_of(use.weight)
    is_whole = use.role == "factor" or context.tensor.name.endswith(".scale")
    if found.zeros and (is_whole or (matrix.divides and "factor" not in matrix.parts)):
        return _zeros(context, f"{weight} is {'divided' if matrix.divides else 'multiplied'} by it")
    if found.zeros == found.count and (use.role == "scales" or found.count > 1):
        return context.finding(BAD_SCALE, f"Every scale is zero ({found.count:,} of them), which wipes out {weight}")
    return None


def _of_the_other_format(context: TensorContext, matrix: Matrix) -> Finding | None:
    """Finds symmetric zero points of the other format. `gptq` stores the middle code less 1, and `gptq_v2` as is."""
    if not matrix.name.startswith("GPTQ"):
        return None
    bits, is_lowered = matrix.parts["zeros"].bits, bool(matrix.parts["zeros"].addend or matrix.offset)
    wrong = 2 ** (bits - 1) - (not is_lowered)
    packed = sum(wrong << place * bits for place in range(32))
    words = struct.unpack(f"<{bits}i", packed.to_bytes(4 * bits, "little"))
    if (context.found.min, context.found.max) != (min(words), max(words)):
        return None
    stated, other = ("gptq", "gptq_v2") if is_lowered else ("gptq_v2", "gptq")
    problem = f"Its zero points are all {wrong}, as the format {other} stores them, but the config's format is {stated}"
    return context.finding(BAD_SCALE, problem, advice=OTHER_FORMAT)


def _scaled_in_gguf(context: TensorContext) -> Tensor | None:
    """Gives the weight of which this is the one scale, or the scale of each expert."""
    module, _, last = context.tensor.name.rpartition(".")
    weight = context.file.siblings.get(f"{module}.weight") if last == "scale" and module.startswith("blk.") else None
    return weight if weight and context.tensor.count in (1, math.prod(weight.shape[:-2])) else None


def _nan_bytes(context: TensorContext, byte: int) -> Finding | None:
    where = context.between(byte, byte)
    return context.located(BAD_SCALE, f"{where.number:,} NaN (byte {byte})", where) if where.number else None


def _zeros(context: TensorContext, effect: str) -> Finding:
    where = context.between(0, 0)
    return context.located(BAD_SCALE, counted(where.number, "zero"), where, f"; {effect}")
