"""How much a header or an index may hold. A file past a limit may be sound, so it is refused and not failed."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tensorcheck.errors import LimitError
from tensorcheck.records.tensors import Tensor

MAX_TENSORS = 1_000_000
MAX_RANK = 128
MAX_ITEMS = 12 * MAX_TENSORS  # in a header's objects and arrays together
MAX_INDEX_BYTES = 200_000_000
MAX_CONFIG_BYTES, MAX_CONFIG_ITEMS, MAX_TOKENIZER_BYTES = 20_000_000, 1_000_000, 100_000_000
MAX_TEMPLATES, MAX_TEMPLATE_CHARACTERS = 100, 200_000
MAX_LOG_BYTES = 200_000_000  # of a trainer's state, which holds over a million entries
MAX_ARRAYS = 200_000  # in a NumPy file or an archive, where each has a header of its own
MAX_DIRECTORY_BYTES = 20_000_000
MAX_FILES, MAX_ARCHIVE_DEPTH = 100_000, 3  # in an archive of files and those within it
MAX_EXTENSION_BYTES, MAX_EXTENSIONS = 64 << 10, 200_000  # of a tar archive's extended headers; records of those
MAX_CHUNKS, MAX_CHUNK_BYTES = 500_000, 256 << 20  # in a checkpoint, and in one that has to be decoded at once
MAX_MSGPACK_ITEMS, MAX_KEY_CHARACTERS = 1_000_000, 1000
MAX_UNPACKED_BYTES = 32_000_000  # of a pickle that is deflated, or that lies in another as text
MAX_PICKLE_BYTES = 64_000_000  # but for its large strings and arrays
MAX_STEPS = 7_000_000  # opcodes of a pickle, which are enough for MAX_ARRAYS tensors
MAX_METADATA_SCALE = 4  # a distributed save may have both limits once for each rank, up to this
MAX_FIELDS, MAX_CHECKED_FIELDS = 1_000_000, 3_000_000  # of a protobuf: those that are read, and those only checked
MAX_GGUF_ITEMS, MAX_GGUF_BYTES = 3_000_000, 100_000_000
MAX_NESTING = 200
MAX_REVISITS = 200_000  # of a pickle's objects, through shared references
MAX_NAME_CHARACTERS = 64_000_000  # in all the names that are made up for a pickle's objects
MAX_VIEWED_BYTES, MAX_VIEWS = 1_000_000_000, 100  # of values, beyond so many times the size of their files
MAX_BLANK_BYTES, MAX_ZSTD_RATIO = 250_000_000_000, 1 << 15  # the same for an optimizer's state, which may be all zeros
SLICE_BYTES = 1 << 20
UNCOUNTED = bytes(set(range(256)) - set(b'",[{'))  # all but JSON's quotes and the marks that are counted


beyond = LimitError.beyond


class Budget:
    """What the pickles of one file may still take, since one may hold others. `scale` multiplies the limits."""

    def __init__(self, scale: int = 1) -> None:
        self.steps, self.size = scale * MAX_STEPS, scale * MAX_PICKLE_BYTES

    def spend(self, steps: int, size: int) -> None:
        self.steps, self.size = self.steps - steps, self.size - size
        if self.steps < 0:
            raise beyond(MAX_STEPS, "opcodes in a pickle")
        if self.size < 0:
            raise beyond(MAX_PICKLE_BYTES, "bytes in a pickle, apart from its arrays")


def is_possible(shape: Iterable[int], item_bytes: int) -> bool:
    """Whether an array can have this shape. Even an empty one needs strides that fit in 64 bits."""
    return math.prod(filter(None, shape)) * max(item_bytes, 1) < 1 << 63


def check_views(tensors: Iterable[Tensor], stored: int, may_be_blank: bool = False) -> None:
    """Bounds the values to read. With compression, overlaps or a stride of 0, a small file can stand for any number."""
    limit = MAX_BLANK_BYTES + MAX_ZSTD_RATIO * stored if may_be_blank else MAX_VIEWED_BYTES + MAX_VIEWS * stored
    if sum(tensor.size for tensor in tensors if tensor.is_readable) > limit:
        raise beyond(limit, f"bytes of values in {stored:,} bytes of files")


class _Bound(NamedTuple):
    """How often some marks may occur outside JSON's strings, and the limit that this stands for."""

    marks: bytes
    most: int
    limit: int
    what: str


def check_header(data: bytes | bytearray) -> None:
    """Bounds a safetensors header before it is parsed, which takes up to 30 times the memory."""
    objects = _Bound(b"{", MAX_TENSORS + 2, MAX_TENSORS, "tensors")
    _check(data, objects, _Bound(b",[", MAX_ITEMS, MAX_ITEMS, "items in a header"))


def check_index(data: bytes | bytearray) -> None:
    _check(data, _Bound(b",[{", MAX_TENSORS + 1000, MAX_TENSORS, "tensors"))


def check_document(data: bytes | bytearray) -> None:
    _check(data, _Bound(b",[{", MAX_CONFIG_ITEMS, MAX_CONFIG_ITEMS, "items in a config"))


def _check(data: bytes | bytearray, *bounds: _Bound) -> None:
    if all(len(data) <= bound.most or sum(map(data.count, bound.marks)) <= bound.most for bound in bounds):
        return
    counts, is_inside, escape = [0] * len(bounds), False, b""
    for start in range(0, len(data), SLICE_BYTES):
        text = (escape + data[start : start + SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, UNCOUNTED).replace(b'""', b"").split(b'"')  # without the strings that hold no mark
        outside = b"".join(parts[is_inside::2])
        is_inside ^= len(parts) % 2 == 0
        for place, bound in enumerate(bounds):
            counts[place] += sum(map(outside.count, bound.marks))
            if counts[place] > bound.most:
                raise beyond(bound.limit, bound.what)
