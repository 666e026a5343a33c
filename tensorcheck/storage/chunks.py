"""Decodes the compressed chunks of arrays, for one task. The plan gives all the tiles of a chunk to the same task."""

from abc import ABC, abstractmethod

from tensorcheck import libraries
from tensorcheck.compressions import zstd
from tensorcheck.records.tensors import Codec, CrcPiece, Member
from tensorcheck.storage.base import File

STEP, REMOTE_STEP = 256 << 10, 8 << 20  # a local piece stays in the processor's cache
MAX_HELD_BYTES = 1 << 30  # of the chunks that have been begun, which are those that lie side by side in a tensor


class _BrokenError(Exception):
    """A chunk cannot be decoded, or not to its size."""


class _OpenChunk(ABC):
    def __init__(self, member: Member, codec: Codec) -> None:
        self.member, self.codec = member, codec

    def stored(self, file: File, offset: int, size: int) -> bytes | bytearray:
        if self.codec.stored:
            return self.codec.stored[offset : offset + size]
        return file.read(self.member.offset + offset, min(size, self.member.stored_size - offset))

    @property
    @abstractmethod
    def memory(self) -> int:
        """The bytes that it holds while it is open."""

    @abstractmethod
    def fill(self, file: File, buffer: memoryview, offset: int) -> None:
        """Fills the buffer with decoded bytes, or raises _BrokenError."""


class _LibraryChunk(_OpenChunk):
    """A library decodes it at once."""

    values = memoryview(b"")

    @property
    def memory(self) -> int:
        return self.codec.size

    def fill(self, file: File, buffer: memoryview, offset: int) -> None:
        if not self.values:
            codec, size = self.codec, len(self.codec.stored) or self.member.stored_size
            try:
                data = libraries.call(
                    codec.library, "decode", lambda *span: self.stored(file, *span), size, *codec.settings
                )
            except libraries.RefusedError:
                raise _BrokenError from None
            if len(data) != codec.size:
                raise _BrokenError
            self.values = memoryview(data)
        buffer[:] = self.values[offset : offset + len(buffer)]


class _ZstdChunk(_OpenChunk):
    """Zstandard alone, as Orbax writes it. A chunk may be a whole tensor, so it is decoded a little at a time."""

    def __init__(self, member: Member, codec: Codec) -> None:
        super().__init__(member, codec)
        self._start()

    @property
    def memory(self) -> int:
        return 4 * STEP

    def _start(self) -> None:
        self.decoder, self.taken, self.given = zstd().ZstdDecompressor(), 0, 0

    def fill(self, file: File, buffer: memoryview, offset: int) -> None:
        if offset < self.given:
            self._start()
        self._skip_to(file, offset)
        while buffer:
            data = self._next(file, len(buffer))
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
        if self.given == self.member.size:  # what follows is padding, and perhaps a checksum
            self._skip_to(file, self.codec.size)
            while not self.decoder.eof:
                if self._next(file, 1):
                    raise _BrokenError
            if self.decoder.unused_data or self.stored(file, self.taken, 1):
                raise _BrokenError

    def _skip_to(self, file: File, offset: int) -> None:
        while self.given < offset:
            self._next(file, offset - self.given)

    def _next(self, file: File, most: int) -> bytes:
        packed: bytes | bytearray = b""
        if self.decoder.eof:  # another frame may follow
            packed, self.decoder = self.decoder.unused_data, zstd().ZstdDecompressor()
        if self.decoder.needs_input and not packed:
            packed = self.stored(file, self.taken, REMOTE_STEP if file.version.is_remote else STEP)
            self.taken += len(packed)
            if not packed:
                raise _BrokenError
        try:
            data: bytes = self.decoder.decompress(packed, min(most, STEP))
        except zstd().ZstdError:
            raise _BrokenError from None
        self.given += len(data)
        return data


class Chunks:
    """Keeps each chunk that has been begun, until its last value has been read."""

    def __init__(self) -> None:
        self.begun: dict[Member, _OpenChunk] = {}
        self.broken: set[Member] = set()
        self.held = 0

    def fill(self, file: File, member: Member, codec: Codec, buffer: memoryview, offset: int) -> CrcPiece:
        """Fills the buffer. A chunk that cannot be decoded gives zeros, and a piece whose CRC is None in place of 0."""
        try:
            if member not in self.broken:
                self._chunk(member, codec).fill(file, buffer, offset)
        except _BrokenError:
            self.broken.add(member)
        if member in self.broken:
            buffer[:] = bytes(len(buffer))
        if offset + len(buffer) == member.size:
            self._drop(member)
        return CrcPiece(offset, len(buffer), None if member in self.broken else 0)

    def _chunk(self, member: Member, codec: Codec) -> _OpenChunk:
        if member not in self.begun:
            self.begun[member] = chunk = (_ZstdChunk if codec.library == "zstd" else _LibraryChunk)(member, codec)
            self.held += chunk.memory
            while self.held > MAX_HELD_BYTES and len(self.begun) > 1:
                self._drop(next(iter(self.begun)))
        return self.begun[member]

    def _drop(self, member: Member) -> None:
        if chunk := self.begun.pop(member, None):
            self.held -= chunk.memory
