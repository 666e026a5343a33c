"""Runs a decoder along the rows of a quantised tensor."""

from importlib import import_module
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.fields import Bytes
from tensorcheck.devices.jit.intrinsics import Definition, intrinsic, load
from tensorcheck.devices.jit.lanes import F32, I64, WIDTH, Lanes, Machine
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas.scalar import smaller


def range_decoder(decoder: Decoder, machine: Machine) -> Function:
    """`decode(inputs, first, count, out)` writes the values of a range of positions."""
    decode_row = _row_decoder(decoder, machine)

    @inline
    def decode(inputs: int, first: int, count: int, out: int) -> None:
        columns = load(inputs, 0, np.int64)
        row = np.int64(np.uint64(first) // np.uint64(columns))
        start = first - row * columns
        while count:
            length = smaller(count, columns - start)
            decode_row(inputs, row, start, start + length, out)
            row, start, count, out = row + 1, 0, count - length, out + 4 * length

    return decode


def _row_decoder(decoder: Decoder, machine: Machine) -> Function:
    """`decode(inputs, row, start, stop, out)` writes the values of a range of columns, of which there is at least one.

    A unit that reaches out of the range goes to the stack first, so nothing is written outside it.
    """
    family = import_module(f"tensorcheck.devices.jit.{decoder.family}")
    size = family.unit_values(decoder.options)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.machine = machine
        inputs, row, start, stop, out = (Lanes.of(builder, [argument]) for argument in arguments)
        decode_unit = family.row_decoder(decoder.options, Bytes(inputs), row)
        spare = builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(F32, size)), F32.as_pointer())
        column_zero = builder.inttoptr((out - start * 4).scalar, F32.as_pointer())
        units = (start // size).scalar, ((stop + (size - 1)) // size).scalar
        with cgutils.for_range_slice(builder, *units, I64(1)) as (index, _):
            unit = Lanes.of(builder, [index])
            left = unit * size
            low, high = left.choose("<", start, start, left), (left + size).choose("<", stop, left + size, stop)
            is_whole = builder.icmp_unsigned("==", (high - low).scalar, I64(size))
            target = builder.select(is_whole, builder.gep(column_zero, [left.scalar]), spare)
            for i, vector in enumerate(decode_unit(unit).vectors):
                pointer = builder.gep(target, [I64(i * WIDTH)])
                builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)
            with (
                builder.if_then(builder.not_(is_whole), likely=False),
                cgutils.for_range_slice(builder, low.scalar, high.scalar, I64(1)) as (column, _),
            ):
                value = builder.load(builder.gep(spare, [builder.sub(column, left.scalar)]))
                builder.store(value, builder.gep(column_zero, [column]))
        return context.get_dummy_value()

    @intrinsic
    def decode(_: Any, inputs: Any, row: Any, start: Any, stop: Any, out: Any) -> Definition:
        return types.none(*[types.int64] * 5), generate

    return decode
