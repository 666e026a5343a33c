"""MLX: codes packed in U32. Integers of 2 to 8 bits have scales and biases, and floats have scales that are bytes."""

from dataclasses import replace

from tensorcheck.dtypes import F8_E4M3, F32, U8, U32
from tensorcheck.encodings.matrix import E2M1, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    LayerTensors,
    MisfitError,
    Scheme,
    UnknownError,
    as_exponents,
    expect,
    rank_at_least_2,
)
from tensorcheck.records.tensors import Tensor

DEFAULTS = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}  # bits and groups, by the mode
AFFINE = [(bits, size) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)]
NV_RANGE = 448 * 6  # the largest scale times the largest code, in which MLX counts a global scale


def fold(layer: LayerTensors) -> Tensor | None:
    codes = layer.get("weight")
    has_lost_its_codes = not codes and layer.config.method == "mlx" and layer.get("scales") and layer.get("biases")
    if not has_lost_its_codes and not (codes and codes.dtype is U32):
        return None
    codes, scales = layer.take("codes", "weight"), layer.take("scales", "scales", U8, *SCALE_DTYPES)
    *outer, rows, words = rank_at_least_2(codes)
    bits, size = _bits_and_size(layer, words, scales)
    if words * 32 % (bits * size):
        raise MisfitError(codes, f"Its rows of {words:,} words do not hold whole groups of {size:,} times {bits} bits")
    shape = *outer, rows, words * 32 // bits
    expect(scales, (*outer, rows, shape[-1] // size))
    parts = {"codes": Part(codes, bits=bits)}
    matrix = Matrix(f"MLX{bits}", rows, shape[-1], parts)
    if scales.dtype is not U8:
        biases = expect(layer.take("biases", "biases", *SCALE_DTYPES), scales.shape)
        parts |= {"scales": Part(scales, width=size), "biases": Part(biases, width=size)}
    elif (bits, size) == (4, 16):
        parts["scales"], matrix.name, matrix.levels = Part(replace(scales, dtype=F8_E4M3), width=size), "NVFP4", E2M1
        if layer.get("global_scale"):
            parts["factor"] = layer.per_matrix(layer.take("factor", "global_scale", F32), shape)
            matrix.gain = 1 / NV_RANGE
    elif bits in (4, 8):
        parts["scales"] = Part(as_exponents(scales), width=size)
        matrix.name, matrix.levels = f"MXFP{bits}", E2M1 if bits == 4 else F8_E4M3
    else:
        raise UnknownError(f"MLX floats of {bits} bits")
    return layer.weight("weight", shape, matrix)


def _bits_and_size(layer: LayerTensors, words: int, scales: Tensor) -> tuple[int, int]:
    """Gives the bits of a code and the size of a group: from the config, or from the shapes, as MLX's loader does."""
    own = layer.config.settings.get(layer.stem.removesuffix("."))
    settings = own if type(own) is dict else layer.config.settings
    defaults = DEFAULTS.get(str(settings.get("mode")), DEFAULTS["affine"])
    bits, size = (settings.get(key) or default for key, default in zip(("bits", "group_size"), defaults, strict=True))
    if layer.config.method != "mlx" or type(bits) is not int or type(size) is not int or not (0 < bits <= 8 <= size):
        raise UnknownError("MLX codes without a config that gives their bits")
    if settings is own:
        return bits, size
    kinds = list(DEFAULTS.values())[1:] if scales.dtype is U8 else AFFINE
    fitting = [(b, s) for b, s in kinds if scales.shape[-1:] == (words * 32 / (b * s),)]
    likely = [(b, s) for b, s in fitting if words * 32 // b in layer.widths()] or fitting
    if not likely or (bits, size) in likely:
        return bits, size
    if len(likely) > 1:
        raise UnknownError("MLX codes whose bits neither the config nor the shapes give")
    return likely[0]


SCHEME = Scheme(("mlx",), ("scales", "biases"), ("weight", "global_scale"), fold)
