"""Rules about the scales and other siblings of quantised weights."""

from tensorcheck.dtypes import F8_E4M3, F8_E8M0, U8
from tensorcheck.encodings.weights import Use, matrix_of
from tensorcheck.records import Finding, Rule
from tensorcheck.rules.contexts import TensorContext, each_tensor
from tensorcheck.statistics import Matches
from tensorcheck.words import counted

TITLE = "Quantised weights"

MISSING_SIBLING = Rule(
    "missing-sibling",
    "error",
    "A tensor is missing from a group that belongs together. Either a quantised weight lacks its scale, its zero point "
    "or its codes, or an expert or a layer lacks a tensor that the others of its kind have. FP8 weights need scales "
    "only if the config says so, or other layers have them. Models that mix kinds of layer, or whose first layers have "
    "no experts, are fine.",
    "A conversion or a merge dropped it, or it lies in a shard of another save. Quantise or fetch the model again.",
)
BAD_SCALE = Rule(
    "bad-scale",
    "error",
    "A quantisation scale that cannot be right. It is NaN, or a byte that stands for NaN, such as 255; it is zero "
    "although values are divided by it, as by a global scale, an `input_scale`, a `k_scale` or a `v_scale`; or all the "
    "scales of a weight are zero. It also reports a scale or zero point whose shape does not fit its weight, and a "
    "`g_idx` that is out of range. Negative scales are fine. In GGUF the scales are inside the tensor, so a bad one is "
    "reported as `nan` or `inf`.",
    "The quantiser met a NaN, or its calibration data never reached this layer. Scan the original, and quantise again.",
)
NAN_BYTES = {F8_E8M0: (255,), F8_E4M3: (127, 255)}  # of scales that are stored as U8
PACKED_BY_SCALES = {"scales": "blocks", "weight_scale": "weight_packed"}
DIVISORS = ("input_scale", "input_global_scale", "k_scale", "v_scale", "kv_scale")


@each_tensor.among(lambda table, _: table.named(*PACKED_BY_SCALES, *DIVISORS))
def bad_scale(context: TensorContext) -> Finding | None:
    name, found = context.tensor.name, context.found
    if context.use and context.use.role in ("scales", "factor", "scales of scales"):
        return _of_a_weight(context, context.use)
    if found.max == 255 and context.tensor.dtype is U8:  # in memory, or in a layout that is not decoded
        packed = (name.removesuffix(end) + other for end, other in PACKED_BY_SCALES.items() if name.endswith(end))
        if any(other in context.siblings for other in packed):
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
    if found.zeros and use.role == "factor":
        return _zeros(context, f"{weight} is {'divided' if matrix_of(use.weight).divides else 'multiplied'} by it")
    if found.zeros == found.count and (use.role == "scales" or found.count > 1):
        return context.finding(BAD_SCALE, f"Every scale is zero ({found.count:,} of them), which wipes out {weight}")
    return None


def _nan_bytes(context: TensorContext, byte: int) -> Finding | None:
    where = context.between(byte, byte)
    return context.located(BAD_SCALE, f"{where.number:,} NaN (byte {byte})", where) if where.number else None


def _zeros(context: TensorContext, effect: str) -> Finding:
    where = context.between(0, 0)
    return context.located(BAD_SCALE, counted(where.number, "zero"), where, f"; {effect}")
