"""Keeps a PyTorch archive whole: the CRCs of its members, their own headers, and its directory."""

import os
from bisect import bisect_right
from contextlib import suppress
from zipfile import BadZipFile

from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.file_bytes import overlap, read_at, run_at, whole
from tensorcheck.formats import pytorch_layout as layout
from tensorcheck.formats.archives import MAGIC, MAX_DESCRIPTOR, crc_of
from tensorcheck.formats.pytorch_layout import Frame, MemberCrc
from tensorcheck.words import counted, listed

MIN_UNWRITTEN = 512  # equal bytes at the end of a file or in a header, which are then taken for a hole
DIRECTORY_ERRORS = BadZipFile, NotImplementedError  # what zipfile raises if the directory is lost or damaged


class Crcs:
    """Keeps the CRCs of edited members true. Call `before` ahead of each edit, and `renew` after the last."""

    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self.listed: dict[str, list[MemberCrc]] = {}
        self.before_edits: dict[str, dict[MemberCrc, int]] = {}  # the CRC that each member really had

    def before(self, path: str, span: range) -> None:
        """Notes the CRC of the member in which the span lies, if the file is an archive."""
        if path not in self.listed:
            self.listed[path] = []
            with whole(path) as part, suppress(*DIRECTORY_ERRORS):  # then the file fails, whatever its CRCs are
                self.listed[path] = sorted(layout.checksums(part), key=lambda member: member.data.start)
        members, known = self.listed[path], self.before_edits.setdefault(path, {})
        place = bisect_right(members, span.start, key=lambda member: member.data.start)
        member = members[place - 1] if place else None
        if member and overlap(member.data, span) and member not in known:
            known[member] = _crc(path, member.data)

    def renew(self) -> None:
        """Writes the CRCs of the members that changed. One that had failed and was not mended goes on failing."""
        for path, known in self.before_edits.items():
            now = {member: _crc(path, member.data) for member in known}
            renewed = [member for member in known if now[member] not in (member.crc, known[member])]
            for member in renewed:
                for place in member.places:
                    self.copy.write(path, place, now[member].to_bytes(4, "little"))
            if renewed:
                self.copy.note("renewed", path, f"the CRC-32 of {listed([member.name for member in renewed])}")
            if unproven := [member.name for member in renewed if known[member] != member.crc]:
                self.copy.warn(path, f"The CRC-32 of {listed(unproven)} had failed, and now is a new one")


def restore_ending(copy: Copy, path: str) -> list[range]:
    """Makes an archive whose directory is not found open again, and gives the bytes that it has lost.

    Raises ValueError, with the reason, if that cannot be done.
    """
    with whole(path) as part:
        remains = layout.remains(part)
        unwritten = run_at(path, part.size, read_at(path, range(part.size - 1, part.size))[0])
        lost_from = unwritten.start if len(unwritten) >= MIN_UNWRITTEN else part.size
        if remains.lost and lost_from > remains.lost[0].data.stop + MAX_DESCRIPTOR:
            raise ValueError("it is damaged before its end too")
        end = layout.end_of_directory(part, remains.whole)
    if end:  # the directory is whole, but too far from the end for a loader to find
        copy.resize(path, end)
        copy.note("dropped", path, f"{counted(part.size - end, 'byte')} after the archive", count=part.size - end)
        return []
    _rebuild(copy, path, remains)
    return [range(lost_from, remains.lost[-1].end)] if remains.lost else []


def _rebuild(copy: Copy, path: str, remains: layout.Remains) -> None:
    """Writes all that is missing but the values, in whose place it leaves zeros."""
    kept, lost, version = remains
    last, crc = next(reversed(kept.items()))
    copy.resize(path, lost[-1].end if lost else last.end)
    copy.write(path, last.data.stop, last.descriptor(crc))
    if version:
        copy.write(path, version.data.start, layout.VERSION)
    frames = dict(kept)
    for frame in filter(None, (*lost, version)):
        frames[frame] = _crc(path, frame.data) if any(kept.values()) else 0
        _write_frame(copy, path, frame, frames[frame])
    copy.write(path, os.path.getsize(path), layout.directory(list(frames.items())))
    copy.note("rebuilt", path, f"the archive's directory of {counted(len(frames), 'member')}")


def reframe(copy: Copy, path: str) -> list[range]:
    """Writes again the members' headers that lie in holes, and gives those holes. Raises ValueError if it cannot."""
    with whole(path) as part:
        frames = layout.listed_frames(part)
    starts = {frame.offset: read_at(path, range(frame.offset, frame.data.start)) for frame in frames}
    holes = set()
    for frame in frames:
        if (found := starts[frame.offset]) != frame.header:
            edge = frame.data.start - 1 if found.startswith(MAGIC) and found[-1] != frame.header[-1] else frame.offset
            holes.add(run_at(path, edge, found[edge - frame.offset]))
    covered = [frame for frame in frames if any(overlap(hole, range(frame.offset, frame.end)) for hole in holes)]
    for frame in covered:
        _write_frame(copy, path, frame, frames[frame])
    if covered:
        copy.note("rebuilt", path, f"the headers of {listed([frame.name for frame in covered])}")
    return sorted((hole for hole in holes if len(hole) >= MIN_UNWRITTEN), key=lambda hole: hole.start)


def _write_frame(copy: Copy, path: str, frame: Frame, crc: int) -> None:
    copy.write(path, frame.offset, frame.header)
    copy.write(path, frame.data.stop, frame.descriptor(crc))


def _crc(path: str, span: range) -> int:
    with whole(path) as part:
        return crc_of(part.part(span.start, len(span)))
