"""Groups files into checkpoints: shards by their names and their indexes, and folders by their formats' claims."""

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.missing import missing_shards, names_of
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import (
    ShardSplit,
    index_names,
    is_index_name,
    keras_stem_of,
    split_of,
    stem_of,
)
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Claim
from tensorcheck.formats.documents import odd_encoding
from tensorcheck.formats.index import parse_index
from tensorcheck.formats.limits import MAX_INDEX_BYTES
from tensorcheck.formats.registry import folder_format_of
from tensorcheck.paths import slashed, stays_inside
from tensorcheck.records import Finding, Index, NotChecked
from tensorcheck.rules.catalog import finding_for
from tensorcheck.rules.shards import (
    INDEX_MISMATCH,
    MISSING_INDEX,
    PASSED_OVER,
    SHADOWED_WEIGHTS,
    STALE_INDEX,
    STRAY_SHARDS,
)
from tensorcheck.storage.location import Location, Neighbours
from tensorcheck.words import counted

Spelling = Callable[[Location], Location]
MAX_SPLITS, MAX_TRIED = 1000, 32  # files that are looked for beside one that was named


def gather(
    files: Sequence[Location], taken: set[Location], spell: Spelling | None = None
) -> Iterator[FileGroup | None]:
    """Gives for each file the checkpoint that it starts, if any.

    `taken` holds the files that belong to an earlier checkpoint, and gains those of shards and indexes. `spell` is
    given if the files were named one by one, and gives the spelling by which each is known.
    """
    indexes, shards, claimed = list[Location](), list[Location](), defaultdict(list)
    of_keras = defaultdict(list)
    for file in files:
        name = file.name
        if folder_format := folder_format_of(name):
            claimed[file.parent, folder_format].append(name)
        elif is_index_name(name):
            indexes.append(file)
        elif split_of(name):
            shards.append(file)
        elif stem := keras_stem_of(name):
            of_keras[file.parent, stem].append(file)
    stems = {stem_of(file.name) for file in (*indexes, *shards)}
    singles = (file for file in files if stem_of(file.name) in stems and not split_of(file.name)) if stems else ()
    unsharded = [file for file in singles if not is_index_name(file.name) and not folder_format_of(file.name)]
    grouper = _ShardGrouper([*unsharded, *shards], set(files) if spell else set(), taken, spell or (lambda file: file))
    owners = {file: group for group in grouper.groups(indexes) for file in (group.location, *group.files)}
    for (folder, folder_format), names in claimed.items():
        if claim := folder_format.claim(Neighbours(folder / names[0]), names):
            owners |= dict.fromkeys((folder / name for name in names), _claimed(folder, claim))
    for (folder, stem), own in of_keras.items():
        from tensorcheck.checkpoints.keras import group_of

        if joined := group_of(folder, stem, own, were_named=spell is not None):
            owners |= dict.fromkeys((joined.location, *joined.files), joined)
    given: set[int] = set()  # by identity, since the checkpoints of two formats may both go by their folder
    for file in files:
        if group := owners.get(file):
            yield None if id(group) in given else group
            given.add(id(group))
        else:
            yield None if file in taken else FileGroup(file, (file,))


def _claimed(folder: Location, claim: Claim) -> FileGroup:
    location = folder / claim.label if claim.label else (folder / "").folder
    findings = tuple(finding_for(flaw, location.path) for flaw in claim.flaws)
    gaps = tuple(NotChecked(path=location.path, reason=reason, blocking=True) for reason in claim.gaps)
    files = (folder / claim.entry,) if claim.entry else ()
    return FileGroup(location, files, findings=findings, not_checked=gaps, claim=claim)


class _ShardSet:
    """The shards of one split by their numbers, or a file that is no shard."""

    def __init__(self, folder: Location, split: ShardSplit | None, files: dict[int, Location]) -> None:
        self.folder, self.split, self.files = folder, split, files
        self.location = folder / f"{split.before}*{split.after}" if split else files[0]
        self.family = folder, stem_of(next(iter(files.values())).name)

    @property
    def numbers(self) -> range:
        """The numbers that its shards should have. Some tools count from 0."""
        first = 0 if 0 in self.files else 1
        return range(first, first + self.split.shards) if self.split else range(0)

    @property
    def count_lacking(self) -> int:
        return len(self.numbers) - sum(number in self.numbers for number in self.files)

    def lacking(self) -> Iterator[Location]:
        if split := self.split:
            digits = min(len(file.name) for file in self.files.values()) - len(split.before + split.after)
            numbers = (number for number in self.numbers if number not in self.files)
            yield from (self.folder / f"{split.before}{number:0{digits}}{split.after}" for number in numbers)


def _shard_sets(files: Iterable[Location]) -> list[_ShardSet]:
    members: dict[tuple[Location, ShardSplit | str], dict[int, Location]] = defaultdict(dict)
    for file in files:
        split, number = split_of(file.name) or (None, 0)
        members[file.parent, split or file.name][number] = file
    return [
        _ShardSet(folder, key if isinstance(key, ShardSplit) else None, own) for (folder, key), own in members.items()
    ]


class _ShardGrouper:
    """Gives each index the shards that it names, and then makes a checkpoint of each set of shards that is left."""

    def __init__(self, files: list[Location], named: set[Location], taken: set[Location], spell: Spelling) -> None:
        self.sets, self.named, self.taken, self.spell = _shard_sets(files), named, taken, spell
        self.families: dict[tuple[Location, str], list[_ShardSet]] = defaultdict(list)
        for shards in self.sets:
            self.families[shards.family].append(shards)

    def groups(self, indexes: Iterable[Location]) -> Iterator[FileGroup]:
        indexed = chain.from_iterable(map(self._of_an_index, indexes))
        for group in chain(indexed, map(self._without_an_index, self.sets)):
            fresh = set(group.files) if group.index else set(group.files) - self.taken  # two indexes may share a file
            self.taken.update(fresh)
            if fresh or group.index:
                yield replace(group, files=tuple(sorted(fresh, key=lambda file: file.path)))

    def _of_an_index(self, location: Location) -> Iterator[FileGroup]:
        path, family = location.path, self.families[location.parent, stem_of(location.name)]
        unusable = FileGroup(location, tuple(family[0].files.values()) if family else (), Index(path, {}))
        try:
            index = _read_index(location, self.spell)
        except ReadError as error:
            yield replace(unusable, not_checked=(NotChecked(path=path, reason=str(error), blocking=True),))
            return
        except ValueError as error:
            yield replace(unusable, findings=(INDEX_MISMATCH.finding(f"The index {error}", path),))
            return
        wanted = set(map(location.at, index.listed))
        present = {file for file in wanted if file.exists()}
        others = [shards for shards in family if wanted.isdisjoint(shards.files.values())]
        whole = next((shards for shards in others if not shards.count_lacking), None)
        if whole and present != wanted:
            problem = f"The index names {names_of(wanted)}, but the weights are in {whole.location.name}"
            finding = STALE_INDEX.finding(problem, path)
            if not present and saves.PREFERRED_TO_AN_INDEX.fullmatch(whole.location.name):
                finding = STALE_INDEX.finding(problem, path, severity="warning", advice=PASSED_OVER)
            yield replace(unusable, files=tuple(whole.files.values()), findings=(finding,))
        else:
            unnamed = {file for shards in _shard_sets(wanted) for file in islice(shards.lacking(), len(wanted))}
            present |= {file for file in unnamed if file.exists()}
            present |= {file for shards in family if shards not in others for file in shards.files.values()}
            absent = (wanted | unnamed) - present
            missing = missing_shards(path, len(absent), absent, len(present), is_needed=not wanted <= present)
            yield FileGroup(location, tuple(present), index, (*missing, *_shadows(path, family, present)))
        for shards in family:
            if shards.split and self.taken.isdisjoint(shards.files.values()):
                problem = f"{counted(len(shards.files), 'shard')} from another set of shards than {location.name}"
                finding = STRAY_SHARDS.finding(problem, shards.location.path)
                yield FileGroup(shards.location, tuple(shards.files.values()), findings=(finding,))

    def _without_an_index(self, shards: _ShardSet) -> FileGroup:
        """Groups shards by name. Those named one by one may be meant as a part, but GGUF's first means them all."""
        is_a_part = self.named.issuperset(shards.files.values())
        if is_a_part and list(shards.files) == [1] and shards.location.name.lower().endswith(".gguf"):
            others = enumerate(islice(shards.lacking(), MAX_SPLITS), 2)
            shards.files |= {number: file for number, file in others if file.exists()}
            is_a_part = False
        files, count = tuple(shards.files.values()), shards.count_lacking
        location = shards.location if len(files) > 1 else files[0]
        if not count or not self.taken.isdisjoint(files):
            findings = self._lack_of_an_index(shards, location.path) if shards.split else ()
            return FileGroup(location, files, findings=findings)
        if is_a_part and (len(files) == 1 or all(file.exists() for file in shards.lacking())):
            reason = f"the other shards: this is {len(files):,} of {len(files) + count:,}"
            absent = [file for file in shards.lacking() if not file.exists()] if count <= MAX_TRIED else []
            findings = missing_shards(
                location.path, len(absent), absent, len(shards.numbers) - len(absent), is_needed=False
            )
            gap = NotChecked(path=location.path, reason=reason, blocking=False)
            return FileGroup(location, files, findings=findings, not_checked=(gap,))
        findings = missing_shards(shards.location.path, count, islice(shards.lacking(), 3), len(files))
        return FileGroup(shards.location, files, findings=findings)

    def _lack_of_an_index(self, shards: _ShardSet, path: str) -> tuple[Finding, ...]:
        """Judges a whole set of shards. Their index may be there, and not have been named."""
        folder, stem = shards.family
        suffix = os.path.splitext(shards.location.name)[1].lower()
        indexes = index_names(stem, suffix)
        shadows = _shadows(path, self.families[shards.family], shards.files.values())
        is_loaded = saves.USUAL_STEM.fullmatch(os.path.splitext(stem)[0]) and suffix in (".safetensors", ".bin")
        if not is_loaded or any((folder / index).exists() for index in indexes):
            return shadows
        is_needed = not shadows and (folder / saves.CONFIG).exists()
        problem = f"There is no {indexes[-1]} for {counted(len(shards.files), 'shard')}"
        return *shadows, MISSING_INDEX.finding(problem, path, severity=None if is_needed else "note")


def _read_index(location: Location, spell: Spelling) -> Index:
    data = location.read(MAX_INDEX_BYTES, "bytes in an index")
    listed_in, total_size = parse_index(data)
    for name in sorted(listed_in):
        if os.path.basename(name) in ("", os.curdir) or not name.isprintable():
            raise ValueError(f"names {name!r}, which is not the name of a file")
        if not stays_inside(posixpath.normpath(slashed(name))):
            raise ValueError(f"names {name!r}, which leads out of its folder")
    names = defaultdict[str, list[str]](list)
    for name, tensors in listed_in.items():
        names[spell(location.parent / posixpath.normpath(slashed(name))).path] += tensors
    listed = {home: json.dumps(tensors) for home, tensors in names.items()}
    return Index(location.path, listed, total_size, odd_encoding(data))


def _shadows(path: str, family: Iterable[_ShardSet], shards: Collection[Location]) -> tuple[Finding, ...]:
    """Finds the unsharded files that a loader would prefer to the shards."""
    suffixes = {os.path.splitext(shard.name)[1] for shard in shards if split_of(shard.name)} - {".gguf"}
    singles = (other.location.name for other in family if not other.split and other.location not in shards)
    names = (name for name in singles if os.path.splitext(name)[1] in suffixes)
    return tuple(
        SHADOWED_WEIGHTS.finding(f"{name} lies beside these shards, and is loaded instead of them", path)
        for name in names
    )
