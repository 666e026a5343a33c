"""Searches a file for a range of a known length that may have been inserted into it."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorcheck.commands.repair.copies import read_at
from tensorcheck.commands.repair.expected import TensorLayout

PIECE = 4 << 20
MIN_BYTES = 32  # since shorter ranges of any of these kinds turn up by chance
SLACK = 16  # neighbouring bytes that may fit the kind by chance
MIN_DISTINCT_BYTES = 16  # in a range that is no mask or constant
IS_TEXT = bytes(32 <= byte < 127 or byte in b"\t\n\r" for byte in range(256))


class Insertion(NamedTuple):
    span: range
    kind: str  # in words
    is_evident: bool  # or else it may be the model's own, and only a checksum can tell


def search(path: str, length: int, layout: TensorLayout) -> Iterator[Insertion]:
    """Gives each range that repeats the bytes before it, is text, or is one byte over and over."""
    if length < MIN_BYTES:
        return
    size, first_value = os.path.getsize(path), layout.spans[0].start if layout.spans else 0

    def is_at_a_row_edge(offset: int) -> bool:
        """A model may have equal rows and rows of zeros. They lie in their place, or after the real insertion."""
        return any(layout.has_a_row_edge(at, at + SLACK) for at in (offset, offset - length))

    def repeats(distance: int) -> Callable[[range], bytes]:
        def marks(span: range) -> bytes:
            later = read_at(path, range(span.start + distance, span.stop + distance))
            return np.equal(np.frombuffer(read_at(path, span), np.uint8), np.frombuffer(later, np.uint8)).tobytes()

        return marks

    for run in _runs(repeats(length), range(size - length), length):
        span = range(run.start + length, run.start + 2 * length)
        is_varied = len(set(read_at(path, run[:PIECE]))) >= MIN_DISTINCT_BYTES
        may_be_rows = is_at_a_row_edge(run.start) and is_at_a_row_edge(span.start) and run.stop + length < size
        yield Insertion(span, "repeated the bytes before them", is_varied and not may_be_rows)
    for run in _runs(repeats(1), range(first_value, size - 1), length - 1):
        may_be_rows = is_at_a_row_edge(run.start) or is_at_a_row_edge(run.stop + 1 - SLACK)
        is_evident = len(run) < length + SLACK and not may_be_rows and run.stop + 1 < size
        yield Insertion(range(run.start, run.start + length), "were all one byte", is_evident)
    for run in _runs(lambda span: bytes(read_at(path, span).translate(IS_TEXT)), range(first_value, size), length):
        is_evident = len(run) == length and not is_at_a_row_edge(run.start) and run.stop < size
        for start in run[: len(run) - length + 1] if len(run) < length + SLACK else ():
            yield Insertion(range(start, start + length), "were text", is_evident)


def _runs(marks: Callable[[range], bytes], whole: range, least: int) -> Iterator[range]:
    """Gives the runs of at least so many offsets for which `marks` has a 1."""
    needle, start = b"\1" * min(least, PIECE), whole.start
    for offset in whole[::PIECE]:
        flags = marks(range(offset, min(offset + PIECE, whole.stop)))
        at, last = flags.find(0), flags.rfind(0)
        if at < 0:
            continue
        if offset + at - start >= least:
            yield range(start, offset + at)
        while (found := flags.find(needle, at, last)) >= 0:
            at = flags.find(0, found)
            yield range(offset + found, offset + at)
        start = offset + last + 1
    if whole.stop - start >= least:
        yield range(start, whole.stop)
