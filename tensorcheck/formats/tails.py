"""Judges the bytes after a file's last tensor.

They were either appended, or are the file's own last values, which bytes that were inserted earlier have pushed out.
"""

import re
from itertools import accumulate

from tensorcheck.dtypes import ARITHMETIC
from tensorcheck.formats.base import Header, OpenFile

SAMPLE_BYTES = 256
STRETCH_BYTES = 16  # of text or of one byte, which values hardly ever form by chance
TEXT = rb"[\t\n\r -~]"
# As the highest byte of a float, these mean over 500 in F16 and over 1e19 otherwise. Small letters are among them.
HUGE_BYTES = bytes(sign | byte for sign in (0, 0x80) for byte in range(0x60, 0x7B))


def is_foreign(file: OpenFile, header: Header) -> bool:
    """Whether the surplus is plainly something else than the values before it."""
    surplus, end = header.surplus, file.size - header.surplus
    placed = ((tensor.bytes_in(tensor.extents[0])[1], tensor) for tensor in header.tensors if tensor.count)
    tensors = sorted(placed, key=lambda pair: pair[0].stop)
    if not tensors:
        return True
    first, stop = min(span.start for span, _ in tensors), tensors[-1][0].stop
    start = max(stop - 4 * SAMPLE_BYTES, first)
    before = bytes(file.read(start, stop - start))
    beginning, ending = (bytes(file.read(at, SAMPLE_BYTES)) for at in (end, max(file.size - SAMPLE_BYTES, end)))
    if beginning in (b"\n", b"\r\n"):
        return True

    last = [tensor for span, tensor in tensors if span.stop > stop - surplus]
    if all(tensor.dtype in ARITHMETIC and not tensor.encoding for tensor in last):
        width = max(tensor.dtype.size(1) for tensor in last)
        if _cannot_be_floats(beginning, width) and not _cannot_be_floats(before, width):
            return True
    if surplus in accumulate(tensor.size for tensor in reversed(last)):
        return False  # a whole tensor may well be text or zeros
    for kind in TEXT, re.escape(beginning[:1]):
        stretch = b"%b{%d}" % (kind, min(surplus, STRETCH_BYTES))
        if re.fullmatch(kind + b"+", beginning + ending) and not re.search(stretch, before):
            return True
    return False


def _cannot_be_floats(data: bytes, width: int) -> bool:
    """Whether many would be huge, at whichever byte the floats began."""
    highest_bytes = filter(None, (data[offset::width] for offset in range(width)))
    return all(16 * (len(some) - len(some.translate(None, HUGE_BYTES))) >= len(some) for some in highest_bytes)
