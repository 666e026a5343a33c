"""bitsandbytes: NF4 and FP4 over flat blocks, whose scales may be quantised in turn, and int8 by rows."""

import json
import math
import struct
from dataclasses import replace

from tensorcheck.dtypes import F32, I8, U8
from tensorcheck.encodings.matrix import ALL, Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    LayerTensors,
    MisfitError,
    Scheme,
    UnknownError,
    expect,
    rank_at_least_2,
    shaped,
)
from tensorcheck.records.tensors import Extent, Member, Tensor

STATES = ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"
ROW_SCALES = "SCB", "weight_scb"  # the latter is GPTQModel's
HIGH_FIRST = 1, 0  # the order of the two codes in a byte


def fold_4_bits(layer: LayerTensors) -> Tensor | None:
    codes = layer.take("codes", "")
    ending = next(filter(layer.get, STATES), STATES[0])
    state = layer.take("state", ending, U8)
    try:
        said = json.loads(layer.read(state))
        shape, size = tuple(map(_size, said["shape"])), _size(said["blocksize"])
        nested = (
            (_size(said["nested_blocksize"]), struct.pack("<f", said["nested_offset"]))
            if "nested_offset" in said
            else None
        )
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError, struct.error):
        raise MisfitError(state, "It does not give the weight's shape and the size of its blocks") from None
    count = math.prod(shape)
    needed = -(-count // 2)
    if codes.size != needed or codes.encoding:
        raise MisfitError(codes, f"It has {codes.size:,} bytes, and the shape {list(shape)} takes {needed:,}")
    if codes.dtype is not U8:  # `quant_storage` only disguises the bytes
        layer.taken["codes"] = codes = replace(shaped(codes, (needed, 1)), dtype=U8)
    blocks = -(-count // size)
    scales = _nested_scales(layer, blocks, *nested) if nested else _row(layer.take("scales", ".absmax", F32), blocks)
    parts = {
        "codes": Part(shaped(codes, (1, needed)), bits=4, order=HIGH_FIRST),
        "scales": Part(scales, width=size),
        "levels": Part(_row(layer.take("levels", ".quant_map", F32), 16), ALL, ALL),
    }
    return layer.weight("", shape, Matrix(ending[-3:].upper(), 1, count, parts))


def _nested_scales(layer: LayerTensors, count: int, size: int, offset: bytes) -> Tensor:
    """Gives scales that are quantised in turn. Their bias is in the JSON state, so it is held as bytes in memory."""
    codes = _row(layer.take("codes of scales", ".absmax", U8), count)
    source = codes.extents[0].source
    file = source.file if isinstance(source, Member) else source
    held = Extent(Member(file.path, file, 0, 0, len(offset), None, None, offset), 0)
    parts = {
        "codes": Part(codes),
        "scales": Part(_row(layer.take("scales of scales", ".nested_absmax", F32), -(-count // size)), width=size),
        "levels": Part(_row(layer.take("levels of scales", ".nested_quant_map", F32), 256), ALL, ALL),
        "biases": Part(Tensor("", F32, (1, 1), (held,)), ALL, ALL),
    }
    return replace(codes, dtype=F32, encoding=Matrix("", 1, count, parts))


def _row(tensor: Tensor, count: int) -> Tensor:
    return shaped(expect(tensor, (count,)), (1, count))


def _size(number: object) -> int:
    if type(number) is not int or not 0 < number < 1 << 31:
        raise ValueError
    return number


def fold_8_bits(layer: LayerTensors) -> Tensor | None:
    codes = layer.take("codes", "weight", I8)
    scales = layer.take("scales", next(filter(layer.get, ROW_SCALES), "SCB"), F32)
    rows, columns = rank_at_least_2(codes, False)
    if layer.get("weight_format") and any(layer.read(layer.take("format", "weight_format"))):
        raise UnknownError("int8 in the tiles of one GPU")
    parts = {"codes": Part(codes), "scales": Part(shaped(expect(scales, (rows,)), (rows, 1)), width=ALL)}
    return layer.weight("weight", codes.shape, Matrix("INT8", rows, columns, parts, gain=1 / 127))


FOUR_BITS = Scheme(
    ("bitsandbytes",), (*STATES, ".quant_map"), ("", ".absmax", ".nested_absmax", ".nested_quant_map"), fold_4_bits
)
EIGHT_BITS = Scheme(("bitsandbytes",), (*ROW_SCALES, "weight_format"), ("weight",), fold_8_bits)
