"""Reads the members of files, and checks their CRC-32 from the pieces that were read."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from zlib_ng import zlib_ng

from tensorcheck import system
from tensorcheck.packings import MAX_VARINT_BYTES, Unpacker, unpacker
from tensorcheck.records.tensors import CrcPiece, Member
from tensorcheck.storage.base import File

STEP = 1 << 20  # bytes that are unpacked at once
REMOTE_STEP = 8 << 20  # of the packed bytes, in one request
FEED_BYTES = 64 << 10  # at once, since the decompressor keeps a copy of those that it has not used
MAX_BOOKMARKS = 16  # of each kind in a member; one takes about 100 kB


def fill(file: File, member: Member, buffer: memoryview, offset: int) -> CrcPiece:
    """Fills the buffer. Past a break in a packed member it gives zeros, and the member is then not intact."""
    if offset + len(buffer) <= len(member.head):
        buffer[:] = member.head[offset : offset + len(buffer)]
    elif not member.packing:
        file.fill(buffer, member.offset + offset)
    elif not _unpacking(file.version.identity, member).fill(file, buffer, offset):
        return CrcPiece(offset, len(buffer), None)
    return piece_of(buffer, offset)


def piece_of(data: memoryview, offset: int) -> CrcPiece:
    return CrcPiece(offset, len(data), zlib_ng.crc32(data))


def is_intact(member: Member, pieces: Iterable[CrcPiece], read: Callable[[int, int], CrcPiece]) -> bool:
    """Whether the member has its CRC. `read(offset, size)` supplies what the pieces leave out."""
    if member.crc is None:
        return all(piece.crc is not None for piece in pieces)
    ahead = sorted(pieces, key=lambda piece: (piece.offset, piece.size), reverse=True)
    crc = done = 0
    while done < member.size:
        while ahead and ahead[-1].offset < done:  # bytes that were read twice
            ahead.pop()
        gap = (ahead[-1].offset if ahead else member.size) - done
        piece = read(done, min(gap, STEP)) if gap else ahead.pop()
        if piece.crc is None:
            return False
        crc, done = zlib_ng.crc32_combine(crc, piece.crc, piece.size), done + piece.size
    return crc == member.crc


@dataclass
class _Cursor:
    """The state of an unpacker that has taken and given so many bytes."""

    unpacker: Unpacker
    taken: int = 0
    given: int = 0

    def copy(self) -> "_Cursor":
        return replace(self, unpacker=self.unpacker.copy())


class _Unpacking:
    """Reads a packed member, which can only be done in order, from the nearest place that a read has reached."""

    def __init__(self, member: Member) -> None:
        assert isinstance(member.packing, str)
        self.member, self.lock, self.broken_at = member, threading.Lock(), member.size
        self.bookmarks = [_Cursor(unpacker(member.packing))]  # spread over the member
        self.ends: deque[_Cursor] = deque(maxlen=MAX_BOOKMARKS)  # of the latest reads, since threads overtake

    def fill(self, file: File, buffer: memoryview, offset: int) -> bool:
        """Says whether all of the bytes could be unpacked."""
        stop, packed = offset + len(buffer), memoryview(b"")
        with self.lock:
            behind = (cursor for cursor in (*self.bookmarks, *self.ends) if cursor.given <= offset)
            cursor = max(behind, key=lambda cursor: cursor.given).copy()
            while (start := cursor.given) < min(stop, self.broken_at):
                if len(packed) < MAX_VARINT_BYTES:  # what is left may be a part of a value
                    packed = self._packed(file, cursor.taken, stop - start)
                most = min((offset if start < offset else stop) - start, STEP)
                data, taken = self._unpack(cursor, packed[:FEED_BYTES], most)
                packed = packed[taken:]
                if start >= offset:
                    buffer[start - offset : cursor.given - offset] = data
            if cursor.given >= stop:
                self.ends.append(cursor)
                return not self._has_surplus(cursor)
        rest = buffer[max(cursor.given - offset, 0) :]
        rest[:] = bytes(len(rest))
        return False

    def _has_surplus(self, cursor: _Cursor) -> bool:
        """Whether it holds more values than it should. A deflated stream goes on with its own ending."""
        member = self.member
        return member.packing != "deflate" and cursor.given == member.size and cursor.taken < member.stored_size

    def _packed(self, file: File, taken: int, wanted: int) -> memoryview:
        """Reads about as many packed bytes as give the wanted ones."""
        member = self.member
        size = min(wanted * member.stored_size // member.size + 4096, REMOTE_STEP if file.version.is_remote else STEP)
        return memoryview(file.read(member.offset + taken, min(size, member.stored_size - taken)))

    def _unpack(self, cursor: _Cursor, packed: memoryview, most: int) -> tuple[bytes, int]:
        """Moves the cursor on, and gives the bytes that came out and the number that went in."""
        data, taken = cursor.unpacker.unpack(packed, most)
        cursor.taken, cursor.given = cursor.taken + taken, cursor.given + len(data)
        if not data and not taken:
            self.broken_at = cursor.given
        elif cursor.given >= self.bookmarks[-1].given + max(self.member.size // MAX_BOOKMARKS, STEP):
            self.bookmarks.append(cursor.copy())
        return data, taken


@lru_cache(8)
def _unpacking(file: Hashable, member: Member) -> _Unpacking:
    """Gives the one unpacking of a member that all tasks of a process share, though each has its own record."""
    return _Unpacking(member)


system.after_fork(_unpacking.cache_clear)  # another thread may hold a lock
