"""The bytes that a file of the copy would have if it held SOURCE's values, and how the two compare."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable

import numpy as np

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair.file_bytes import overlap, read_at
from tensorcheck.commands.repair.repairer import Repairer, lies_in_its_file, span_of
from tensorcheck.records.tensors import Tensor

Read = Callable[[range], bytes | bytearray]
FIRST_PIECE, LARGEST_PIECE = 64 << 10, 8 << 20  # bytes that are compared at once
MIN_ROW_BYTES = 256
CLEAR_LEAD = 0.1  # in the share of equal bytes


class TensorLayout:
    """Where the tensors of a file lie, and their rows."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        dense = (tensor for tensor in tensors if lies_in_its_file(tensor) and tensor.as_stored().is_dense)
        by_span = {span_of(tensor): tensor for tensor in dense}
        self.spans = sorted(by_span, key=lambda span: span.start)
        self.tensors = [by_span[span] for span in self.spans]

    def within(self, span: range) -> Iterable[tuple[range, Tensor]]:
        """Gives the tensors that reach into the span or touch it."""
        first = max(bisect_right(self.spans, span.start, key=lambda own: own.start) - 1, 0)
        stop = bisect_right(self.spans, span.stop, key=lambda own: own.start)
        return zip(self.spans[first:stop], self.tensors[first:stop], strict=True)

    def has_a_tensor_edge(self, low: int, high: int) -> bool:
        """Whether a tensor begins or ends at an offset from `low` to `high`."""
        return any(low <= edge <= high for span, _ in self.within(range(low, high)) for edge in (span.start, span.stop))

    def has_a_row_edge(self, low: int, high: int) -> bool:
        """Whether a row begins or ends at an offset from `low` to `high`."""
        for span, tensor in self.within(range(low, high)):
            row_bytes = _row_bytes(tensor.as_stored())
            edge = max(low, span.start) + (span.start - max(low, span.start)) % row_bytes
            if edge <= min(high, span.stop):
                return True
        return False


class SourceImage:
    """SOURCE's values in the dtypes and at the offsets of one file, with zeros between the tensors."""

    def __init__(self, repairer: Repairer, file: CheckpointFile) -> None:
        self.repairer, self.layout = repairer, TensorLayout(file.header.tensors)
        self.start = self.layout.spans[0].start if self.layout.spans else file.version.size

    def read(self, span: range) -> bytearray:
        """Gives the bytes that the file would have in the span. Raises Unavailable."""
        data = bytearray(len(span))
        for own, tensor in self.layout.within(span):
            if part := overlap(own, span):
                theirs = self.repairer.replacement_for(tensor).read(part)
                data[part.start - span.start : part.stop - span.start] = theirs
        return data

    def before(self, end: int, size: int) -> range:
        return range(max(end - size, min(self.start, end)), end)


def first_difference(path: str, read: Read, span: range, shift: int = 0) -> int:
    """Gives the first offset in the span whose byte the file does not have `shift` bytes later, or else its end."""
    at, size = span.start, FIRST_PIECE
    while piece := range(at, min(at + size, span.stop)):
        own, theirs = read_at(path, range(piece.start + shift, piece.stop + shift)), read(piece)
        if own != theirs:
            return at + int(np.append(_equal_bytes(own, theirs), False).argmin())
        at, size = piece.stop, min(2 * size, LARGEST_PIECE)
    return span.stop


def likeness(own: bytes | bytearray, theirs: bytes | bytearray) -> float:
    """Gives the share of equal bytes. Two saves of one run share at least the highest byte of most values."""
    return float(_equal_bytes(own, theirs).mean()) if own and theirs else 0


def _row_bytes(tensor: Tensor) -> int:
    """Gives the size of a row. A convolution's last axes are too short to count, so its row is one filter."""
    slices = [tensor.bytes_for(math.prod(tensor.shape[axis:])) for axis in range(1, len(tensor.shape))]
    long_enough = [size for size in slices if size >= MIN_ROW_BYTES]
    return min(long_enough or slices[:1] or [tensor.size]) or tensor.size


def _equal_bytes(a: bytes | bytearray, b: bytes | bytearray) -> np.typing.NDArray[np.bool_]:
    size = min(len(a), len(b))
    return np.equal(np.frombuffer(a, np.uint8, size), np.frombuffer(b, np.uint8, size))
