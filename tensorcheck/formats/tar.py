"""Tar archives, in the forms of POSIX and GNU.

`tarfile` takes a damaged header for the end of the archive, and is too slow to bound a million members.
"""

import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.base import TAR_BLOCK as BLOCK
from tensorcheck.formats.base import has_tar_header
from tensorcheck.formats.parts import read_exactly

BLANK = bytes(BLOCK)  # closes the archive
HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
FILES, HARD_LINK, SOFT_LINK, FOLDER, SPARSE = (b"0", b"\0", b"7"), b"1", b"2", b"5", b"S"
LONG_NAME, LONG_TARGET, EXTENSION, GLOBAL_EXTENSION = b"L", b"K", b"x", b"g"  # each describes what follows it
PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
RECORD_SIZES = [blocks * BLOCK for blocks in (20, 32, 64, 126, 128, 256, 512, 1024, 2048)]  # in which tars are written
MORE_HOLES, MORE_HOLES_AGAIN = (
    482,
    504,
)  # where a sparse member's header, and each block after it, says that one follows
STEP = 1 << 20


class TarMember(NamedTuple):
    name: str
    kind: bytes
    offset: int
    size: int
    target: str  # of a link


def recognises(start: bytes) -> bool:
    """Whether it begins with a header. Those of the oldest form have no signature, but they have a checksum."""
    return start[257:262] == b"ustar" or has_tar_header(start)


def members(stream: IO[bytes], most: int) -> Iterator[TarMember]:
    """Gives each with the stream at its first byte, and looks at no more than `most` bytes.

    Raises EOFError if it does not end within those, and ValueError if it is damaged.
    """
    offset, stated, records = 0, dict[bytes, bytes](), 0
    while (block := _block_at(stream, offset, most)) != BLANK:
        if not has_tar_header(block):
            raise ValueError(f"the header at byte {offset:,} is damaged")
        name, length, _, kind, target, signature, prefix = HEADER.unpack(block)
        offset, size = offset + BLOCK, _number(length)
        if kind in (LONG_NAME, LONG_TARGET, EXTENSION, GLOBAL_EXTENSION):
            if size > limits.MAX_EXTENSION_BYTES:
                raise limits.beyond(limits.MAX_EXTENSION_BYTES, "bytes in an extended header")
            data = read_exactly(stream, size)
            records += max(data.count(b"\n"), 1)
            if records > limits.MAX_EXTENSIONS:
                raise limits.beyond(limits.MAX_EXTENSIONS, "records in extended headers")
            stated |= _stated(kind, data)
        else:
            if signature == b"ustar\0" and prefix[0]:
                name = _text(prefix) + b"/" + name
            size = int(stated.get(b"size", size)) if kind not in (HARD_LINK, SOFT_LINK, FOLDER) else 0
            if size < 0:
                raise ValueError(f"the header before byte {offset:,} gives a negative size")
            name, target = _text(stated.get(b"path", name)), _text(stated.get(b"linkpath", target))
            is_extended = kind == SPARSE and block[MORE_HOLES]
            while is_extended:  # by further blocks of the list of its holes
                offset, is_extended = offset + BLOCK, read_exactly(stream, BLOCK)[MORE_HOLES_AGAIN]
            if b"GNU.sparse.name" in stated:
                name, kind = stated[b"GNU.sparse.name"], SPARSE
            yield TarMember(_decoded(name), FOLDER if name.endswith(b"/") else kind, offset, size, _decoded(target))
            stated = {}
        offset += size + -size % BLOCK
    _check_the_end(stream, offset, most)


def _check_the_end(stream: IO[bytes], offset: int, most: int) -> None:
    """Raises ValueError unless only padding follows the blank block at the offset, which has just been read."""
    while stream.tell() < most and (rest := stream.read(STEP)):
        if rest.count(0) < len(rest):
            raise ValueError(f"the header at byte {offset:,} is blank, and more follows it")
    if not _is_padding(stream.tell() - offset - 2 * BLOCK, stream.tell()):
        raise ValueError(f"it has only zeros from byte {offset:,} on, as a download that stopped early leaves")


def _is_padding(zeros: int, size: int) -> bool:
    """Whether the zeros after an archive's end only fill its last record, which usually has 20 blocks."""
    return zeros <= RECORD_SIZES[0] or any(zeros < record and size % record == 0 for record in RECORD_SIZES)


def _block_at(stream: IO[bytes], offset: int, most: int) -> bytes:
    if offset + BLOCK > most:
        raise EOFError
    stream.seek(offset)
    return read_exactly(stream, BLOCK)


def _number(field: bytes) -> int:
    """Reads octal digits, or the binary form in which GNU writes sizes of 8 GiB and more."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = _text(field).strip()
    if digits.strip(b"01234567"):
        raise ValueError("a header's size is no number")
    return int(digits or b"0", 8)


def _stated(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    """Gives what an extended header says of the next member. A record is `LENGTH KEY=VALUE` and a line feed."""
    if kind in (LONG_NAME, LONG_TARGET):
        return {b"path" if kind == LONG_NAME else b"linkpath": data}
    stated, start = {}, 0
    while start < len(data):
        record = PAX_RECORD.match(data, start)
        stop = start + int(record[1]) if record else 0
        if not record or stop <= record.end() or data[stop - 1 : stop] != b"\n":
            raise ValueError("an extended header is damaged")
        stated[record[2]], start = data[record.end() : stop - 1], stop
    return stated if kind == EXTENSION else {}


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
