"""A part of a file that is read as a file of its own, as a pickle in an archive in a distributed checkpoint is."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from tensorcheck.formats import limits
from tensorcheck.formats.base import OpenFile
from tensorcheck.records.tensors import Codec, Extent, Member, Packing, Source
from tensorcheck.streams import PositionedStream

LOCAL_BUFFER, REMOTE_BUFFER = 8 << 10, 256 << 10
REQUESTS = 16  # at once
MAX_GAP, MAX_REQUEST = 64 << 10, 1 << 20  # bytes that are fetched for nothing to save a request, and in one request

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class FilePart:
    """`size` bytes of a file from `offset` on, or of `held` if they are in memory."""

    file: OpenFile
    offset: int
    size: int
    held: Member | None = None

    @classmethod
    def whole(cls, file: OpenFile) -> "FilePart":
        return cls(file, 0, file.size)

    @property
    def version(self) -> Source:
        return self.file.version

    @property
    def buffer_bytes(self) -> int:
        """How much to read at once, when going through it in small steps."""
        return REMOTE_BUFFER if self.version.is_remote else LOCAL_BUFFER

    def read(self, offset: int, size: int) -> bytes | bytearray:
        start, size = self.offset + offset, max(min(size, self.size - offset), 0)
        return self.held.head[start : start + size] if self.held else self.file.read(start, size)

    def part(self, offset: int, size: int) -> "FilePart":
        """Gives a part of this one, without what would lie past its end."""
        return FilePart(self.file, self.offset + offset, max(min(size, self.size - offset), 0), self.held)

    def holding(self, data: bytes) -> "FilePart":
        """Gives a part for bytes of this file that have been read or unpacked already."""
        return FilePart(
            self.file, 0, len(data), Member(self.version.path, self.version, 0, 0, len(data), None, None, data)
        )

    def extent(self) -> Extent:
        return Extent(self.held or self.version, self.offset)

    def member(self, size: int, packing: Packing | Codec | None, crc: int | None = None, head: bytes = b"") -> Member:
        """Takes its bytes, which must be those of the file, for the stored form of `size` bytes."""
        assert not self.held
        return Member(self.version.path, self.version, self.offset, self.size, size, packing, crc, head)

    def unpacked(self, packing: Packing) -> "FilePart | None":
        """Unpacks it into memory, or gives None if it is damaged."""
        from tensorcheck.packings import unpacker

        if self.size > limits.MAX_UNPACKED_BYTES:
            raise limits.beyond(limits.MAX_UNPACKED_BYTES, "bytes in a packed pickle")
        packed = memoryview(self.read(0, self.size))
        data, taken = unpacker(packing).unpack(packed, limits.MAX_UNPACKED_BYTES + 8)
        if len(data) > limits.MAX_UNPACKED_BYTES:
            raise limits.beyond(limits.MAX_UNPACKED_BYTES, "inflated bytes in a pickle")
        return self.holding(data) if taken == self.size else None

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_PartStream(self), self.buffer_bytes)

    def read_each(self, spans: Sequence[range]) -> Iterator[bytes | bytearray]:
        """Reads small spans, which come in rising order. Neighbours share a request."""
        if not self.version.is_remote:
            return (self.read(span.start, len(span)) for span in spans)
        requests: list[list[range]] = []
        for span in spans:
            last = requests[-1] if requests else None
            if last and span.start - last[-1].stop <= MAX_GAP and span.stop - last[0].start <= MAX_REQUEST:
                last.append(span)
            else:
                requests.append([span])
        return (data for replies in for_each(self, self._read_together, requests) for data in replies)

    def _read_together(self, spans: list[range]) -> list[bytes | bytearray]:
        start = spans[0].start
        data = self.read(start, max(span.stop for span in spans) - start)
        return [data[span.start - start : span.stop - start] for span in spans]


def for_each(file: OpenFile, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Maps a function that reads the file, on several threads if it mostly waits for a server."""
    if not file.version.is_remote:
        yield from map(read, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(REQUESTS) as threads:
        yield from threads.map(read, items)


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    """Raises EOFError if the stream has fewer bytes left."""
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


class _PartStream(PositionedStream):
    def __init__(self, part: FilePart) -> None:
        super().__init__(part.size)
        self.part = part

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > limits.MAX_DIRECTORY_BYTES:  # nothing else is read in such a piece
            raise limits.beyond(limits.MAX_DIRECTORY_BYTES, "bytes in an archive's directory")
        data = self.part.read(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
