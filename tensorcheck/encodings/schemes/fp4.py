"""Two E2M1 codes in a byte. NVFP4 has E4M3 scales and a factor for the tensor, and MXFP4 has powers of two."""

from tensorcheck.dtypes import F8_E4M3, F8_E8M0, F32, U8
from tensorcheck.encodings.matrix import E2M1, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    Layer,
    Scheme,
    UnknownError,
    as_exponents,
    expect,
    rank_at_least_2,
    shaped,
)
from tensorcheck.records.tensors import Tensor

NV_BLOCK, MX_BLOCK = 16, 32


def fold(layer: Layer) -> Tensor | None:
    """compressed-tensors divides by its factor, and ModelOpt, which does not rename the weight, multiplies."""
    ending = "weight_packed" if layer.get("weight_packed") else "weight"
    codes = layer.get(ending)
    if not codes or codes.dtype is not U8:
        return None
    *outer, rows, pairs = rank_at_least_2(layer.take("codes", ending))
    scales, shape = layer.take("scales", "weight_scale", F8_E4M3, F8_E8M0, U8), (*outer, rows, 2 * pairs)
    size, divides = NV_BLOCK if scales.dtype is F8_E4M3 else MX_BLOCK, ending == "weight_packed"
    if size == MX_BLOCK and layer.get("weight_scale_2"):
        raise UnknownError("NVFP4 whose scales are bytes")
    expect(scales, (*outer, rows, -(-2 * pairs // size)))
    parts = {"codes": Part(codes, bits=4), "scales": Part(as_exponents(scales), width=size)}
    if size == NV_BLOCK:
        factor = layer.take("factor", "weight_global_scale" if divides else "weight_scale_2", F32)
        parts["factor"] = layer.grid(factor if factor.count == 1 else expect(factor, tuple(outer)), shape)
    name = "NVFP4" if size == NV_BLOCK else "MXFP4"
    return layer.weight("weight", shape, Matrix(name, rows, 2 * pairs, parts, E2M1, divides=divides))


def fold_blocks(layer: Layer) -> Tensor | None:
    """As gpt-oss stores its experts, whose model has the inputs before the outputs."""
    codes, scales = layer.get("_blocks"), layer.get("_scales")
    is_sure = layer.config.method == "mxfp4" or (codes and codes.shape[-1:] == (MX_BLOCK // 2,))
    if not is_sure or any(tensor and tensor.dtype is not U8 for tensor in (codes, scales)):
        return None
    codes, scales = layer.take("codes", "_blocks"), layer.take("scales", "_scales")
    *outer, rows, blocks = rank_at_least_2(expect(scales, codes.shape[:-1]))
    expect(codes, (*scales.shape, MX_BLOCK // 2))
    parts = {
        "codes": Part(shaped(codes, (*outer, rows, blocks * MX_BLOCK // 2)), bits=4),
        "scales": Part(as_exponents(scales), width=MX_BLOCK),
    }
    matrix = Matrix("MXFP4", rows, blocks * MX_BLOCK, parts, E2M1)
    return layer.weight("", (*outer, rows, blocks * MX_BLOCK), matrix).transposed()


SCHEME = Scheme(
    ("compressed-tensors", "modelopt", "auto-round"), ("weight_packed", "weight_scale", "weight_scale_2"), fold
)
BLOCKS = Scheme(("mxfp4",), ("_blocks", "_scales"), fold_blocks)
