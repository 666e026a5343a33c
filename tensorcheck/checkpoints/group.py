"""Groups files into checkpoints, by their names and their indexes."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice
from typing import Any

from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.ranks import PIECES, is_rank_name
from tensorcheck.checkpoints.names.shards import Split, index_names, is_index_name, split_of, stem_of
from tensorcheck.errors import ReadError
from tensorcheck.formats.documents import odd_encoding
from tensorcheck.formats.index import parse_index
from tensorcheck.formats.limits import MAX_INDEX_BYTES, beyond
from tensorcheck.formats.registry import format_named
from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Index, NotChecked
from tensorcheck.rules.shards import (
    INDEX_MISMATCH,
    MISSING_INDEX,
    MISSING_SHARD,
    SHADOWED_WEIGHTS,
    STALE_INDEX,
    STRAY_SHARDS,
)
from tensorcheck.storage.base import Storage
from tensorcheck.words import counted, listed

Spelling = Callable[[str], str]

_DISTRIBUTED = regex("|".join(names.pattern for names in (PIECES, saves.METADATA, saves.RANK_DATA)))
MAX_SPLITS, MAX_TRIED = 1000, 32  # files that are looked for beside one that was named
ONLY_NUMBERED = (
    "Only the file names count them. If this is meant to be a whole model, check that it has all its layers."
)
NO_METADATA = "The save has no .metadata, which is written last and without which it cannot be loaded"


class Role(Enum):
    """What a checkpoint is for. What was named, and all safetensors, are taken for weights."""

    WEIGHTS = auto()
    COPY = auto()  # of weights that are there in a format with a better claim
    STATE = auto()  # of training
    DATA = auto()


@dataclass(frozen=True, slots=True)
class FileGroup:
    """The files of a checkpoint. `path` is their folder, or else the index, the one file or a glob of shards."""

    storage: Storage
    path: str
    files: tuple[str, ...] = ()  # that are there
    index: Index | None = None
    findings: tuple[Finding, ...] = ()  # that need no header
    not_checked: tuple[NotChecked, ...] = ()
    role: Role = Role.WEIGHTS
    state: tuple["FileGroup", ...] = ()  # the optimizer's and the like, which was saved with it
    was_found: bool = False  # by a search, so that it cannot be meant as a part
    was_named: bool = False  # by one of its files, so that no search has looked at its folder

    @property
    def is_joined(self) -> bool:
        """Whether its files hold pieces of the same tensors."""
        return bool(self.files and PIECES.fullmatch(os.path.basename(self.files[0]))) and self.path != self.files[0]

    @property
    def is_of_one_rank(self) -> bool:
        return len(self.files) == 1 and is_rank_name(self.files[0]) and not self.is_joined

    @property
    def place(self) -> tuple[str, str]:
        """Its folder and its stem, such as `model` or `model.fp16`."""
        folder, name = os.path.split(self.files[0] if self.files else os.path.join(self.path, "model"))
        stem = "model" if self.is_joined or saves.METADATA.fullmatch(name) else stem_of(name)
        return folder, os.path.splitext(stem)[0] if format_named(stem) else stem

    @property
    def is_training_state(self) -> bool:
        return saves.is_training_state(self.place[1])


def gather(
    storage: Storage, folder: str, names: Sequence[str], taken: set[str], spell: Spelling
) -> Iterator[FileGroup | None]:
    """Gives for each name the checkpoint that it starts, if any. Without a folder, the paths were named one by one.

    `taken` holds the files that belong to an earlier checkpoint, and gains those of shards and indexes.
    """
    indexes = [os.path.join(folder, name) for name in names if is_index_name(os.path.basename(name))]
    firsts = (name for name in map(os.path.basename, names) if "1-of-" in name and split_of(name))
    stems = {stem_of(name) for name in chain(map(os.path.basename, indexes), firsts)}
    related = [os.path.join(folder, name) for name in names if _is_related(os.path.basename(name), stems)]
    grouping = _Grouping(storage, related, set() if folder else set(names), taken, spell)
    for index in indexes:
        grouping.follow(index)
    for one in grouping.splits:
        grouping.take(one)
    for home, files in _distributed(os.path.join(folder, name) for name in names).items():
        grouping.take_distributed(home, files)
    owners = {path: checkpoint for checkpoint in grouping.checkpoints for path in (checkpoint.path, *checkpoint.files)}
    owners |= grouping.owners
    given: set[str] = set()
    for path in (os.path.join(folder, name) for name in names):
        if checkpoint := owners.get(path):
            yield None if checkpoint.path in given else checkpoint
            given.add(checkpoint.path)
        else:
            yield None if path in taken else FileGroup(storage, path, (path,))


def _distributed(paths: Iterable[str]) -> dict[tuple[str, bool], list[str]]:
    """Sorts the files of `torch.distributed.checkpoint` by their folder, and by whether they are safetensors."""
    saved = defaultdict(list)
    for path in paths:
        folder, name = os.path.split(path)
        if _DISTRIBUTED.fullmatch(name):
            saved[folder, name.endswith(".safetensors")].append(path)
    return saved


def _is_related(name: str, stems: set[str]) -> bool:
    """Most files of a large folder stand alone, and need not be kept in mind."""
    return bool(split_of(name)) or (bool(stems) and not is_index_name(name) and stem_of(name) in stems)


class _Shards:
    """The shards of one split, or a file that is no shard."""

    def __init__(self, folder: str, split: Split | None, files: dict[int, str]) -> None:
        self.folder, self.split, self.files = folder, split, files
        self.path = os.path.join(folder, f"{split.before}*{split.after}") if split else files[0]
        self.family = folder, stem_of(os.path.basename(next(iter(files.values()))))

    def find_the_others(self, storage: Storage) -> None:
        self.files |= {n: path for n, path in enumerate(islice(self.lacks()[1], MAX_SPLITS), 2) if storage.exists(path)}

    def lacks(self) -> tuple[int, Iterator[str]]:
        """Counts and names the shards that it lacks. Some tools count from 0, and leave the last number unused."""
        if not (split := self.split):
            return 0, iter(())
        numbers = range(split.shards) if 0 in self.files else range(1, split.shards + 1)
        digits = min(map(len, self.files.values())) - len(self.path) + len("*")
        before = os.path.join(self.folder, split.before)
        lacking = (f"{before}{number:0{digits}}{split.after}" for number in numbers if number not in self.files)
        return len(numbers) - sum(n in numbers for n in self.files), lacking


def _splits(files: Iterable[str]) -> list[_Shards]:
    members: dict[tuple[str, Split | str], dict[int, str]] = defaultdict(dict)
    for path in files:
        folder, name = os.path.split(path)
        split, number = split_of(name) or (None, 0)
        members[folder, split or name][number] = path
    return [_Shards(folder, key if isinstance(key, Split) else None, files) for (folder, key), files in members.items()]


class _Grouping:
    def __init__(self, storage: Storage, files: list[str], named: set[str], taken: set[str], spell: Spelling) -> None:
        self.storage, self.splits, self.named, self.taken, self.spell = storage, _splits(files), named, taken, spell
        self.families: dict[tuple[str, str], list[_Shards]] = defaultdict(list)
        for group in self.splits:
            self.families[group.family].append(group)
        self.checkpoints: list[FileGroup] = []
        self.owners: dict[str, FileGroup] = {}  # of files that are read by way of another

    def follow(self, index: str) -> None:
        folder, name = os.path.split(index)
        family = self.families[folder, stem_of(name)]
        try:
            read = _read_index(self.storage, index, self.spell)
        except ReadError as error:
            gap = NotChecked(path=index, reason=str(error), blocking=True)
            self.add(index, family[0].files.values() if family else (), [], Index(index, {}), gap)
            return
        except ValueError as error:
            finding = INDEX_MISMATCH.finding(f"The index {error}", index)
            self.add(index, family[0].files.values() if family else (), [finding], Index(index, {}))
            return
        wanted = set(read.listed)
        present = {path for path in wanted if self.storage.exists(path)}
        others = [group for group in family if wanted.isdisjoint(group.files.values())]
        if present != wanted and (whole := next((group for group in others if not group.lacks()[0]), None)):
            problem = f"The index names {_names(sorted(wanted))}, but the weights are in {os.path.basename(whole.path)}"
            self.add(index, whole.files.values(), [STALE_INDEX.finding(problem, index)], Index(index, {}))
        else:
            unnamed = {path for group in _splits(wanted) for path in islice(group.lacks()[1], len(wanted))}
            present |= {path for path in unnamed if self.storage.exists(path)}
            present |= {path for group in family if group not in others for path in group.files.values()}
            absent = sorted((wanted | unnamed) - present)
            findings = _missing(index, len(absent), absent, len(present), is_needed=not wanted <= present)
            self.add(index, present, findings + _shadows(index, family, present), read)
        for group in family:
            if group.split and self.taken.isdisjoint(group.files.values()):
                problem = f"{counted(len(group.files), 'shard')} from another set of shards than {name}"
                self.add(group.path, group.files.values(), [STRAY_SHARDS.finding(problem, group.path)])

    def take(self, group: _Shards) -> None:
        """Adds the files that no index has claimed. Shards that were named one by one may be meant as a part."""
        if list(group.files) == [1] and group.files[1] in self.named and group.path.lower().endswith(".gguf"):
            group.find_the_others(self.storage)  # llama.cpp is given the first split, and means them all
            self.named.discard(group.files[1])
        files, (count, lacking) = list(group.files.values()), group.lacks()
        if not self.taken.isdisjoint(files) or not count:
            path = group.path if len(files) > 1 else files[0]
            self.add(path, files, self.without_an_index(group, path) if group.split else [])
        elif (
            group.split and self.named.issuperset(files) and (len(files) == 1 or all(map(self.storage.exists, lacking)))
        ):
            path = group.path if len(files) > 1 else files[0]
            reason = f"the other shards: this is {len(files):,} of {len(files) + count:,}"
            absent = [other for other in islice(group.lacks()[1], MAX_TRIED) if not self.storage.exists(other)]
            findings = _missing(path, len(absent), absent, group.split.shards - len(absent), is_needed=False)
            self.add(
                path,
                files,
                findings if count <= MAX_TRIED else [],
                gap=NotChecked(path=path, reason=reason, blocking=False),
            )
        else:
            self.add(group.path, files, _missing(group.path, count, group.lacks()[1], len(files)))

    def without_an_index(self, group: _Shards, path: str) -> list[Finding]:
        """Judges a whole set of shards. Their index may be there, and not have been named."""
        folder, stem = group.family
        name, suffix = os.path.splitext(stem)[0], os.path.splitext(group.path)[1].lower()
        indexes = index_names(stem, suffix)
        findings = _shadows(path, self.families[group.family], group.files.values())
        is_loaded = saves.USUAL_STEM.fullmatch(name) and suffix in (".safetensors", ".bin")
        if is_loaded and not any(self.storage.exists(os.path.join(folder, index)) for index in indexes):
            is_needed = not findings and self.storage.exists(os.path.join(folder, saves.CONFIG))
            problem = f"There is no {indexes[-1]} for {counted(len(group.files), 'shard')}"
            findings.append(MISSING_INDEX.finding(problem, path, severity=None if is_needed else "note"))
        return findings

    def take_distributed(self, home: tuple[str, bool], files: list[str]) -> None:
        folder, is_safetensors = home
        if is_safetensors:
            is_alone = len(files) == 1 and files[0] in self.named
            self.add(files[0] if is_alone else os.path.join(folder, "shard-*.safetensors"), files, [])
            return
        own = [path for path in files if saves.METADATA.fullmatch(os.path.basename(path))]
        usual = (os.path.join(folder, name) for name in (".metadata", "__0.metadata"))
        metadata = next(filter(self.storage.exists, chain(usual, own)), None)
        path = folder or os.curdir
        findings = () if metadata else (MISSING_SHARD.finding(NO_METADATA, path),)
        self.owners |= dict.fromkeys(
            files, FileGroup(self.storage, path, (metadata,) if metadata else (), None, findings)
        )

    def add(
        self,
        path: str,
        files: Iterable[str],
        findings: list[Finding],
        index: Index | None = None,
        gap: NotChecked | None = None,
    ) -> None:
        fresh = sorted(set(files) if index else set(files) - self.taken)  # two indexes may share a file
        self.taken.update(fresh)
        if fresh or index:
            self.checkpoints.append(
                FileGroup(self.storage, path, tuple(fresh), index, tuple(findings), (gap,) if gap else ())
            )


def _read_index(storage: Storage, path: str, spell: Spelling) -> Index:
    with storage.open(path) as file:
        if file.size > MAX_INDEX_BYTES:
            raise beyond(MAX_INDEX_BYTES, "bytes in an index")
        listed_in, total_size = parse_index(data := file.read(0, file.size))
    for name in sorted(listed_in):
        if os.path.basename(name) in ("", os.curdir) or not name.isprintable():
            raise ValueError(f"names {name!r}, which is not the name of a file")
        if os.path.isabs(name) or os.pardir in name.split(os.sep):
            raise ValueError(f"names {name!r}, which leads out of its folder")
    names = defaultdict[str, list[str]](list)
    for name, tensors in listed_in.items():
        names[spell(os.path.join(os.path.dirname(path), os.path.normpath(name)))] += tensors
    return Index(path, {home: json.dumps(tensors) for home, tensors in names.items()}, total_size, odd_encoding(data))


def _missing(path: str, count: int, absent: Iterable[str], present: int, is_needed: bool = True) -> list[Finding]:
    problem = f"{count:,} of {counted(count + present, 'shard')} {'is' if count == 1 else 'are'} missing"
    problem += f": {_names(list(islice(absent, 3)), count)}"
    options: dict[str, Any] = {} if is_needed else {"severity": "note", "advice": ONLY_NUMBERED}
    return [MISSING_SHARD.finding(problem, path, **options)] if count else []


def _shadows(path: str, family: Iterable[_Shards], shards: Collection[str]) -> list[Finding]:
    suffixes = {os.path.splitext(shard)[1] for shard in shards if split_of(os.path.basename(shard))} - {".gguf"}
    singles = (group.path for group in family if not group.split and group.path not in shards)
    names = (os.path.basename(single) for single in singles if os.path.splitext(single)[1] in suffixes)
    return [
        SHADOWED_WEIGHTS.finding(f"{name} lies beside these shards, and is loaded instead of them", path)
        for name in names
    ]


def _names(paths: list[str], count: int | None = None) -> str:
    return listed([os.path.basename(path) for path in paths], count)
