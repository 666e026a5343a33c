"""GPTQ: codes packed along the inputs, zeros along the outputs, and perhaps an index of each input's group."""

from tensorcheck.dtypes import I32
from tensorcheck.encodings.matrix import ALL, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    GroupIndex,
    LayerTensors,
    MisfitError,
    Scheme,
    UnknownError,
    expect,
    rank_at_least_2,
    shaped,
)
from tensorcheck.records.tensors import Tensor

VERSIONS = {"gptq": 1, "gptq_v2": 2, "auto_round:auto_gptq": 1, "auto_round:gptqmodel": 2, "auto_round": 2}
FORMAT_KEYS = "checkpoint_format", "packing_format", "format"


def fold(layer: LayerTensors) -> Tensor | None:
    is_gptq = layer.config.method == "gptq" and layer.stem.endswith(".") and not layer.get("weight")
    if is_awq(layer) or not (is_gptq or layer.get("qweight") or layer.get("qzeros")):
        return None
    codes, zeros = layer.take("codes", "qweight", I32), layer.take("zeros", "qzeros", I32)
    scales, settings = layer.take("scales", "scales", *SCALE_DTYPES), layer.config.settings
    (words, outputs), (count, _) = rank_at_least_2(codes, False), rank_at_least_2(scales, False)
    stated = next((str(settings[key]).lower() for key in FORMAT_KEYS if settings.get(key)), "gptq")
    bits = rank_at_least_2(zeros, False)[1] * 32 // outputs
    if stated not in VERSIONS or (bits in (5, 6, 7) and bits in layer.config.values("bits")):
        raise UnknownError(f"the format {stated} with {bits} bits")
    if bits not in (2, 3, 4, 8) or words * 32 % bits:
        raise MisfitError(zeros, f"Its shape {list(zeros.shape)} does not fit {outputs:,} outputs of 2, 3, 4 or 8 bits")
    inputs = words * 32 // bits
    expect(scales, (count, outputs))
    expect(zeros, (count, outputs * bits // 32))
    if layer.get("g_idx") or (settings.get("desc_act") is True and count > 1):
        index, size = layer.groups("g_idx", inputs, count)
    else:
        index, size = GroupIndex(None, layer.block(scales, count, inputs))
    # Version 1 stores each zero less 1. But for 3 bits that is taken from whole words, so a 0 borrows from the next.
    is_lowered = VERSIONS[stated] == 1
    ones = (2**32 - 1) // (2**bits - 1) if is_lowered and bits != 3 else 0  # a word with a 1 in each field
    parts = {
        "codes": Part(codes, bits=bits, is_down=True),
        "scales": Part(scales, size),
        "zeros": Part(zeros, size, bits=bits, addend=ones),
    }
    if index:
        parts["groups"] = Part(shaped(index, (inputs, 1)), width=ALL)
    matrix = Matrix(f"GPTQ{bits}", inputs, outputs, parts, offset=int(is_lowered and bits == 3))
    return layer.weight("weight", (inputs, outputs), matrix).transposed()


def is_awq(layer: LayerTensors) -> bool:
    """Tells AWQ from GPTQ, whose names it shares. Its codes are narrower than its scales, and as wide as its zeros."""
    codes, scales, zeros = map(layer.get, ("qweight", "scales", "qzeros"))
    if layer.config.method in ("awq", "gptq"):
        return layer.config.method == "awq"
    if codes and scales:
        return codes.shape[-1:] != scales.shape[-1:]
    return bool(codes and zeros and codes.shape[-1:] == zeros.shape[-1:])


SCHEME = Scheme(("gptq", "auto-round"), ("qweight", "qzeros", "scales"), ("g_idx",), fold)
