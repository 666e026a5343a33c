"""The first stage: from the paths that a user names to the files of checkpoints, and to the files that are not read.

It goes one folder at a time, so that a store may be of any size.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.identify import Tier, is_of_safetensors
from tensorcheck.checkpoints.names.saves import SAVE_FOLDER, TEMPORARY, USUAL_STEM
from tensorcheck.checkpoints.names.seals import subject_of
from tensorcheck.checkpoints.names.shards import is_index_name, split_of, stem_of
from tensorcheck.checkpoints.ranks import SERVED
from tensorcheck.checkpoints.select import PathTest, left_out, path_matcher
from tensorcheck.checkpoints.shards import gather
from tensorcheck.checkpoints.survey import SurveyedFolder, manifests_in, survey
from tensorcheck.checkpoints.walk import Folder, is_passed_over, walk
from tensorcheck.errors import ReadError
from tensorcheck.formats.registry import is_checkpoint_name
from tensorcheck.paths import is_url
from tensorcheck.records import NotChecked, Role
from tensorcheck.rules.catalog import finding_for
from tensorcheck.storage.location import Location, locate

MAX_COMPARED = 100  # checkpoints of a folder, in search of the one to which its training state belongs
NO_WEIGHTS = "no .safetensors files in this folder, and no weights in another format that is read"


class Inventory(NamedTuple):
    """Accounts for the files of one folder, or for a file that was named. Any that is not here holds no tensors."""

    groups: Iterable[FileGroup]
    not_checked: Sequence[NotChecked] = ()
    folder: Folder | None = None
    named_archive: Location | None = None  # whose folders follow


def find(paths: Iterable[str], skip_files: Sequence[str] = (), only_weights: bool = False) -> Iterator[Inventory]:
    """Searches each file, index, folder or URL. Use up an inventory before asking for the next.

    With `only_weights`, an archive that has another role is listed, and not opened.
    """
    named = [location.at(subject_of(location.path)) for location in map(locate, paths)]
    search = _Search(named, path_matcher(skip_files), only_weights)
    for location in search.named:
        yield from search.at(location)


def groups_of(inventories: Iterable[Inventory], gaps: list[NotChecked]) -> Iterator[FileGroup]:
    """Gives the groups, and adds to `gaps` what is not read."""
    for inventory in inventories:
        yield from inventory.groups
        gaps += inventory.not_checked


def find_weights(paths: Iterable[str]) -> tuple[list[FileGroup], list[NotChecked]]:
    """Gives the groups of weights, and lists as not checked the copies, data and training state beside them."""
    groups, gaps = list[FileGroup](), list[NotChecked]()
    for group in groups_of(find(paths, only_weights=True), gaps):
        if group.role is Role.WEIGHTS:
            groups.append(replace(group, state=()))
        gaps += (not_weights(part) for part in group.with_state if part.role is not Role.WEIGHTS)
    return groups, gaps


def likely_files(paths: Iterable[str], skip_files: Sequence[str]) -> Iterator[str]:
    """Lists the local files that will most likely be read, by their names and indexes, to tell the size of a job."""
    seen, leaves_out = set[Hashable](), path_matcher(skip_files)
    for top in (locate(path) for path in dict.fromkeys(paths) if not is_url(path)):
        if not top.is_folder():
            yield top.path
            continue
        for folder in (folder for folder in walk(top, seen) if isinstance(folder, Folder)):
            names = [name for name in folder.names if is_checkpoint_name(name) or is_index_name(name)]
            files = folder.location.children(names)
            if sum(map(is_index_name, names)) > 1:  # which may share a file
                files = [file for group in gather(files, set()) if group for file in group.files]
            if manifests := manifests_in(folder):
                files = [file for group in _models_of(folder.location.children(manifests)) for file in group.files]
            yield from (file.path for file in files if not is_index_name(file.name) and not leaves_out(file.path))


def top_of(named: Location, groups: Iterable[FileGroup]) -> Location:
    """Gives the folder from which the parts of a model are named. An archive counts as one."""
    inside = (named / "").path
    return named if any((group.folder / "").path.startswith(inside) for group in groups) else named.parent


def not_weights(group: FileGroup) -> NotChecked:
    return NotChecked(path=group.path, reason="not the model's own weights", blocking=False)


def without_skipped(group: FileGroup, leaves_out: PathTest, gaps: list[NotChecked]) -> list[FileGroup]:
    """Gives what is left of a group, which may be only its training state."""
    state = tuple(kept for part in group.state for kept in without_skipped(part, leaves_out, gaps))
    files = tuple(file for file in group.files if not leaves_out(file.path))
    skipped = [left_out(file.path) for file in group.files if file not in files]
    if skipped and not files and not group.findings:
        gaps += skipped
        return list(state)
    if not skipped and not group.state:
        return [group]
    return [replace(group, files=files, state=state, not_checked=(*group.not_checked, *skipped))]


def _models_of(manifests: Sequence[Location], was_named: bool = False) -> list[FileGroup]:
    if not manifests:
        return []
    from tensorcheck.checkpoints.ollama import models_of

    return [group for manifest in manifests for group in models_of(manifest, was_named)]


def _in_the_role(group: FileGroup, role: Role) -> FileGroup:
    """Gives an archive's weights its own role. Those that cannot be read then no longer make the job incomplete."""
    if role is Role.WEIGHTS or group.role is not Role.WEIGHTS:
        return group
    gaps = group.not_checked if group.files else tuple(replace(gap, blocking=False) for gap in group.not_checked)
    return replace(group, role=role, not_checked=gaps)


class _Search:
    """Gives each file once, however many of the named paths lead to it. Call `at` with each of those, in order."""

    def __init__(self, named: Sequence[Location], leaves_out: PathTest, only_weights: bool) -> None:
        self.leaves_out, self.only_weights, self.named = leaves_out, only_weights, list(named)
        self.seen: set[Hashable] = set()  # folders
        self.taken: set[Location] = set()  # files that an earlier index or set of shards has
        self.real = cache(Location.real)
        self.spellings: dict[Location, Location] = {}  # of each real folder, as it was first met
        self.tops: set[Location] = set()
        self.unreachable: dict[Location, ReadError] = {}  # which may be files or folders
        self.wholes: dict[Location, Callable[[Location], Iterable[Inventory]]] = {}  # files that stand for others
        for place, location in enumerate(named):
            try:
                self.named[place] = self.sort_out(location)
            except ReadError as error:
                self.unreachable[location] = error
        self.real_tops = set(map(self.real, self.tops))
        others = self.tops | self.unreachable.keys() | self.wholes.keys()
        files = (file for file in self.named if file not in others)
        self.waiting = dict.fromkeys(self.spell(file) for file in files if not self.is_found_by_a_search(file))
        self.named_in: defaultdict[Location, set[str]] = defaultdict(set)  # by their real folders
        for file in self.waiting if self.tops else ():
            self.named_in[self.real(file.parent)].add(file.name)
        self.groups_of_named = gather(list(self.waiting), self.taken, self.spell)

    def sort_out(self, location: Location) -> Location:
        """Notes whether a named path is a folder, an archive or a manifest. Gives the location that it stands for."""
        if location.is_folder():
            self.tops.add(location)
        elif not is_checkpoint_name(location.name) or (location.is_local and not location.exists()):
            from tensorcheck.checkpoints import named

            if (meant := named.resolve(location)) != location:
                return self.sort_out(meant)
            if named.is_manifest(location):
                self.wholes[location] = lambda manifest: [Inventory(_models_of([manifest], was_named=True))]
            elif named.is_archive(location):
                self.wholes[location] = partial(self.inside, was_named=True)
        return location

    def at(self, location: Location) -> Iterator[Inventory]:
        if error := self.unreachable.get(location):
            yield Inventory((), [NotChecked(path=location.path, reason=str(error), blocking=True)])
        elif location in self.tops:
            yield from self.below(location)
        elif location in self.wholes:
            yield from self.wholes[location](location)
        elif (file := self.spell(location)) in self.waiting:
            del self.waiting[file]
            group, gaps = next(self.groups_of_named), list[NotChecked]()
            kept = without_skipped(replace(group, was_named=True), self.leaves_out, gaps) if group else ()
            yield Inventory(kept, gaps)

    def inside(self, file: Location, role: Role = Role.WEIGHTS, was_named: bool = False) -> Iterator[Inventory]:
        """Searches an archive as a folder. The weights in it take its role."""
        from tensorcheck.checkpoints.archive import identity_of, open_archive

        if identity_of(file) in self.seen:
            return
        if self.leaves_out(file.path):
            yield Inventory((), [left_out(file.path)])
            return
        if self.only_weights and role is not Role.WEIGHTS:
            yield Inventory((), [not_weights(FileGroup(file))])
            return
        try:
            archive = open_archive(file)
        except ReadError as error:
            yield Inventory((), [NotChecked(path=file.path, reason=str(error), blocking=True)])
            return
        top, findings = Location(archive, file.path), tuple(finding_for(flaw, file.path) for flaw in archive.flaws)
        damage = [FileGroup(top, findings=findings, role=role)] if findings else []
        yield Inventory(damage, archive.gaps, named_archive=file if was_named else None)
        for inventory in self.below(top, may_be_barren=bool(findings) or role is not Role.WEIGHTS):
            yield inventory._replace(groups=(_in_the_role(group, role) for group in inventory.groups))

    def below(self, top: Location, may_be_barren: bool = False) -> Iterator[Inventory]:
        is_barren = not may_be_barren
        for folder in survey(top, self.seen, self.is_met_elsewhere):
            if isinstance(folder, NotChecked):
                is_barren = False
                yield Inventory((), [folder])
                continue
            lacking, gaps = folder.what_is_lacking(self.leaves_out)
            is_barren &= not lacking and not folder.has_any_weights
            models = _models_of(folder.location.children(folder.manifests))
            groups = chain(self.groups_in(folder, gaps), models, lacking)
            kept = (part for group in groups for part in without_skipped(group, self.leaves_out, gaps))
            yield Inventory(kept, gaps, folder.folder)
            for name in (name for name, tier in folder.readable.items() if tier is Tier.ARCHIVE):
                yield from self.inside(folder.location / name, folder.roles[name])
        again = survey(top, set(), lambda name, target: False)  # since an earlier search may have taken what it holds
        if is_barren and not any(isinstance(folder, NotChecked) or folder.has_any_weights for folder in again):
            reason = NO_WEIGHTS if top.storage.within is None else "the archive holds no weights that can be read"
            yield Inventory((), [NotChecked(path=top.path, reason=reason, blocking=True)])

    def groups_in(self, folder: SurveyedFolder, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        """Gives a folder's checkpoints.

        The only weights here, or the only ones with a usual name, take the training state that lies beside them. They
        go by the folder's name if they are alone, and have a usual name or lie at the top of an archive.
        """
        others = list(self.others_in(folder))
        found = chain(self.safetensors_in(folder, gaps), (group for group in others if group.role is Role.WEIGHTS))
        weights = list(islice(found, MAX_COMPARED))
        rest = [group for group in others if group.role is not Role.WEIGHTS]
        usual = [group for group in weights if group.claim or USUAL_STEM.fullmatch(stem_of(group.location.name))]
        is_an_archive = folder.location.storage.within and not folder.ancestors
        if len(weights) == 1 and (usual or is_an_archive) and not (weights[0].claim and not weights[0].claim.label):
            weights = usual = [replace(weights[0], location=weights[0].location.folder)]
        owners = usual or weights
        if len(owners) == 1 and rest:
            state = tuple(group for group in rest if group.role is Role.STATE)
            weights = [replace(group, state=state) if group is owners[0] else group for group in weights]
            rest = [group for group in rest if group.role is not Role.STATE]
        yield from chain(weights, found, rest)
        if self.taken:
            self.taken.difference_update(folder.location / name for name in (*folder.safetensors, *folder.readable))

    def safetensors_in(self, folder: SurveyedFolder, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        names = folder.safetensors
        if any(map(SERVED.fullmatch, names)) and not any(map(split_of, names)):
            reason = "an index that was copied beside the files of ranks, and does not describe them"
            indexes = (folder.location / name for name in names if is_index_name(name))
            gaps += (NotChecked(path=index.path, reason=reason, blocking=False) for index in indexes)
            names = [name for name in names if not is_index_name(name)]
        return filter(None, gather(folder.location.children(names), self.taken))

    def others_in(self, folder: SurveyedFolder) -> Iterator[FileGroup]:
        named = self.named_in.get(self.real(folder.location), ()) if self.named_in else ()
        names = [name for name, tier in folder.readable.items() if name not in named and tier is not Tier.ARCHIVE]
        has_neighbours = len(folder.safetensors) + len(folder.readable) > 1
        for name, group in zip(names, gather(folder.location.children(names), self.taken), strict=True):
            role = folder.roles[name]
            # An index alone is that of weights which were not downloaded, since they are there in another format.
            if group and not (group.index and role is Role.COPY and not group.files):
                yield replace(group, role=role, has_neighbours=has_neighbours)

    def is_met_elsewhere(self, name: str, target: str | None) -> bool:
        """Whether a link leads to a folder that is searched under its own name, as `best` to `checkpoint-200`."""
        return target is not None and not SAVE_FOLDER.fullmatch(name) and self.is_searched(locate(target))

    def is_found_by_a_search(self, file: Location) -> bool:
        is_below_a_top = bool(self.tops) and is_of_safetensors(file.name) and self.is_searched(self.real(file.parent))
        return is_below_a_top and not TEMPORARY.fullmatch(file.name) and file.exists()

    def is_searched(self, real: Location) -> bool:
        while real not in self.real_tops:
            if not real.name or is_passed_over(real):
                return False
            real = real.parent
        return True

    def spell(self, file: Location) -> Location:
        """Spells each folder as it was first met, so that one file has one path."""
        first = self.spellings.setdefault(self.real(file.parent), file.parent)
        return file if first == file.parent else first / file.name
