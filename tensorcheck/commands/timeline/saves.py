"""Sorts the checkpoints in a run's folder into saves, by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tensorcheck.checkpoints.find import find, groups_of, not_weights
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names import saves as names
from tensorcheck.checkpoints.names.series import Place, Position, places_of
from tensorcheck.checkpoints.names.steps import Unit, moment_of, parse, role_of
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.paths import below, join, slashed
from tensorcheck.records import NotChecked, Role
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.storage.location import Location, locate
from tensorcheck.words import listed, natural

# A change of precision ends the scaler's file, and one of the number of GPUs changes how many generators there are.
_OPTIONAL, _OF_ANY_NUMBER = re.compile(r"(.*/)?scaler"), re.compile(r"(.*/)?(rng_state|random_states)")
_LOADED_BY_NAME = names.CONFIG, names.ADAPTER_CONFIG

_Named = tuple[str, FileGroup]  # a checkpoint, and the way to it from the run's folder


class SavePart(NamedTuple):
    """A checkpoint of a save. Its role, such as `unet`, tells its tensors from those of the same name in another."""

    role: str
    group: FileGroup
    name: str  # the way to it from the run's folder

    @property
    def is_state(self) -> bool:
        """Whether it is training state, which for DeepSpeed includes each rank's copy of the weights."""
        is_of_a_rank = self.group.role is Role.COPY and self.group.is_of_one_rank
        return self.group.role is Role.STATE or is_of_a_rank or names.is_training_state(self.role.rpartition("/")[2])

    @property
    def is_model(self) -> bool:
        return self.group.role is Role.WEIGHTS and not self.is_state


@dataclass
class SaveFiles:
    """All that was saved at one time. It has no place if its name holds no step."""

    location: Location
    place: Place | None
    parts: list[SavePart] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def name(self) -> str:
        return self.location.name

    @cached_property
    def folder(self) -> str | None:
        """Its own folder, unless it is files among those of other saves."""
        inside = join(self.path, "")
        holds = any(part.group.path == self.path and self.location not in part.group.files for part in self.parts)
        is_a_folder = holds or any(part.group.path.startswith(inside) for part in self.parts)
        return self.path if is_a_folder and self.location.is_folder() else None

    @property
    def is_temporary(self) -> bool:
        return bool(self.folder and names.UNFINISHED_FOLDER.fullmatch(self.name))

    @cached_property
    def documents(self) -> list[str]:
        """The paths of the configs and the trainer's state, without which it does not load."""
        if not self.folder:
            return []
        models = (part.group for part in self.parts if part.is_model and (part.group.files or not part.group.index))
        folders = dict.fromkeys(group.folder for group in models)
        configs = (folder / name for folder in folders for name in _LOADED_BY_NAME)
        return [file.path for file in (*configs, self.location / TRAINER_STATE) if file.exists()]

    @cached_property
    def log_folder(self) -> Location | None:
        """The folder that has its trainer's state: its own, or one in its archive."""
        if self.folder:
            return self.location if join(self.folder, TRAINER_STATE) in self.documents else None
        inside = (part.group.folder for part in self.parts if part.group.folder.archive)
        return next((folder for folder in inside if (folder / TRAINER_STATE).exists()), None)

    @cached_property
    def state(self) -> dict[str, list[str]]:
        """The names of its training state and its documents, by a kind that leaves out steps and ranks."""
        kinds = defaultdict(list)
        for part in self.parts:
            kind = re.sub(r"_?\d+", "", part.role)
            is_needless = _OPTIONAL.fullmatch(kind) or (kind in kinds and _OF_ANY_NUMBER.fullmatch(kind))
            if part.is_state and not is_needless:
                kinds[kind].append(self.name_of(part.group.path))
        return dict(kinds) | {name: [name] for name in map(self.name_of, self.documents)}

    @property
    def is_a_trainers(self) -> bool:
        return bool(names.SAVE_FOLDER.fullmatch(self.name)) and "training_args" in self.state

    def name_of(self, path: str) -> str:
        is_inside = self.folder and path.startswith(join(self.folder, ""))
        return below(path, self.path) if is_inside else os.path.basename(path)


def find_saves(run: str, gaps: list[NotChecked], earlier: Collection[str] = ()) -> list[SaveFiles]:
    """Gives them in the order of their names. `earlier` names parts that may be gone, but show what a step is."""
    top = locate(run)
    groups = _groups(run, gaps)
    gaps += (not_weights(group) for group in groups if group.role is Role.DATA)
    named = [(_name(group, top), group) for group in groups if group.role is not Role.DATA]
    numbered, rest = _numbered(top, named, earlier)
    _refuse_several_runs(top, numbered)
    others = list(_of_the_run(rest, numbered, gaps))
    if empty := list(_empty_folders(top, numbered, (name for name, _ in named))):
        numbered, _ = _numbered(top, named + [(_name(group, top), group) for group in empty], earlier)
    saves = [*_without_leftovers(numbered, gaps), *_unnumbered(top, others, numbered)]
    return list(map(_with_weights, saves))


def save_at(path: str, step: int, gaps: list[NotChecked]) -> SaveFiles:
    """Takes a file, or all that a folder holds, as the save of a step that the caller knows."""
    top = locate(path)
    label = f"step-{step}"
    save = SaveFiles(top, Place(label, Position((), step), Unit.STEP, ""))
    for group in _groups(path, gaps):
        inside = "" if top in group.files else _name(group, top)
        if group.role is not Role.DATA:
            save.parts.append(SavePart(_role("", inside), group, f"{label}/{inside}" if inside else label))
    return _with_weights(save)


def _groups(path: str, gaps: list[NotChecked]) -> list[FileGroup]:
    """Finds the checkpoints at a path, with each training state as one of its own."""
    return [replace(part, state=()) for group in groups_of(find([path]), gaps) for part in group.with_state]


def _name(group: FileGroup, top: Location) -> str:
    way = (group.keras_index or group.first).way_from(top)  # since the number of Keras's first shard is no step
    return way if group.files or group.index or group.keras_index else f"{way}/"


def _numbered(top: Location, named: Sequence[_Named], earlier: Collection[str]) -> tuple[list[SaveFiles], list[_Named]]:
    """Gives the saves whose names have a step, and the checkpoints that are left."""
    places = places_of([*earlier, *(name for name, _ in named)])
    entries: dict[Place, list[SavePart]] = defaultdict(list)
    for name, group in named:
        if place := places.get(name):
            entries[place].append(SavePart(_role(place.tag, name[len(place.path) :]), group, name))
    steps: dict[object, list[tuple[SaveFiles, set[str]]]] = defaultdict(list)
    for place in sorted(entries, key=lambda place: (place.position, len(place.tag), len(place.path), place.path)):
        new = SaveFiles(top / place.path, place, entries[place])
        peers = steps[place.position, place.is_sure]
        if home := next((peer for peer in peers if _belongs_to(new, *peer)), None):
            home[0].parts += new.parts
            home[1].add(place.tag)
        else:
            peers.append((new, {place.tag}))
    saves = [save for peers in steps.values() for save, _ in peers]
    return saves, [(name, group) for name, group in named if name not in places]


def _belongs_to(new: SaveFiles, save: SaveFiles, tags: set[str]) -> bool:
    """Whether two things of one step are one save. `tags` are those that the save has so far.

    Ranks and an `ema` file are, and training state always is. A second model of the same tag is a save of its own, and
    so is one beside a plain folder, as `checkpoint-200-fp8` is beside `checkpoint-200`.
    """
    assert new.place
    assert save.place
    if new.place.tag in tags:
        return all(part.is_state for part in new.parts) and not new.is_temporary
    is_whole_by_itself = save.place.path != save.parts[0].name and not save.place.tag
    return not is_whole_by_itself or all(part.is_state for part in new.parts)


def _role(tag: str, inside: str) -> str:
    return "/".join(filter(None, (tag, *map(role_of, inside.split("/")))))


def _refuse_several_runs(top: Location, saves: Iterable[SaveFiles]) -> None:
    """Raises if the saves lie in several folders, other than those of one run's epochs."""

    def home(save: SaveFiles) -> str:
        return re.sub(r"(?i)/(epoch|stage|phase)[-_=]?\d+(?=/|\Z)", "", slashed(os.path.dirname(save.path)))

    folders = set(map(home, saves))
    if len(folders) > 1:
        raise TensorcheckError(f"{top.path} holds several runs; name one of {listed(sorted(folders, key=natural))}")


def _empty_folders(top: Location, saves: Sequence[SaveFiles], known: Iterable[str]) -> Iterator[FileGroup]:
    """Gives the folders that are named as the saves are, and in which no checkpoint was found."""
    patterns = {parse(save.name, True).pattern for save in saves if save.folder}
    found = {"/".join(name.split("/")[:depth]) for name in known for depth in range(1, name.count("/") + 1)}
    for home in {save.location.parent for save in saves if save.folder}:
        with suppress(ReadError):  # which the search has reported
            for name, target in home.listing().folders.items():
                if not target and parse(name, True).pattern in patterns and (home / name).way_from(top) not in found:
                    problem = "The folder is named as a save, and holds no weights"
                    yield FileGroup(home / name, findings=(MISSING_WEIGHTS.finding(problem, (home / name).path),))


def _without_leftovers(saves: Sequence[SaveFiles], gaps: list[NotChecked]) -> Iterator[SaveFiles]:
    finished = {save.place.position for save in saves if save.place and not save.is_temporary}
    for save in saves:
        if save.place and save.is_temporary and save.place.position in finished:
            reason = "it was left by an interrupted save, which was then made again"
            gaps.append(NotChecked(path=save.path, reason=reason, blocking=False))
        else:
            yield save


def _of_the_run(named: Iterable[_Named], numbered: Sequence[SaveFiles], gaps: list[NotChecked]) -> Iterator[_Named]:
    """Leaves out copies of a model in other formats, unless they are named as saves, as `last.ckpt` is."""
    suffixes = {".ckpt"} | {os.path.splitext(save.name)[1] for save in numbered if not save.folder}
    for name, group in named:
        is_a_save = os.path.splitext(name)[1] in suffixes or moment_of(name)
        if group.role is not Role.COPY or is_a_save:
            yield name, group
        else:
            gaps.append(not_weights(group))


def _unnumbered(top: Location, named: Sequence[_Named], numbered: Sequence[SaveFiles]) -> list[SaveFiles]:
    """Gives the saves without a step. What is laid out like a numbered save, with its `2_Dense/`, is one."""
    insides = {
        part.name[len(save.place.path) :] for save in numbered if save.place and save.folder for part in save.parts
    }
    folders: dict[Location, SaveFiles] = {}
    saves: list[SaveFiles] = []
    for name, group in sorted(named, key=lambda pair: pair[1].role is Role.STATE):
        inside = max((known for known in insides if f"/{name}".endswith(known)), key=len, default="")
        home, part = name[: max(len(name) - len(inside), 0)], SavePart(_role("", inside or name), group, name)
        if inside.strip("/"):
            path = top / home if home else top
            if path not in folders:
                saves.append(folders.setdefault(path, SaveFiles(path, None)))
            folders[path].parts.append(part)
        elif owner := _owner(part, saves):
            owner.parts.append(part._replace(role=role_of(os.path.basename(name))))
        else:
            saves.append(SaveFiles(group.location, None, [part]))
    for save in folders.values():
        if len(save.parts) == 1 and save.location == top:
            save.location = save.parts[0].group.location
    return saves


def _owner(part: SavePart, saves: Sequence[SaveFiles]) -> SaveFiles | None:
    """Finds the weights with which training state was saved: `model_last.pt` for `optimizer_last.pt`."""
    if not part.is_state and not part.group.is_training_state:
        return None
    beside = [save for save in saves if save.parts[0].group.folder == part.group.folder]
    moment = moment_of(os.path.basename(part.name))
    return max(beside, key=lambda save: moment_of(os.path.basename(save.parts[0].name)) == moment, default=None)


def _with_weights(save: SaveFiles) -> SaveFiles:
    """Takes a save's copies in other formats for its weights, if it has no others."""
    if not any(part.is_model for part in save.parts):
        for place, part in enumerate(save.parts):
            if part.group.role is Role.COPY:
                save.parts[place] = part._replace(group=replace(part.group, role=Role.WEIGHTS))
    return save
