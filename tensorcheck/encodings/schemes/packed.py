"""compressed-tensors' packed integers of 1 to 8 bits, which are stored with half their range added."""

import re

from tensorcheck.dtypes import I8, I32, I64
from tensorcheck.encodings.matrix import ALL, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    LayerTensors,
    MisfitError,
    Scheme,
    UnknownError,
    expect,
    rank_at_least_2,
    shaped,
)
from tensorcheck.records.tensors import Tensor

PADS_ITS_WORDS = re.compile(r"0\.(\d|1[0-7])\.")  # these versions let no code straddle two words


def fold(layer: LayerTensors) -> Tensor | None:
    codes = layer.get("weight_packed")
    if codes and codes.dtype is not I32:
        return None
    codes, scales = layer.take("codes", "weight_packed"), layer.take("scales", "weight_scale", *SCALE_DTYPES)
    rows, words = rank_at_least_2(codes, False)
    stated = expect(layer.take("shape", "weight_shape", I64, I32), (2,))
    shape = tuple(memoryview(layer.read(stated)).cast("q" if stated.dtype is I64 else "i"))
    widths = [bits for bits in range(1, 9) if -(-shape[1] * bits // 32) == words and shape[0] == rows]
    declared = [bits for bits in layer.config.values("num_bits") if type(bits) is int and 0 < bits <= 8]
    bits = next((bits for bits in declared if bits in widths), next(iter(widths), 0))
    is_padded = any(32 % width and -(-shape[1] // (32 // width)) == words for width in declared)
    if is_padded and PADS_ITS_WORDS.match(str(layer.config.settings.get("version"))):
        raise UnknownError("words that are padded, as compressed-tensors before 0.18 has them")
    if not bits:
        raise MisfitError(stated, f"It says {list(shape)}, which does not fit codes of the shape {list(codes.shape)}")
    parts = {"codes": Part(codes, bits=bits)}
    if layer.get("weight_g_idx"):
        count = rank_at_least_2(scales, False)[1]
        index, size = layer.groups("weight_g_idx", shape[1], count)
        parts["scales"] = Part(expect(scales, (rows, count)), width=size)
        parts |= {"groups": Part(shaped(index, (1, shape[1])), height=ALL)} if index else {}
    else:
        parts["scales"] = layer.grid(scales, shape)
    if zeros := zero_points(layer, "weight_zero_point", parts["scales"], bits):
        parts["zeros"] = zeros
    offset = 0 if zeros and zeros.bits else 1 << bits - 1  # packed zero points have it too
    return layer.weight("weight", shape, Matrix(f"INT{bits}", rows, shape[1], parts, offset=offset))


def zero_points(layer: LayerTensors, ending: str, scales: Part, bits: int) -> Part | None:
    """Takes the zero points, if any: one for each scale. Those of packed codes may be packed too, along the rows."""
    symmetries = layer.config.values("symmetric")
    if not layer.get(ending) and (any(symmetries) or not symmetries):
        return None
    zeros, shape = layer.take("zeros", ending, I8, I32, *SCALE_DTYPES), scales.tensor.shape
    if zeros.dtype is I32 and bits:
        return Part(expect(zeros, (-(-shape[0] * bits // 32), shape[1])), scales.height, scales.width, bits, True)
    return Part(shaped(expect(zeros, layer.taken["scales"].shape), shape), scales.height, scales.width)


SCHEME = Scheme(
    ("compressed-tensors", "auto-round"),
    ("weight_packed", "weight_shape"),
    ("weight_scale", "weight_zero_point", "weight_g_idx"),
    fold,
)
