"""GGUF, versions 2 and 3: typed metadata, a list of tensors, and then their aligned data."""

import struct
from itertools import pairwise

from tensorcheck import dtypes as d
from tensorcheck.encodings.ggml import TYPES
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Folder, Header, OpenFile, Skipped, damage
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Extent, Tensor
from tensorcheck.words import counted, listed

PLAIN_TYPES = {0: d.F32, 1: d.F16, 24: d.I8, 25: d.I16, 26: d.I32, 27: d.I64, 28: d.F64, 30: d.BF16}
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # `struct` codes of metadata
U32, STRING, ARRAY = 4, 8, 9
ALIGNMENT, DEFAULT_ALIGNMENT = "general.alignment", 32
READ_BYTES = 1 << 20
MAX_LISTED = 256  # numbers of an array that are kept in the metadata
LENGTH = struct.Struct("<Q")


def read_file(file: OpenFile, start: bytes, folder: Folder) -> Header:
    reader = _Reader(file)
    try:
        reader.read_header()
    except EOFError:
        return Header(flaws=[Flaw("truncated", f"The file ends after {file.size:,} bytes, inside its header")])
    except ValueError as error:
        return Header(flaws=[damage(f"The header is damaged near byte {reader.position:,}: {error}")])
    return reader.header


class _Reader:
    """It raises EOFError where the file ends, and ValueError at damage."""

    def __init__(self, file: OpenFile) -> None:
        self.file, self.header = file, Header()
        self.data, self.start, self.position = b"", 0, 0  # some of its bytes, where those start, and the next to take
        self.items, self.alignment = 0, DEFAULT_ALIGNMENT

    def read_header(self) -> None:
        _, version = self.numbers("4sI")
        if version == 1 or version in (1 << 24, 2 << 24, 3 << 24):
            raise ReadError(f"it is {'version 1 of' if version == 1 else 'big-endian'} GGUF, which is not read")
        if version not in (2, 3):
            raise ValueError(f"GGUF has no version {version:,}")
        tensors, keys = self.numbers("QQ")
        self.count(20 * tensors + 10 * keys, 16 * (tensors + keys))
        for _ in range(keys):
            self.entry()
        described = [self.description() for _ in range(tensors)]
        self.place(sorted(described, key=lambda entry: entry[0]), self.position + -self.position % self.alignment)

    def entry(self) -> None:
        key, (kind,), metadata = self.text(), self.numbers("I"), self.header.metadata
        if key in metadata:
            raise ValueError(f"it has the key {key} twice")
        metadata[key] = self.value(kind, 0)
        if key == ALIGNMENT:
            self.alignment = int(metadata[key]) if kind == U32 else 0
            if self.alignment.bit_count() != 1:
                raise ValueError(f"the alignment {metadata[key]} is not a power of 2")

    def value(self, kind: int, depth: int) -> str:
        if kind == STRING:
            return self.text()
        if kind in NUMBERS:
            return _spelled(self.numbers(NUMBERS[kind])[0])
        if kind != ARRAY or depth > 8:
            raise ValueError(f"a value has the type {kind}")
        kind, count = self.numbers("IQ")
        if kind in NUMBERS and count <= MAX_LISTED:
            self.count(count, count)
            return f"[{', '.join(map(_spelled, self.numbers(f'{count}{NUMBERS[kind]}')))}]"
        if kind in NUMBERS:
            self.position += count * struct.calcsize(NUMBERS[kind])
        elif kind == STRING:
            self.skip_texts(count)
        else:
            self.count(12 * count, 16 * count)
            for _ in range(count):
                self.value(kind, depth + 1)
        return f"[{counted(count, 'item')}]"

    def description(self) -> tuple[int, str, int, tuple[int, ...]]:
        """Gives a tensor's offset, name, type and shape. The file has its axes in reverse."""
        name, (rank,) = self.text(), self.numbers("I")
        if rank > limits.MAX_RANK:
            raise ValueError(f"{name} has {rank:,} axes")
        self.count(8 * rank, rank)
        *lengths, kind, offset = self.numbers(f"{rank}qIQ")
        if min(lengths, default=0) < 0:
            raise ValueError(f"{name} has a negative length")
        return offset, name, kind, tuple(reversed(lengths))

    def place(self, described: list[tuple[int, str, int, tuple[int, ...]]], data_start: int) -> None:
        header, size, end = self.header, self.file.size, self.position
        unknown: dict[int, list[str]] = {}
        if len({name for _, name, _, _ in described}) < len(described):
            raise ValueError("it has two tensors of one name")
        for (offset, name, kind, shape), following in pairwise([*described, None]):  # type: ignore[misc]
            blocks, extents = TYPES.get(kind), (Extent(self.file.version, data_start + offset),)
            end = max(end, data_start + offset)
            if kind not in PLAIN_TYPES and not blocks:
                unknown.setdefault(kind, []).append(name)
                continue
            header.tensors.append(tensor := Tensor(name, PLAIN_TYPES.get(kind, d.F32), shape, extents, blocks))
            end, problem = max(end, data_start + offset + tensor.size), None
            if blocks and (shape or (1,))[-1] % blocks.block_values:
                problem = f"Its rows are not whole blocks of {blocks.block_values} values, as {blocks.name} needs"
            elif following and offset + tensor.size > following[0]:
                problem = f"It has room for {following[0] - offset:,} bytes, and its type takes {tensor.size:,}"
            elif offset % self.alignment:
                problem = f"Its offset {offset:,} is not a multiple of the alignment, {self.alignment:,}"
            elif following and following[0] - offset - tensor.size >= self.alignment:
                problem = f"It has {following[0] - offset:,} bytes, and its type takes only {tensor.size:,}"
            header.flaws += [damage(problem, name)] if problem else []
            tensor.is_readable = not problem and data_start + offset + tensor.size <= size
        for kind, names in unknown.items():
            header.skipped.append(
                Skipped(f"{listed(names)}: their type, number {kind}, is not one that is decoded", True)
            )
        if end > size:
            cut = [t.name for t in header.tensors if t.extents[0].offset + t.size > size]
            problem = f"The file lacks its last {counted(end - size, 'byte')} (of {end:,})"
            header.flaws.append(
                Flaw("truncated", f"{problem}, which cuts off {listed(cut)}" if cut else problem, next(iter(cut), None))
            )
        elif size - end > -end % self.alignment and not (described and described[-1][2] in unknown):
            problem = f"The file goes on for {counted(size - end, 'byte')} after its last tensor"
            advice = "llama.cpp ignores them, but a resumed download may have appended to the file. Fetch it again."
            header.flaws.append(Flaw("trailing-bytes", problem, severity="warning", advice=advice))
            header.surplus = size - end - -end % self.alignment  # the last tensor keeps its padding

    def count(self, least_bytes: int, items: int) -> None:
        """Checks a count that the header claims, before any work is done for it."""
        if self.position + least_bytes > self.file.size:
            raise EOFError
        self.items += items
        if self.items > limits.MAX_GGUF_ITEMS:
            raise limits.beyond(limits.MAX_GGUF_ITEMS, "items in a GGUF header, where a key or a tensor counts as 16")

    def take(self, size: int) -> bytes:
        if self.position + size > self.start + len(self.data):
            self.fetch(size)
        self.position += size
        return self.data[self.position - size - self.start : self.position - self.start]

    def fetch(self, size: int) -> None:
        if self.position + size > self.file.size:
            raise EOFError
        if self.position + size > limits.MAX_GGUF_BYTES:
            raise limits.beyond(limits.MAX_GGUF_BYTES, "bytes in a GGUF header")
        self.data, self.start = bytes(self.file.read(self.position, max(size, READ_BYTES))), self.position

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self.take(self.numbers("Q")[0]).decode(errors="replace")

    def skip_texts(self, count: int) -> None:
        """A vocabulary has hundreds of thousands, so this loop is kept tight."""
        self.count(8 * count, count)
        unpack = LENGTH.unpack_from
        while count:
            if self.position + LENGTH.size > self.start + len(self.data):
                self.fetch(LENGTH.size)
            data, at, last = self.data, self.position - self.start, len(self.data) - LENGTH.size
            while count and at <= last:
                at, count = at + 8 + unpack(data, at)[0], count - 1
            self.position = self.start + at


def _spelled(number: float) -> str:
    return f"{number:.7g}" if isinstance(number, float) else str(number)
