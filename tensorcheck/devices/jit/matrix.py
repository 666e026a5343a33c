"""The decoder of a weight that lies in sibling tensors, which `encodings/matrix.py` describes."""

import math
from collections.abc import Callable

from tensorcheck.devices.jit import ggml
from tensorcheck.devices.jit.fields import Bytes, fields_of, numbers_in
from tensorcheck.devices.jit.lanes import F32, I32, I64, WIDTH, Lanes
from tensorcheck.dtypes import DType
from tensorcheck.encodings.matrix import ALL, MatrixOptions, PartLayout
from tensorcheck.encodings.quantised import UNIT

HEAD, PER_PART = 3, 3  # how many of `Matrix.numbers` describe the whole, and how many each part


def unit_values(options: MatrixOptions) -> int:
    return UNIT


def row_decoder(options: MatrixOptions, inputs: Bytes, row: Lanes) -> Callable[[Lanes], Lanes]:
    """Gives the decoder of a row's units. The inputs start with `Matrix.numbers`, and the offset of each part."""
    rows, group_count, layouts = inputs.number(1), inputs.number(2).converted("trunc", I32), dict(options.layouts)

    def locate(role: str, group: Lanes | None = None) -> _PartRow:
        place = list(layouts).index(role)
        pitch, height, stack_rows = (inputs.number(HEAD + PER_PART * place + i) for i in range(PER_PART))
        offset = inputs.number(HEAD + PER_PART * len(layouts) + place)
        start = inputs.at(offset + row // rows * stack_rows * pitch)
        own_row = row % rows // height if group is None else group.converted("zext", I64)
        return _PartRow(layouts[role], start, pitch, own_row)

    def within(groups: Lanes) -> Lanes:
        return groups.choose("<", group_count, groups, 0)

    parts = {role: locate(role) for role in layouts}
    grouped = [role for role in ("scales", "zeros") if role in parts]
    row_group = parts["groups"].numbers(row * 0) if options.group_axis == 0 else None
    if row_group:
        parts |= {role: locate(role, within(row_group)) for role in grouped}
    factor = parts["factor"].numbers(row * 0) if "factor" in parts else None

    def decode_unit(unit: Lanes) -> Lanes:
        column_groups = parts["groups"].numbers(unit) if options.group_axis == 1 else None

        def numbers(role: str) -> Lanes:
            return parts[role].gathered(within(column_groups)) if column_groups else parts[role].numbers(unit)

        values, scales = parts["codes"].numbers(unit), numbers("scales")
        if isinstance(options.levels, DType):
            values = numbers_in(values, options.levels)
        elif options.levels:
            values = values.constants(options.levels, F32).pick(values)
        elif "levels" in parts:
            values = parts["levels"].looked_up(values, layouts["codes"].bits)
        if "zeros" in parts:
            zeros, bits = numbers("zeros") + options.offset, layouts["zeros"].bits
            values -= _spread(zeros.low_bits(bits) if bits else zeros)  # a packed zero wraps around
        elif options.offset:
            values -= options.offset
        if options.gain != 1:
            scales *= options.gain
        if factor:
            scales = scales / factor if options.divides else scales * factor
        elif options.divides:
            scales = scales.constants([1.0] * len(scales), F32) / scales
        groups = column_groups or row_group
        if groups:  # one that does not exist gives NaN
            scales = groups.repeat(len(scales) // len(groups)).choose("<", group_count, scales, math.nan)
        values = values.floats() * _spread(scales)
        return values + _spread(numbers("biases")) if "biases" in parts else values

    return decode_unit


def _spread(numbers: Lanes) -> Lanes:
    return numbers.repeat(UNIT // len(numbers))


class _PartRow:
    """The numbers of a part that serve one row of the matrix."""

    def __init__(self, layout: PartLayout, start: Bytes, pitch: Lanes, row: Lanes) -> None:
        self.layout, self.size = layout, layout.dtype.size(1)
        if not layout.is_down:
            self.memory = start.at(row * pitch)
            return
        word, order = layout.dtype.bits, layout.order
        if order:  # as a table of nibbles in one number
            table = row.constants([sum(place << 4 * i for i, place in enumerate(order))], I64)
            row = row - row % len(order) + (table >> row % len(order) * 4).low_bits(4)
        bit = row * layout.bits
        self.memory, self.shift = start.at(bit // word * pitch), (bit % word).converted("trunc", I32)
        self.next = start.at((bit + layout.bits - 1) // word * pitch)  # where a field may end

    def numbers(self, unit: Lanes) -> Lanes:
        """Gives those that serve a unit of columns. Each serves as many as the others."""
        _, bits, is_down, order, width, addend, blocks = self.layout
        if blocks:
            return ggml.decode_unit(blocks, self.memory, unit)
        if bits and not is_down:
            starts = [bits * (i - i % len(order) + order[i % len(order)] if order else i) for i in range(UNIT)]
            memory = self.memory.at(unit * (UNIT * bits // 8))
            if 32 % bits:
                return memory.fields(starts, bits)
            return fields_of(memory.words(UNIT * bits // 32, 4) + addend, starts, bits)
        if width != ALL and UNIT % width and width % UNIT:
            return self.gathered(((unit * UNIT).converted("trunc", I32) + list(range(UNIT))) // width)
        first, count = (unit * UNIT // width, max(UNIT // width, 1)) if width != ALL else (unit * 0, 1)
        return self._unpacked(lambda memory: memory.at(first * self.size).words(count, self.size))

    def gathered(self, columns: Lanes) -> Lanes:
        return self._unpacked(lambda memory: memory.rows(columns, 1, self.size))

    def looked_up(self, codes: Lanes, bits: int) -> Lanes:
        if 1 << bits != WIDTH:
            return self.gathered(codes)
        return numbers_in(self.memory.words(WIDTH, self.size), self.layout.dtype).pick(codes)

    def _unpacked(self, load: Callable[[Bytes], Lanes]) -> Lanes:
        dtype, bits, is_down, _, _, addend, _ = self.layout
        if not is_down:
            return numbers_in(load(self.memory), dtype)
        fields = load(self.memory) + addend >> self.shift
        if dtype.bits % bits:  # in two steps, since a shift by 32 is undefined
            fields |= load(self.next) << 1 << (self.shift ^ dtype.bits - 1)
        return fields.low_bits(bits)
