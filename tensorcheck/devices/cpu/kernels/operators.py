"""The operator kernels. Each does the units of work from `first` up to `stop`, which threads share out."""

from functools import cache
from typing import Any

import numpy as np

from tensorcheck.devices.cpu.kernels.intrinsics import in_lanes, prefetch
from tensorcheck.devices.cpu.workspace import RUN
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.tables import AXIS, byte_offset, piece_of, pieces_of
from tensorcheck.devices.jit.terms import NOTHING_GIVEN, given_at, one_given_at, terms
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import MAX_VALUE_BYTES, DType
from tensorcheck.formulas.scalar import smaller

PAGE, LINE, HEAD_START = 4096, 64, 512  # bytes
ROWS_GATHERED, COLUMNS_GATHERED = 32, 8


def rows(variant: Variant) -> Function:
    """For an `inner` of 1. A unit is one piece of a row."""
    run, finish, reduces = runner(variant), terms(variant).finish, variant.reduces

    def kernel(first, stop, scratch, x, x_axes, x_rank, y, y_axes, y_rank, out, length, inner, pieces, a, b, c, d):  # type: ignore[no-untyped-def]
        operands, share = ((x, x_axes, x_rank), (y, y_axes, y_rank)), (length + pieces - 1) // pieces
        row, piece = first // pieces, first % pieces
        for unit in range(first, stop):
            start, given = row * length + piece * share, given_at((a, b, c, d), row)
            total = run(operands, out, start, smaller(start + share, (row + 1) * length), given, scratch)
            if reduces:
                store(out, unit, finish(total, given) if pieces == 1 else total)
            row, piece = (row, piece + 1) if piece + 1 < pieces else (row + 1, 0)
        return 0

    return kernel


def columns(variant: Variant) -> Function:
    """A unit is one piece of a strip of columns. Their totals grow in `out`, so rows are read in the order they lie."""
    _, _, merge, start, finish = terms(variant)
    (fetch, evaluate), reduces = reader(variant), variant.reduces

    @inline
    def step(out: int, i: int, context: Any) -> int:
        values, given, slot = context
        value = evaluate(values, i, given_at(given, slot + i))
        if reduces:
            store(out, i, merge(load(out, i, np.float64), value))
        else:
            store(out, i, value)
        return out

    width = variant.result.size(1)

    def kernel(first, stop, scratch, x, x_axes, x_rank, y, y_axes, y_rank, out, length, inner, pieces, a, b, c, d):  # type: ignore[no-untyped-def]
        operands, given = ((x, x_axes, x_rank), (y, y_axes, y_rank)), (a, b, c, d)
        share, strips = (length + pieces - 1) // pieces, (inner + RUN - 1) // RUN
        for unit in range(first, stop):
            line, column = unit // strips, unit % strips * RUN
            outer, top = line // pieces, line % pieces * share
            count, slot = smaller(RUN, inner - column), outer * inner + column
            totals = out + (line * inner + column) * width
            if reduces:
                for i in range(count):
                    store(totals, i, start)
            for row in range(top, smaller(top + share, length)):
                position = (outer * length + row) * inner + column
                values = fetch(operands, position, count, inner, scratch)
                in_lanes(step, totals if reduces else out + position * width, count, (values, given, slot))
            if reduces:
                for i in range(count if pieces == 1 else 0):
                    store(totals, i, finish(load(totals, i, np.float64), given_at(given, slot + i)))
        return 0

    return kernel


def search(variant: Variant) -> Function:
    """A unit is a value. Returns whether the test held for any."""
    run = runner(variant)

    def kernel(first: int, stop: int, scratch: int, address: int, axes: int, rank: int) -> int:
        x = address, axes, rank
        return int(run((x, x), 0, first, stop, NOTHING_GIVEN, scratch))

    return kernel


def pieces(variant: Variant) -> Function:
    """A unit is a piece of an array in a batch. A reduction leaves its total, and a map may set its array's flag."""
    run, reduces, piece_values = runner(variant), variant.reduces, variant.piece_values

    def kernel(first: int, stop: int, scratch: int, table: int, rows: int, out: int, number: Any) -> int:
        for piece in range(first, stop):
            index, row, start, end = piece_of(piece, piece_values, table, rows)
            x = row.address, row.axes, row.rank
            total = run((x, x), row.out, start, end, one_given_at(number, index), scratch)
            if reduces:
                store(out, piece, total)
            elif total:
                store(out, index, np.int64(1))
        return 0

    return kernel


def join(variant: Variant) -> Function:
    """Reduces the totals of each array in a batch, on one thread."""
    run, finish = runner(variant), terms(variant).finish

    def kernel(scratch: int, table: int, rows: int, totals: int, out: int, number: Any) -> int:
        for index in range(rows):
            x, (start, stop), given = (totals, 0, 0), pieces_of(index, table), one_given_at(number, index)
            store(out, index, finish(run((x, x), 0, start, stop, given, scratch), given))
        return 0

    return kernel


def runner(variant: Variant) -> Function:
    """`run(operands, out, position, stop, given, scratch)`: the total of consecutive values. A map also writes them."""
    _, term, merge, start, _ = terms(variant)
    (fetch, evaluate), writes = reader(variant), not variant.reduces

    @inline
    def step(state: Any, i: int, context: Any) -> Any:
        values, given, out, position = context
        value = evaluate(values, i, given)
        if writes:
            store(out, position + i, value)
        return merge(state, term(value))

    @inline
    def run(operands: Any, out: int, position: int, stop: int, given: Any, scratch: int) -> Any:
        state = start
        while position < stop:
            count = smaller(RUN, stop - position)
            values = fetch(operands, position, count, count, scratch)
            state = merge(state, in_lanes(step, start, count, (values, given, out, position)))
            position += count
        return state

    return run


def reader(variant: Variant) -> tuple[Function, Function]:
    """`fetch(operands, position, count, step, scratch)` readies up to `RUN` values for `evaluate(values, i, given)`.

    The next fetch is likely to begin `step` values further on.
    """
    x_dtype, y_dtype, is_binary = variant.operands[0], variant.operands[-1], len(variant.operands) == 2
    read_x, read_y, fetch_x, fetch_y = codec.reader(x_dtype), codec.reader(y_dtype), fetcher(x_dtype), fetcher(y_dtype)
    evaluate_pair = terms(variant).evaluate

    @inline
    def fetch(operands: Any, position: int, count: int, step: int, scratch: int) -> Any:
        x = y = fetch_x(operands[0], position, count, step, scratch)
        if is_binary:
            y = fetch_y(operands[1], position, count, step, scratch + MAX_VALUE_BYTES * RUN)
        return x, y

    @inline
    def evaluate(values: Any, i: int, given: Any) -> Any:
        (x, x_first), (y, y_first) = values
        return evaluate_pair(read_x(x, x_first + i), read_y(y, y_first + i), given)

    return fetch, evaluate


@cache
def fetcher(dtype: DType) -> Function:
    """For one operand: an address and an index from which the values lie side by side."""
    width = dtype.size(1)
    copy = gather(max(width, 1))  # packed values are always dense

    @inline
    def fetch(operand: Any, position: int, count: int, step: int, scratch: int) -> Any:
        address, axes, rank = operand
        if rank:
            copy(scratch, address, axes, rank, position, count)
            address, position = scratch, 0
        else:  # the CPU's own prefetcher stops at the end of a page, so start it on those of the next fetch
            for page in range(0, count * width - HEAD_START + 1, PAGE):
                for line in range(0, HEAD_START, LINE):
                    prefetch(address + (position + step) * width + page + line)
        return address, position

    return fetch


@cache
def gather(width: int) -> Function:
    """Copies part of a strided array into a dense buffer."""
    pattern = codec.pattern_of_width(width)

    @inline
    def kernel(buffer: int, address: int, axes: int, rank: int, first: int, count: int) -> int:
        last, done = load(axes, 0, AXIS), 0
        while done < count:
            start = address + byte_offset(first + done, axes, rank)
            run = smaller(last.length - (first + done) % last.length, count - done)
            if last.stride == width:  # which vectorises
                for i in range(run):
                    store(buffer, done + i, load(start, i, pattern))
            else:
                for i in range(run):
                    store(buffer, done + i, load(start + i * last.stride, 0, pattern))
            done += run
        return 0

    return kernel


def gather_turned(width: int) -> Function:
    """The same for a transposed array. Its rows share their cache lines, so they are taken many at a time."""
    pattern = codec.pattern_of_width(width)

    def kernel(buffer: int, address: int, axes: int, rank: int, first: int, count: int) -> int:
        last, above, done = load(axes, 0, AXIS), load(axes, 1, AXIS), 0
        while done < count:
            start, rows = address + byte_offset(first + done, axes, rank), 1
            run = smaller(last.length - (first + done) % last.length, count - done)
            if run == last.length:
                left = smaller(above.length - (first + done) // run % above.length, (count - done) // run)
                rows = smaller(left, ROWS_GATHERED)
            for column in range(0, run, COLUMNS_GATHERED):
                for row in range(rows):
                    for i in range(column, smaller(column + COLUMNS_GATHERED, run)):
                        value = load(start + row * above.stride + i * last.stride, 0, pattern)
                        store(buffer, done + row * run + i, value)
            done += rows * run
        return 0

    return kernel
