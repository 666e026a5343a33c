"""GGUF, versions 2 and 3: typed metadata, a list of tensors, and then their aligned data."""

import struct
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from tensorcheck import dtypes as d
from tensorcheck.encodings.ggml import TYPES
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile, Skipped, cut_off, damage, ignored_tail
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Tensor
from tensorcheck.words import counted, listed

PLAIN_TYPES = {0: d.F32, 1: d.F16, 24: d.I8, 25: d.I16, 26: d.I32, 27: d.I64, 28: d.F64, 30: d.BF16, 43: d.F8_E4M3}
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # `struct` codes of metadata
U32, STRING, ARRAY = 4, 8, 9
ALIGNMENT, DEFAULT_ALIGNMENT = "general.alignment", 32
TOKENS, MERGES = "tokenizer.ggml.tokens", "tokenizer.ggml.merges"
READ_BYTES = 1 << 20
MAX_LISTED = 256  # numbers of an array that are kept in the metadata
MAX_ARRAY_DEPTH = 8
LLAMA_CPP_NAME_BYTES, LLAMA_CPP_RANK = 63, 4  # at most; the loaders of diffusion models take more
LENGTH = struct.Struct("<Q")


class _Description(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    kind: int
    shape: tuple[int, ...]
    offset: int  # into the data


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    parser = _HeaderParser(file)
    try:
        described = parser.header()
    except EOFError:
        return Header(flaws=[Flaw(Breach.TRUNCATED, f"The file ends after {file.size:,} bytes, inside its header")])
    except ValueError as error:
        return Header(flaws=[damage(f"The header is damaged near byte {parser.position:,}: {error}")])
    header = Header(metadata=parser.metadata, tokens=parser.kept[TOKENS], merges=parser.kept[MERGES])
    _place(header, file, sorted(described, key=lambda tensor: tensor.offset), parser.position, parser.alignment)
    if _is_for_llama_cpp(parser.metadata) and not header.flaws:
        header.flaws += _llama_cpp_refusals(described, parser.nested_keys)
    return header


def _place(header: Header, file: OpenFile, described: list[_Description], header_end: int, alignment: int) -> None:
    """Adds the tensors, which come in the order of their data and must fill the rest of the file."""
    data_start, end = header_end + -header_end % alignment, header_end
    unknown: dict[int, list[str]] = {}
    if described and described[0].offset:
        problem = f"Its data follows a gap of {counted(described[0].offset, 'byte')} that no tensor covers"
        header.flaws.append(damage(problem, described[0].name))
    for (name, kind, shape, offset), following in zip_longest(described, described[1:]):
        start = data_start + offset
        end = max(end, start)
        if kind not in PLAIN_TYPES and kind not in TYPES:
            unknown.setdefault(kind, []).append(name)
            continue
        tensor = Tensor(name, PLAIN_TYPES.get(kind, d.F32), shape, (Extent(file.version, start),), TYPES.get(kind))
        header.tensors.append(tensor)
        end = max(end, start + tensor.size)
        misfit = _misfit(tensor, offset, following.offset - offset if following else None, alignment)
        if misfit:
            header.flaws.append(damage(misfit, name))
        tensor.is_readable = not misfit and start + tensor.size <= file.size
    for kind, names in unknown.items():
        reason = f"{listed(names)}: their type, number {kind}, is not one that is decoded"
        header.skipped.append(Skipped(reason, has_numbers=True))
    padding, is_end_known = -end % alignment, not described or described[-1].kind not in unknown
    if end > file.size:
        cut = [tensor.name for tensor in header.tensors if tensor.extents[0].offset + tensor.size > file.size]
        header.flaws.append(cut_off("The file", file.size, end, cut))
    elif file.size > end + padding and is_end_known:
        header.flaws.append(ignored_tail(file.size - end, "last tensor", "llama.cpp ignores"))
        header.surplus = file.size - end - padding


def _misfit(tensor: Tensor, offset: int, room: int | None, alignment: int) -> str | None:
    """Says how a tensor does not fit its place. `room` is the distance to the next one."""
    blocks, size = tensor.encoding, tensor.size
    if blocks and (tensor.shape or (1,))[-1] % blocks.block_values:
        return f"Its rows are not whole blocks of {blocks.block_values} values, as {blocks.name} needs"
    if room is not None and room < size:
        return f"It has room for {room:,} bytes, and its type takes {size:,}"
    if offset % alignment:
        return f"Its offset {offset:,} is not a multiple of the alignment, {alignment:,}"
    if room is not None and room - size >= alignment:
        return f"It has {room:,} bytes, and its type takes only {size:,}"
    if not size and not limits.is_possible(tensor.shape, tensor.dtype.size(1)):
        return f"No tensor has the shape {list(tensor.shape)}"
    return None


def _is_for_llama_cpp(metadata: dict[str, str]) -> bool:
    """Whether llama.cpp is meant to load it. Its models name a tokenizer, and its encoders are all called clip."""
    is_named = metadata.get("general.architecture") in ("llama", "clip")
    return is_named or "tokenizer.ggml.model" in metadata or "adapter.type" in metadata


def _llama_cpp_refusals(described: list[_Description], nested_keys: list[str]) -> Iterator[Flaw]:
    """Finds what the format allows and llama.cpp does not."""
    advice, previous = "llama.cpp refuses the file. Convert the model again.", 0
    for key in nested_keys:
        yield Flaw(Breach.BAD_HEADER, f"The value of {key} is an array of arrays", advice=advice)
    for name, _, shape, offset in described:
        if len(name.encode()) > LLAMA_CPP_NAME_BYTES:
            yield Flaw(Breach.BAD_HEADER, f"Its name is longer than {LLAMA_CPP_NAME_BYTES} bytes", name, advice=advice)
        elif len(shape) > LLAMA_CPP_RANK:
            yield Flaw(Breach.BAD_HEADER, f"It has more than {LLAMA_CPP_RANK} axes", name, advice=advice)
        elif offset < previous:
            yield Flaw(
                Breach.BAD_HEADER, "Its data lies before that of the tensor listed before it", name, advice=advice
            )
        previous = offset


class _HeaderParser:
    """Parses a header. It raises EOFError where the file ends, and ValueError at damage."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.data, self.start, self.position = b"", 0, 0  # some of its bytes, where those start, and the next to take
        self.items, self.alignment = 0, DEFAULT_ALIGNMENT
        self.metadata: dict[str, str] = {}
        self.kept: dict[str, list[bytes]] = {TOKENS: [], MERGES: []}  # arrays of strings, by their keys
        self.nested_keys: list[str] = []  # of arrays of arrays

    def header(self) -> list[_Description]:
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
        if len({tensor.name.partition("\0")[0] for tensor in described}) < tensors:  # as C reads a name
            raise ValueError("it has two tensors of one name")
        return described

    def entry(self) -> None:
        key, (kind,) = self.name("key"), self.numbers("I")
        if not key or key in self.metadata:
            raise ValueError(f"it has the key {key} twice" if key else "a key is empty")
        self.metadata[key] = self.value(key, kind, 0)
        if key == ALIGNMENT:
            self.alignment = int(self.metadata[key]) if kind == U32 else 0
            if self.alignment.bit_count() != 1:
                raise ValueError(f"the alignment {self.metadata[key]} is not a power of 2")

    def value(self, key: str, kind: int, depth: int) -> str:
        """Gives a value as text. A string need not be UTF-8, since some tokenizers' pieces are not."""
        if kind == STRING:
            return self.string().decode(errors="replace")
        if kind in NUMBERS:
            return _spelled(self.numbers(NUMBERS[kind])[0])
        if kind != ARRAY or depth > MAX_ARRAY_DEPTH:
            raise ValueError(f"a value has the type {kind}")
        kind, count = self.numbers("IQ")
        if kind in NUMBERS and count <= MAX_LISTED:
            self.count(count, count)
            return f"[{', '.join(map(_spelled, self.numbers(f'{count}{NUMBERS[kind]}')))}]"
        if kind in NUMBERS:
            self.position += count * struct.calcsize(NUMBERS[kind])
        elif kind == STRING:
            self.strings(count, self.kept.get(key))
        elif kind == ARRAY:
            self.count(12 * count, 16 * count)
            if not depth:
                self.nested_keys.append(key)
            for _ in range(count):
                self.value(key, kind, depth + 1)
        else:
            raise ValueError(f"a value has the type {kind}")
        return f"[{counted(count, 'item')}]"

    def description(self) -> _Description:
        name, (rank,) = self.name("tensor's name"), self.numbers("I")
        if rank > limits.MAX_RANK:
            raise ValueError(f"{name} has {rank:,} axes")
        self.count(8 * rank, rank)
        *lengths, kind, offset = self.numbers(f"{rank}qIQ")
        if min(lengths, default=0) < 0:
            raise ValueError(f"{name} has a negative length")
        return _Description(name, kind, tuple(reversed(lengths)), offset)  # the file has the innermost axis first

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

    def string(self) -> bytes:
        return self.take(self.numbers("Q")[0])

    def name(self, what: str) -> str:
        data = self.string()
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise ValueError(f"a {what} is not UTF-8: {repr(data[:80])[1:]}") from None

    def strings(self, count: int, kept: list[bytes] | None) -> None:
        """Takes an array of strings. A vocabulary has hundreds of thousands, so the loop is kept tight."""
        self.count(8 * count, count)
        unpack = LENGTH.unpack_from
        while count:
            first, count = self.string(), count - 1  # which fetches more of the file, if need be
            if kept is not None:
                kept.append(first)
            data, at, last = self.data, self.position - self.start, len(self.data) - LENGTH.size
            while count and at <= last and (end := at + 8 + unpack(data, at)[0]) <= last:
                if kept is not None:
                    kept.append(data[at + 8 : end])
                at, count = end, count - 1
            self.position = self.start + at


def _spelled(number: float) -> str:
    return f"{number:.7g}" if isinstance(number, float) else str(number)
