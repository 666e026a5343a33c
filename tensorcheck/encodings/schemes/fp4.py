"""Floats of 4 or 6 bits, packed in bytes. NVFP4 has E4M3 scales and a factor, and the MX formats powers of two."""

from tensorcheck.dtypes import F6_E2M3, F8_E8M0, F32, U8
from tensorcheck.encodings.matrix import ALL, E2M1, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    LayerTensors,
    Scheme,
    UnknownError,
    as_exponents,
    expect,
    rank_at_least_2,
    shaped,
)
from tensorcheck.records.tensors import Tensor

NV_BLOCK, MX_BLOCK = 16, 32


def fold(layer: LayerTensors) -> Tensor | None:
    """Folds NVFP4, MXFP4 or MXFP6. compressed-tensors divides by its factor, and ModelOpt multiplies."""
    ending = "weight_packed" if layer.get("weight_packed") else "weight"
    codes = layer.get(ending)
    if not codes or codes.dtype is not U8:
        return None
    *outer, rows, size = rank_at_least_2(layer.take("codes", ending))
    scales = as_exponents(layer.take("scales", "weight_scale", U8, *SCALE_DTYPES))
    is_mx = scales.dtype is F8_E8M0
    fits_6_bits = is_mx and scales.shape[-1:] == (size * 8 / 6 / MX_BLOCK,)
    bits = 6 if fits_6_bits and 6 in layer.config.values("num_bits") else 4
    shape = *outer, rows, size * 8 // bits
    if is_mx and layer.get("weight_scale_2"):
        raise UnknownError("NVFP4 whose scales are bytes")
    formats = layer.config.values("format")
    if not is_mx and "mxfp4-pack-quantized" in formats and "nvfp4-pack-quantized" not in formats:
        raise UnknownError(f"MXFP4 whose scales are {scales.dtype.name}")
    blocks = MX_BLOCK if is_mx else NV_BLOCK, *sorted(block for block in layer.config.sizes if block > 0)
    block = next((block for block in blocks if scales.shape[-1:] == (-(-shape[-1] // block),)), blocks[0])
    expect(scales, (*outer, rows, -(-shape[-1] // block)))
    width = block if block <= shape[-1] else ALL  # a config may state a size that overflows a kernel's integers
    parts = {"codes": Part(codes, bits=bits), "scales": Part(scales, width=width)}
    divides = ending == "weight_packed"  # ModelOpt does not rename the weight
    of_factor = "weight_global_scale" if divides else "weight_scale_2"
    if layer.get(of_factor) or (not is_mx and "group" not in layer.config.values("strategy")):
        parts["factor"] = layer.per_matrix(layer.take("factor", of_factor, F32), shape)
    name, levels = f"MXFP{bits}" if is_mx else "NVFP4", E2M1 if bits == 4 else F6_E2M3
    matrix = Matrix(name, rows, shape[-1], parts, levels, divides=divides and "factor" in parts)
    return layer.weight("weight", shape, matrix)


def fold_blocks(layer: LayerTensors) -> Tensor | None:
    """Folds MXFP4 as gpt-oss stores its experts. Its model has the inputs before the outputs."""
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
    ("compressed-tensors", "modelopt", "auto-round"),
    ("weight_packed", "weight_scale", "weight_scale_2"),
    ("weight", "weight_global_scale"),
    fold,
)
BLOCKS = Scheme(("mxfp4",), ("_blocks", "_scales"), (), fold_blocks)
