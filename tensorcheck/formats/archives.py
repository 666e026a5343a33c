"""Zip archives, in which several formats keep their data. `zipfile` reads the directory, and we read the members."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, OpenFile
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Member

LOCAL_HEADER = struct.Struct("<26x2H")  # ends with the lengths of the name and the extra field, which follow it
BUFFER_BYTES = 64 << 10
MAX_RATIO = 1032  # no deflated byte stands for more
MAX_DESCRIPTOR = 24  # bytes that may follow a member
HEAD_BYTES = 256
ENCRYPTED = 1  # of a member's flags


def members(file: OpenFile, header: Header, peek: int) -> Iterator[tuple[str, Member, bytes]]:
    """Gives each sound member's name, its place and its first `peek` bytes. The others become flaws of the header."""
    stream = io.BufferedReader(_Stream(file), BUFFER_BYTES)
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        if zipfile.is_zipfile(stream):
            header.flaws.append(damage(f"The archive's directory is damaged: {str(error)[:200]}"))
        else:
            problem = f"The file ends after {file.size:,} bytes, without the directory that closes a zip archive"
            header.flaws.append(Flaw("truncated", problem))
        return
    if len(entries := archive.infolist()) > limits.MAX_ARRAYS:
        raise limits.beyond(limits.MAX_ARRAYS, "members of an archive")
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.header_offset):
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & ENCRYPTED:
            raise ReadError(f"{entry.filename} is encrypted, or compressed by another method than deflate")
        try:
            if entry.header_offset < end or archive.getinfo(entry.filename) is not entry:
                raise ValueError("another member has the same name or the same bytes")
            member, start = _member(file, stream, archive, entry, peek)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, zlib.error) as error:
            header.flaws.append(damage(f"The archive's member {entry.filename} is damaged: {str(error)[:200]}"))
            continue
        end = member.offset + member.stored_size
        if not entry.is_dir():
            yield entry.filename, member, start
    if not header.flaws and (unlisted := archive.start_dir - end) > MAX_DESCRIPTOR:  # `zipfile` takes no notice
        header.flaws.append(damage(f"The archive's directory leaves out its last {unlisted:,} bytes of members"))


def damage(problem: str, tensor: str | None = None) -> Flaw:
    return Flaw("bad-header", problem, tensor, advice="The file was damaged. Fetch or save it again.")


def _member(
    file: OpenFile, stream: BinaryIO, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, peek: int
) -> tuple[Member, bytes]:
    archive.open(entry).close()  # which compares the member's own header with the directory
    stream.seek(entry.header_offset)
    offset = stream.seek(sum(LOCAL_HEADER.unpack(stream.read(LOCAL_HEADER.size))), io.SEEK_CUR)
    size, stored_size, is_deflated = entry.file_size, entry.compress_size, entry.compress_type == zipfile.ZIP_DEFLATED
    if offset + stored_size > file.size or size > stored_size * (MAX_RATIO if is_deflated else 1):
        raise ValueError(f"the archive has no room for its {size:,} bytes")
    start = stream.read(min(stored_size, 2 * peek))
    if is_deflated:
        start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(start, peek)
    start, source = start[: min(size, peek)], file.version
    return Member(source.path, source, offset, stored_size, size, is_deflated, entry.CRC, start[:HEAD_BYTES]), start


class _Stream(io.RawIOBase):
    """A file as `zipfile` reads it."""

    def __init__(self, file: OpenFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.file.size)[whence]) < 0:
            raise OSError("an offset lies before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if len(buffer) > limits.MAX_DIRECTORY_BYTES:  # nothing else is read in such a piece
            raise limits.beyond(limits.MAX_DIRECTORY_BYTES, "bytes in an archive's directory")
        data = self.file.read(self.position, len(buffer))
        buffer[: len(data)], self.position = data, self.position + len(data)
        return len(data)
