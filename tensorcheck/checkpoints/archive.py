"""Opens a zip archive, a tar archive or a compressed file as a folder. Nothing is extracted under its own name."""

import os
import posixpath
from collections.abc import Hashable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import filterfalse, islice

from tensorcheck.checkpoints.names.seals import is_document
from tensorcheck.formats import archives, limits, tar
from tensorcheck.formats.base import Header, damage, first_member, leads_out
from tensorcheck.formats.containers import is_inflated
from tensorcheck.formats.foreign import is_spared
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.registry import SNIFF_BYTES
from tensorcheck.paths import join
from tensorcheck.records import Breach, Flaw, NotChecked
from tensorcheck.records.tensors import Member
from tensorcheck.storage.archive import TOP, Archive
from tensorcheck.storage.base import AFTER_A_JOB, File
from tensorcheck.storage.inflated import Inflated, allowed_for, too_large
from tensorcheck.storage.location import Location

MAX_LINKS = 8  # in a row
MAX_REMEMBERED, MAX_HEADS = 1000, 200  # archives, and members of a compressed one whose first bytes are kept

_opened: dict[Hashable, Archive] = {}  # since `timeline --watch` searches its folder again and again
AFTER_A_JOB.append(_opened.clear)


def open_archive(location: Location) -> Archive:
    """Reads its list of members, and raises ReadError if it is past a limit."""
    with location.open() as file:
        key = location, file.version.identity
        archive = _opened.get(key) or _ReadArchive(location, file)
    if len(_opened) >= MAX_REMEMBERED:
        _opened.pop(next(iter(_opened)), None)
    _opened[key] = archive
    return archive


def identity_of(location: Location) -> Hashable:
    """Gives the same for an archive by whatever link its folder is reached."""
    return location.parent.real(), location.name


@dataclass
class _Allowance:
    """What an archive and all those in it may still hold."""

    size: int
    files: int = limits.MAX_FILES

    def spend(self, files: int, size: int) -> None:
        self.files, self.size = self.files - files, self.size - size
        if self.files < 0:
            raise limits.beyond(limits.MAX_FILES, "files and folders in an archive")
        if self.size < 0:
            raise too_large()


class _ReadArchive(Archive):
    """An archive with the members that it has read from an open file."""

    def __init__(self, location: Location, file: File) -> None:
        super().__init__(location.storage, location.path, identity_of(location))
        outer = location.storage if isinstance(location.storage, _ReadArchive) else None
        self.depth: int = outer.depth + 1 if outer else 1
        self.allowance: _Allowance = outer.allowance if outer else _Allowance(allowed_for(file.size))
        if self.depth > limits.MAX_ARCHIVE_DEPTH:
            raise limits.beyond(limits.MAX_ARCHIVE_DEPTH, "archives within each other")
        whole, start = FilePart.whole(file), bytes(file.read(0, SNIFF_BYTES))
        if first_member(start):
            self._add_zip(whole)
        elif is_inflated(start):
            self._add_inflated(Inflated(file.version, self.allowance.size))
        else:
            self._add_tar(whole)
            checked = file.version.checked
            if checked and checked.crc != archives.crc_of(whole):  # a tar has no checksum of its own
                self.flaws.append(
                    Flaw(Breach.CHECKSUM_MISMATCH, "The file does not have the CRC-32 that its archive gives")
                )

    def _add_zip(self, whole: FilePart) -> None:
        header = Header()
        entries = archives.entries(whole, header, is_of_files=True)
        self.flaws += header.flaws if entries is not None else [archives.cut_short(whole)]
        self.allowance.spend(len(entries or ()), sum(entry.size for entry in entries or ()))
        for entry in entries or ():
            if entry.name.endswith("/"):
                self._add_folder(entry.name)
                continue
            self._add(entry.name, entry.member())
            is_a_document = is_document(entry.name) or posixpath.basename(entry.name).startswith((".", "_"))
            if is_a_document and entry.size <= limits.MAX_TOKENIZER_BYTES:  # no read of values checks these
                self.flaws += entry.check()

    def _add_inflated(self, plain: Inflated) -> None:
        self.flaws += filter(None, [plain.flaw])
        with closing(plain.reopen()) as file:
            whole = FilePart.whole(file)
            if tar.recognises(bytes(whole.read(0, SNIFF_BYTES))):
                self._add_tar(whole)
            elif plain.size:
                self.allowance.spend(1, plain.size)
                self._add(os.path.splitext(os.path.basename(plain.path))[0], whole.member(whole.size, None))
            for way in list(islice(filterfalse(is_spared, self.files), MAX_HEADS)):  # so that a search needs no copy
                member = self.files[way]
                self.files[way] = replace(member, head=bytes(whole.read(member.offset, min(member.size, SNIFF_BYTES))))

    def _add_tar(self, whole: FilePart) -> None:
        """Adds the members as extracting would: the last of a name counts, and a hard link has what its target had."""
        links, listed = dict[str, str](), self._listed(whole)
        self.allowance.spend(len(listed), whole.size)
        for member in listed:
            way = _way(member.name)
            links.pop(way, None)
            if member.kind in tar.FILES:
                part = whole.part(member.offset, member.size)
                self._add(member.name, part.member(part.size, None))
            elif member.kind == tar.HARD_LINK and _way(member.target) in self.files:
                self._add_link(way, _way(member.target))
            elif member.kind in (tar.HARD_LINK, tar.SOFT_LINK):
                beside = posixpath.dirname(member.name) if member.kind == tar.SOFT_LINK else ""
                links[way] = posixpath.normpath(posixpath.join(beside, member.target))
            elif member.kind == tar.FOLDER and not member.size:
                self._add_folder(member.name)
            elif member.size or member.kind == tar.SPARSE:
                self._leave_out(member.name, "it is a sparse file, or a member of an unknown kind")
        for way, target in links.items():
            for _ in range(MAX_LINKS):
                target = links.get(target, target)
            self._add_link(way, target)

    def _listed(self, whole: FilePart) -> list[tar.TarMember]:
        listed = list[tar.TarMember]()
        try:
            listed.extend(islice(tar.members(whole.stream(), whole.size), self.allowance.files + 1))
        except EOFError:
            problem = f"The file ends after {whole.size:,} bytes, without the block that closes a tar archive"
            self.flaws = self.flaws or [Flaw(Breach.TRUNCATED, problem)]
        except ValueError as error:
            self.flaws = self.flaws or [damage(f"The archive is damaged: {str(error)[:200]}")]
        return listed

    def _add_link(self, way: str, target: str) -> None:
        if member := self.files.get(target):
            self.allowance.spend(0, member.size)
            self._add(way, member)
        elif target not in self.folders:  # whose files are met under their own names
            self._leave_out(way, "it is a link that leads out of the archive, or to nothing")

    def _add(self, name: str, member: Member) -> None:
        way = _way(name)
        if _leaves_the_archive(way):
            self._leave_out(name, "its name leads out of the archive, or cannot be printed")
            return
        self._make_folders(posixpath.dirname(way))
        self.add(way, replace(member, path=join(self.top, way)))

    def _add_folder(self, name: str) -> None:
        """Adds a folder that may stay empty, as that of a save which was never written."""
        way = _way(name)
        if not _leaves_the_archive(way):
            self._make_folders(way)

    def _make_folders(self, way: str) -> None:
        if way.count("/") >= limits.MAX_NESTING:
            raise limits.beyond(limits.MAX_NESTING, "folders within each other")
        before = len(self.folders)
        self.folder(way or TOP)
        self.allowance.spend(max(len(self.folders) - before - 1, 0), 0)  # one name may stand for many

    def _leave_out(self, name: str, reason: str) -> None:
        self.gaps.append(NotChecked(path=self.top, reason=f"{name}: {reason}", blocking=not is_spared(name)))


def _way(name: str) -> str:
    """Gives the way to a member from the top. A first slash is dropped, as tar drops it."""
    return posixpath.normpath(name.replace("\\", "/").lstrip("/"))


def _leaves_the_archive(way: str) -> bool:
    """Nothing is extracted, so a colon in a member's name cannot stand for a drive."""
    return leads_out(way.replace(":", "_"))
