"""Zip archives, in which several formats keep their data. `zipfile` reads the directory, and we read the members."""

import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, damage
from tensorcheck.formats.parts import FilePart
from tensorcheck.packings import unpacker
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Member

MAGIC, DESCRIPTOR = b"PK\x03\x04", b"PK\x07\x08"  # begin a member's own header, and what follows its bytes
LOCAL_HEADER = struct.Struct("<4s2x2H4x3L2H")
MAX_RATIO = 1032  # no deflated byte stands for more
MAX_DESCRIPTOR = 24  # bytes that may follow a member
SEARCH_BYTES = 4096  # for the descriptor after a small member
FETCHED_BYTES = 1600  # with a remote member's header, which spares a request for its start
STEP = 1 << 20
ENCRYPTED, SIZE_FOLLOWS, UTF_8 = 1, 8, 0x800  # a member's flags
REFUSED_FLAGS, MASKED_HEADER = 0x20 | 0x40, 0x2000  # a patch and strong encryption; and one that only miniz refuses
IS_FOLDER = 0x10  # an attribute, for which miniz gives memory that it has not filled

RECORD = struct.Struct("<28x3H12x")  # in the directory, with the lengths of the name, extra field and comment after it
END, END_MAGIC = struct.Struct("<4x4H2L"), b"PK\x05\x06"
END_64, END_64_MAGIC = struct.Struct("<4xQ4x2L4Q4xLQL"), b"PK\x06\x06"  # with the locator that follows it


class LocalHeader(NamedTuple):
    """What comes before a member's name, its extra field and its bytes."""

    magic: bytes
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int
    name_length: int
    extra_length: int

    @classmethod
    def of(cls, data: bytes | bytearray) -> "LocalHeader | None":
        is_one = data.startswith(MAGIC) and len(data) >= LOCAL_HEADER.size
        return cls._make(LOCAL_HEADER.unpack_from(data)) if is_one else None

    @property
    def length(self) -> int:
        return LOCAL_HEADER.size + self.name_length + self.extra_length

    def name_in(self, data: bytes | bytearray) -> str:
        name = data[LOCAL_HEADER.size : LOCAL_HEADER.size + self.name_length]
        return name.decode("utf-8" if self.flags & UTF_8 else "cp437", "replace")


class ZipMember(NamedTuple):
    """A member as the directory lists it. `stored` is its form in the archive."""

    name: str
    stored: FilePart
    size: int
    is_deflated: bool
    crc: int | None
    fetched: bytes = b""  # the first of its stored bytes, which came from a server with its header

    def member(self, head: bytes = b"") -> Member:
        return self.stored.member(self.size, "deflate" if self.is_deflated else None, self.crc, head)

    def contents(self) -> FilePart | None:
        """Gives its own bytes, or None if they cannot be inflated."""
        return self.stored.unpacked("deflate") if self.is_deflated else self.stored

    def start(self, size: int) -> bytes:
        """Gives its first bytes, or fewer if they cannot be inflated."""
        size = min(size, self.size)
        if not self.is_deflated or not size:
            return self._stored(size)
        return unpacker("deflate").unpack(memoryview(self._stored(2 * size + 1024)), size)[0]

    def _stored(self, size: int) -> bytes:
        if min(size, self.stored.size) <= len(self.fetched):
            return self.fetched[:size]
        return bytes(self.stored.read(0, size))

    def check(self) -> Iterator[Flaw]:
        """Checks a member that holds no tensor. The others are checked as their values are read."""
        if self.crc is None:
            return
        size, crc, stored = 0, 0, _pieces(self.stored)
        for data in _inflated(stored) if self.is_deflated else stored:
            size, crc = size + len(data), zlib_ng.crc32(data, crc)
            if size > self.size:
                break
        if (size, crc) != (self.size, self.crc):
            yield Flaw(Breach.CHECKSUM_MISMATCH, f"{self.name} does not have the CRC-32 that was saved with it")


def entries(
    part: FilePart,
    header: Header,
    fault: Callable[[FilePart, zipfile.ZipFile], str | None] = lambda *_: None,
    is_of_files: bool = False,
) -> list[ZipMember] | None:
    """Gives the sound members in their order, and the header a flaw for each other. None if the directory is lost.

    `fault` says for what else the format's loader would refuse the directory. An archive that `is_of_files` is
    taken as extracting would take it: its folders are given too, and the last member of a name counts.
    """
    stream = part.stream()
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        if not _has_an_end(part):
            return None
        header.flaws.append(damage(f"The archive's directory is damaged: {str(error)[:200]}"))
        return []
    listed = sorted(archive.infolist(), key=lambda info: info.header_offset)
    if len(listed) > limits.MAX_ARRAYS:
        raise limits.beyond(limits.MAX_ARRAYS, "members of an archive")
    starts = (min(max(info.header_offset, 0), part.size) for info in listed)
    least = LOCAL_HEADER.size + (FETCHED_BYTES if part.version.is_remote else 0)
    spans = [range(at, at + least + 3 * len(info.orig_filename)) for at, info in zip(starts, listed, strict=True)]
    found, end, unlisted = [], 0, 0
    for info, data in zip(listed, part.read_each(spans), strict=True):
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & ENCRYPTED:
            raise ReadError(f"{info.filename} is encrypted, or compressed by another method than deflate")
        is_replaced = archive.getinfo(info.filename) is not info
        try:
            if info.header_offset < end or (is_replaced and not is_of_files):
                raise ValueError("another member has the same name or the same bytes")
            entry = _entry(part, info, data)
        except ValueError as error:
            header.flaws.append(damage(f"The archive's member {info.filename} is damaged: {error}"))
            continue
        if end and info.header_offset - end > MAX_DESCRIPTOR:
            unlisted += info.header_offset - end
        end = entry.stored.offset - part.offset + entry.stored.size
        if not is_replaced and (is_of_files or not entry.name.endswith("/")):
            found.append(entry)
    if archive.start_dir - end > MAX_DESCRIPTOR:
        unlisted += archive.start_dir - end
    if header.flaws:
        return found
    if unlisted:  # `zipfile` takes no notice
        header.flaws.append(damage(f"The archive's directory leaves out {unlisted:,} bytes of members"))
    elif end > archive.start_dir:
        header.flaws.append(damage("The archive's last member runs into its directory"))
    elif problem := fault(part, archive):
        header.flaws.append(damage(f"The archive's directory is damaged: {problem}"))
    return found


def miniz_fault(part: FilePart, archive: zipfile.ZipFile) -> str | None:
    """Finds damage to a directory that `zipfile` lets through, and for which PyTorch's reader, miniz, refuses it."""
    members, start = archive.infolist(), archive.start_dir
    directory, size = part.read(start, part.size), 0
    for info in members:
        is_hidden = info.external_attr & IS_FOLDER and not info.is_dir()
        is_uneven = info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size
        if info.volume or info.flag_bits & MASKED_HEADER or is_hidden or is_uneven:
            return f"its entry for {info.filename} is invalid"
        size += RECORD.size + sum(RECORD.unpack_from(directory, size))
    end, expected = directory[size:], (0, 0, len(members), len(members), size, start)  # the first two number disks
    if end.startswith(END_64_MAGIC) and len(end) >= END_64.size:
        is_right = END_64.unpack_from(end) == (44, *expected, 0, start + size, 1)
    else:
        is_right = end.startswith(END_MAGIC) and len(end) >= END.size and END.unpack_from(end) == expected
    return None if is_right else "its end disagrees with its records"


def cut_short(part: FilePart) -> Flaw:
    return Flaw(
        Breach.TRUNCATED, f"The file ends after {part.size:,} bytes, without the directory that closes a zip archive"
    )


def salvage(part: FilePart, size_of: Callable[[str, FilePart], int | None]) -> Iterator[ZipMember]:
    """Gives the whole members at the start of an archive that has no directory.

    Their own headers need not give their sizes. So `size_of` is asked, with a name and all that follows it.
    """
    offset = 0
    for _ in range(limits.MAX_ARRAYS):
        data = part.read(offset, SEARCH_BYTES)
        own = LocalHeader.of(data)
        if not own or own.method != zipfile.ZIP_STORED:
            return
        name, rest = own.name_in(data), part.part(offset + own.length, part.size)
        size, crc, descriptor = size_of(name, rest), own.crc, 0
        if not own.flags & SIZE_FOLLOWS:
            size = own.size if size is None else size
        elif size is None:
            size = rest.read(0, SEARCH_BYTES).find(DESCRIPTOR)
        if not 0 <= size <= rest.size:
            return
        if own.flags & SIZE_FOLLOWS:
            after = rest.read(size, MAX_DESCRIPTOR)
            if not after.startswith(DESCRIPTOR) or len(after) < 8:
                return
            crc, descriptor = int.from_bytes(after[4:8], "little"), 16 if after.startswith(MAGIC, 16) else 24
        yield ZipMember(name, rest.part(0, size), size, False, crc)
        offset += own.length + size + descriptor


def crc_of(part: FilePart) -> int:
    crc = 0
    for data in _pieces(part):
        crc = zlib_ng.crc32(data, crc)
    return crc


def _pieces(part: FilePart) -> Iterator[bytes | bytearray]:
    return (part.read(offset, STEP) for offset in range(0, part.size, STEP))


def _inflated(pieces: Iterator[bytes | bytearray]) -> Iterator[bytes]:
    inflater = unpacker("deflate")
    for piece in pieces:
        packed = memoryview(piece)
        while True:
            data, taken = inflater.unpack(packed, STEP)
            if not data and not taken:
                break
            yield data
            packed = packed[taken:]


def _has_an_end(part: FilePart) -> bool:
    try:
        return zipfile.is_zipfile(part.stream())
    except zipfile.BadZipFile:  # about what the end says
        return True


def _entry(part: FilePart, info: zipfile.ZipInfo, data: bytes | bytearray) -> ZipMember:
    own = LocalHeader.of(data)
    if not own or own.name_in(data) != info.orig_filename:
        raise ValueError("its own header disagrees with the directory")
    if info.flag_bits & REFUSED_FLAGS:
        raise ValueError("it has flags that no loader accepts")
    stored = part.part(info.header_offset + own.length, info.compress_size)
    is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
    if stored.size < info.compress_size or info.file_size > stored.size * (MAX_RATIO if is_deflated else 1):
        raise ValueError(f"the archive has no room for its {info.file_size:,} bytes")
    return ZipMember(
        info.filename, stored, info.file_size, is_deflated, info.CRC, bytes(data[own.length :][: stored.size])
    )
