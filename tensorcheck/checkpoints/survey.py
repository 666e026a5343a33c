"""What a folder holds: files to read, saves without weights, and weights that cannot be checked."""

import json
import os
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import is_index_name
from tensorcheck.checkpoints.walk import Folder, Skips, is_checkpoint_name, is_safetensors_name, walk
from tensorcheck.errors import ReadError
from tensorcheck.records import NotChecked
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.storage.base import Storage
from tensorcheck.words import absolute, listed

MAX_CONFIG_BYTES = 20_000_000


class Holdings(NamedTuple):
    """The files of a folder that can be read."""

    path: str
    safetensors: list[str]  # and their indexes
    others: dict[str, Role]


def survey(
    storage: Storage, top: str, seen: set[Hashable], skips: Skips
) -> Iterator[Holdings | FileGroup | NotChecked]:
    """Gives what each folder holds, and the checkpoints that have no file to read."""
    is_barren = True
    for node in _nodes(storage, walk(storage, top, seen, skips), []):
        remarks = [node] if isinstance(node, NotChecked) else list(node.remarks())
        is_barren &= not _is_of_note(node) and all(isinstance(gap, NotChecked) and not gap.blocking for gap in remarks)
        if isinstance(node, _Node):
            yield from node.holdings()
        yield from remarks
    # An earlier walk may have taken what it holds.
    if is_barren and not any(map(_is_of_note, _nodes(storage, walk(storage, top, set()), []))):
        reason = "no .safetensors files in this folder, and no weights in another format that is read"
        yield NotChecked(path=top, reason=reason, blocking=True)


def is_of_safetensors(name: str) -> bool:
    return is_safetensors_name(name) or is_index_name(name)


def read_config(storage: Storage, path: str) -> dict[str, Any] | NotChecked:
    try:
        with storage.open(path) as file:
            config = json.loads(file.read(0, MAX_CONFIG_BYTES))
    except (ReadError, ValueError, RecursionError) as error:
        reason = str(error) if isinstance(error, ReadError) else f"it is not valid JSON: {error}"
        return NotChecked(path=path, reason=reason, blocking=False)
    return config if isinstance(config, dict) else {}


def _nodes(
    storage: Storage, folders: Iterator[Folder | NotChecked], ancestors: list["_Node"]
) -> Iterator["_Node | NotChecked"]:
    trail = list(ancestors)
    for folder in folders:
        if isinstance(folder, NotChecked):
            yield folder
        else:
            del trail[len(ancestors) + folder.depth :]
            trail.append(_Node(storage, folder, list(trail)))
            yield trail[-1]


def _is_of_note(node: "_Node | NotChecked") -> bool:
    return isinstance(node, NotChecked) or bool(node.safetensors or node.foreign or node.has_readable_weights)


class _Node:
    """A folder, whose own weights are those in safetensors. What it `holds` is in it or below it, and is looked up."""

    def __init__(self, storage: Storage, folder: Folder, ancestors: list["_Node"]) -> None:
        self.storage, self.folder, self.ancestors = storage, folder, ancestors
        self.path, self.names = folder.path, folder.names
        self.name = os.path.basename(os.path.normpath(absolute(folder.path)))
        self.is_code: bool = bool(ancestors and (ancestors[-1].is_code or saves.FOLDER_OF_CODE.fullmatch(self.name)))
        self.safetensors = list(filter(is_of_safetensors, self.names))
        rest = [] if self.is_code else [name for name in self.names if not is_safetensors_name(name)]
        self.readable = list(filter(is_checkpoint_name, rest))
        self.others = list(filter(_is_in_another_format, rest))
        own_names = self.name, os.path.basename(folder.target or "")
        self.is_named_as_a_save = any(map(saves.SAVE_FOLDER.fullmatch, own_names))
        self.is_described = not set(saves.DESCRIPTIONS).isdisjoint(self.names)
        self.is_marked = self.is_named_as_a_save or self.is_described
        self.foreign = [
            name for name in filter(_may_be_weights, self.others) if self.is_marked or not saves.DATA.fullmatch(name)
        ]
        self.has_own = any(map(_may_be_weights, self.safetensors))

    def holdings(self) -> Iterator[Holdings]:
        if self.safetensors or self.readable:
            yield Holdings(self.path, self.safetensors, {name: self.role_of(name) for name in self.readable})

    def role_of(self, name: str) -> Role:
        """Judges a file that can be read, and is not safetensors."""
        if not _may_be_weights(name):
            return Role.STATE
        if saves.DATA.fullmatch(name) and not self.is_of_plain_arrays:
            return Role.DATA
        return Role.COPY if self.has_own or self.is_covered else Role.WEIGHTS

    @cached_property
    def is_of_plain_arrays(self) -> bool:
        """Whether nothing here or nearby has a better claim to be the weights than arrays of any name."""
        archives = [name for name in self.readable if not name.lower().endswith(".npy") and _may_be_weights(name)]
        if self.is_described or self.safetensors or self.others or not all(map(saves.DATA.fullmatch, archives)):
            return False
        surroundings = self.ancestors[-1:] if self.is_named_as_a_save else self.ancestors[:1]
        return not any(node.holds_own for node in (self, *surroundings))

    @property
    def has_readable_weights(self) -> bool:
        return any(self.role_of(name) is Role.WEIGHTS for name in self.readable)

    def within(self) -> Iterator["_Node | NotChecked"]:
        folders = walk(self.storage, self.path, {node.folder.identity for node in self.ancestors}, self.disowns)
        return _nodes(self.storage, folders, self.ancestors)

    def disowns(self, name: str, target: str | None) -> bool:
        """An adapter's config is written with its weights, whereas a run's state may lie above all its saves."""
        if saves.ADAPTER_CONFIG in self.names:
            return bool(target or saves.SAVE_FOLDER.fullmatch(name))
        return self.is_named_as_a_save and bool(saves.SAVE_FOLDER.fullmatch(os.path.basename(target or "")))

    @cached_property
    def holds_own(self) -> bool:
        return self.has_own or any(isinstance(node, _Node) and node.has_own for node in self.within())

    @cached_property
    def holds_any(self) -> bool:
        nodes = (node for node in self.within() if isinstance(node, _Node))
        return self.holds_own or any(node.foreign or node.has_readable_weights for node in nodes)

    def remarks(self) -> Iterator[FileGroup | NotChecked]:
        if unchecked := self.only_elsewhere():
            reason = f"its weights are not in finished safetensors files: {listed(unchecked)}"
            gap = NotChecked(path=self.path, reason=reason, blocking=True)
            yield FileGroup(self.storage, self.path, not_checked=(gap,))
            return
        yield from self.left_out()
        yield from self.absent_components()
        if self.is_save() and not self.holds_any and not any(isinstance(node, NotChecked) for node in self.within()):
            rest = f"only {listed(self.names)}" if self.names else "nor any other file"
            finding = MISSING_WEIGHTS.finding(f"The folder holds no weights, {rest}", self.path)
            yield FileGroup(self.storage, self.path, findings=(finding,))

    def is_save(self) -> bool:
        """Whether it must hold weights. A pipeline that has none at all is a set of configs, and meant so."""
        if self.ancestors and saves.PIPELINE_INDEX in (parent := self.ancestors[-1]).names:
            return saves.CONFIG in self.names and parent.holds_any
        marked = self.is_named_as_a_save or any(map(saves.SAVE_MARKER.fullmatch, self.names))
        return marked and not self.is_code

    def only_elsewhere(self) -> list[str]:
        """Lists its files whose weights are in no finished safetensors file, and cannot be read."""
        if self.ancestors and (model := self.ancestors[-1]).name.startswith(saves.HUB_MODEL) and not model.holds_any:
            return self.others
        if self.foreign and not self.has_own and not self.is_covered:
            return self.foreign
        downloads = (name for name in self.foreign if is_safetensors_name(os.path.splitext(name)[0]))
        return [name for name in downloads if os.path.splitext(name)[0] not in self.names]

    def absent_components(self) -> Iterator[FileGroup]:
        """A caller may supply a component of a pipeline from elsewhere, so an absent one is only a warning."""
        if saves.PIPELINE_INDEX not in self.names or not self.holds_any:
            return
        index = read_config(self.storage, os.path.join(self.path, saves.PIPELINE_INDEX))
        for name, kind in index.items() if isinstance(index, dict) else ():
            is_needed = isinstance(kind, list) and all(kind) and name not in saves.OPTIONAL_COMPONENTS
            if is_needed and name.isidentifier() and not self.storage.exists(path := os.path.join(self.path, name)):
                problem = f"{saves.PIPELINE_INDEX} names this component, and its folder is absent"
                finding = MISSING_WEIGHTS.finding(problem, path, severity="warning")
                yield FileGroup(self.storage, path, findings=(finding,))

    @cached_property
    def is_covered(self) -> bool:
        """Whether its weights of other formats belong to a checkpoint that has safetensors too, as `onnx/` does."""
        if any(map(saves.LOADED_AS_A_MODEL.fullmatch, self.foreign)):
            return False
        if (
            self.is_marked
            and saves.PIPELINE_INDEX not in self.names
            and not saves.FOLDER_OF_EXPORTS.fullmatch(self.name)
        ):
            return False
        if self.holds_own:
            return True
        nearest = next((node for node in (self, *reversed(self.ancestors)) if node.has_own or node.is_save()), None)
        return nearest is not None and nearest.holds_own

    def left_out(self) -> Iterator[NotChecked]:
        for name in self.others:
            reason = "an unfinished download" if saves.UNFINISHED.fullmatch(name) else "not in the safetensors format"
            yield NotChecked(path=os.path.join(self.path, name), reason=reason, blocking=False)


def _is_in_another_format(name: str) -> bool:
    return not is_checkpoint_name(name) and bool(saves.OTHER_FORMAT.fullmatch(name) or saves.UNFINISHED.fullmatch(name))


def _may_be_weights(name: str) -> bool:
    return not saves.TRAINING_STATE.fullmatch(name)
