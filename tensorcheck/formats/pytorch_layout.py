"""The bytes around the members of a PyTorch archive, as `torch.save` writes them."""

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorcheck.formats.archives import (
    DESCRIPTOR,
    END_MAGIC,
    LOCAL_HEADER,
    MAGIC,
    RECORD,
    SIZE_FOLLOWS,
    UTF_8,
    LocalHeader,
)
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.unpickler import unpickle
from tensorcheck.formats.pytorch import PICKLE, is_archive, whole_members

ALIGNMENT = 64
WIDE = 0xFFFFFFFF  # from here on, a size or an offset takes 8 bytes
OWN_CRC, LISTED_CRC = 14, 16  # offsets into a member's own header, and into its record in the directory
VERSION = b"3\n"
MAX_HEADER_BYTES, END_BYTES = 1 << 12, 22  # of a member's own header, and of the record that closes the directory
PICKLES_BEFORE_THE_OBJECT = 3  # in the older format


class Frame(NamedTuple):
    """A member, whose own header starts at `offset`."""

    name: str
    offset: int
    size: int

    @property
    def header(self) -> bytes:
        name = self.name.encode()
        wide = [self.size, 0] if self.size >= WIDE else []
        wide += [self.offset] if self.offset >= WIDE else []
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        padding = -(self.offset + LOCAL_HEADER.size + len(name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + padding.to_bytes(2, "little") + b"Z" * padding
        return LOCAL_HEADER.pack(MAGIC, self.flags, zipfile.ZIP_STORED, 0, 0, 0, len(name), len(extra)) + name + extra

    @property
    def flags(self) -> int:
        return UTF_8 | SIZE_FOLLOWS if self.size else UTF_8

    @property
    def data(self) -> range:
        start = self.offset + len(self.header)
        return range(start, start + self.size)

    @property
    def end(self) -> int:
        return self.data.stop + len(self.descriptor(0))

    def descriptor(self, crc: int) -> bytes:
        layout = "<4sL2Q" if max(self.size, self.offset) >= WIDE else "<4s3L"
        return struct.pack(layout, DESCRIPTOR, crc, self.size, self.size) if self.size else b""


class MemberCrc(NamedTuple):
    """A member's CRC-32, the bytes that it covers, and the offsets at which the archive states it."""

    name: str
    data: range
    crc: int
    places: tuple[int, ...]


def checksums(part: FilePart) -> list[MemberCrc]:
    """Lists those of a whole archive, but for members whose own header is lost. An archive may have none."""
    if not is_archive(part):
        return []
    archive, found = zipfile.ZipFile(part.stream()), []
    directory, record = part.read(archive.start_dir, part.size), 0
    for info in archive.infolist():
        if own := LocalHeader.of(part.read(info.header_offset, LOCAL_HEADER.size)):
            start = info.header_offset + own.length
            data = range(start, start + info.compress_size)
            after = data.stop + (len(DESCRIPTOR) if part.read(data.stop, len(DESCRIPTOR)) == DESCRIPTOR else 0)
            own_place = after if own.flags & SIZE_FOLLOWS else info.header_offset + OWN_CRC
            found.append(MemberCrc(info.filename, data, info.CRC, (own_place, archive.start_dir + record + LISTED_CRC)))
        record += RECORD.size + sum(RECORD.unpack_from(directory, record))
    return found if any(checksum.crc for checksum in found) else []


def surplus(part: FilePart) -> int:
    """Counts the bytes by which an archive's directory lies later than it says. `zipfile` moves all members by them."""
    with suppress(zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        if is_archive(part):
            return max(min(info.header_offset for info in zipfile.ZipFile(part.stream()).infolist()), 0)
    return 0


def pickle_span(part: FilePart) -> range:
    """Gives the bytes of the pickle of the saved object. Raises ValueError if they are compressed."""
    if not is_archive(part):
        start = 0
        for _ in range(PICKLES_BEFORE_THE_OBJECT):
            start = unpickle(part, start, Budget()).end
        return range(start, unpickle(part, start, Budget()).end)
    members = zipfile.ZipFile(part.stream()).infolist()
    info = min((info for info in members if info.filename.endswith(f"/{PICKLE}.pkl")), key=lambda i: len(i.filename))
    own = LocalHeader.of(part.read(info.header_offset, LOCAL_HEADER.size))
    if not own or info.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its pickle is compressed")
    start = info.header_offset + own.length
    return range(start, start + info.file_size)


def listed_frames(part: FilePart) -> dict[Frame, int]:
    """Gives the members in the directory, with their CRCs. Raises ValueError unless they lie as PyTorch lays them."""
    try:
        archive = zipfile.ZipFile(part.stream())
    except (zipfile.BadZipFile, NotImplementedError, OSError):
        raise ValueError("its directory is damaged") from None
    frames = {Frame(info.filename, info.header_offset, info.file_size): info.CRC for info in archive.infolist()}
    if [0, *(frame.end for frame in frames)] != [*(frame.offset for frame in frames), archive.start_dir]:
        raise ValueError("its members are not laid out as torch.save writes them")
    return frames


class Remains(NamedTuple):
    """The members of an archive without a directory: the whole ones with their CRCs, and those that should follow."""

    whole: dict[Frame, int]
    lost: list[Frame]  # storages
    version: Frame | None  # unless it is among the whole ones


def remains(part: FilePart) -> Remains:
    """Raises ValueError if the pickle is lost, or the members do not lie as PyTorch lays them."""
    saved, entries = whole_members(part, Budget())
    if saved.pickle.error:
        raise ValueError("its pickle is lost")
    frames = list(_in_a_row({entry.name: entry.size for entry in entries}, 0))
    if [frame.data.start for frame in frames] != [entry.stored.offset for entry in entries]:
        raise ValueError("its members are not laid out as torch.save writes them")
    top, end, names = entries[0].name.partition("/")[0], frames[-1].end, {entry.name for entry in entries}
    sizes = {f"{top}/{PICKLE}/{key}": storage.size for key, storage in saved.storages.items()}
    following = part.read(end, MAX_HEADER_BYTES)
    own = LocalHeader.of(following)
    begun = own.name_in(following) if own and own.length <= len(following) else None
    in_order = sorted(sizes.keys() - names, key=lambda name: (name != begun, len(name), name))
    lost = list(_in_a_row({name: sizes[name] for name in in_order}, end))
    version = Frame(f"{top}/version", lost[-1].end if lost else end, len(VERSION))
    whole = {frame: entry.crc or 0 for frame, entry in zip(frames, entries, strict=True)}
    return Remains(whole, lost, None if version.name in names else version)


def end_of_directory(part: FilePart, frames: Mapping[Frame, int]) -> int | None:
    """Gives the offset after a directory that follows just these members, if there is one."""
    start, most = list(frames)[-1].end, sum(RECORD.size + len(frame.header) for frame in frames) + MAX_HEADER_BYTES
    found = part.read(start, most).find(END_MAGIC)
    if found < 0:
        return None
    end = start + found + END_BYTES
    with suppress(ValueError):
        return end if end <= part.size and listed_frames(part.part(0, end)) == frames else None
    return None


def _in_a_row(sizes: Mapping[str, int], offset: int) -> Iterator[Frame]:
    for name, size in sizes.items():
        frame = Frame(name, offset, size)
        yield frame
        offset = frame.end


def directory(frames: Sequence[tuple[Frame, int]]) -> bytes:
    """Gives what closes an archive of these members, each of which comes with its CRC."""
    stream = _FileEnd(frames[-1][0].end)
    with zipfile.ZipFile(stream, "w") as archive:
        for frame, crc in frames:
            info = zipfile.ZipInfo(frame.name)
            info.header_offset, info.flag_bits, info.CRC = frame.offset, frame.flags, crc
            info.file_size = info.compress_size = frame.size
            archive.filelist.append(info)
    return stream.getvalue()


class _FileEnd(io.BytesIO):
    """The end of a file, from an offset on."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def tell(self) -> int:
        return self.start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self.start + super().seek(offset - self.start, whence)
