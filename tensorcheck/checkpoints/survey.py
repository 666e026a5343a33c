"""What a folder holds: files to read, saves without weights, and weights that cannot be checked."""

import os
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

from tensorcheck.checkpoints.documents import of_a_pipeline, read_config
from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.holdings import Tier, sort
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import SKIPPED
from tensorcheck.checkpoints.walk import Folder, Skips, is_checkpoint_name, walk
from tensorcheck.records import NotChecked
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.storage.base import Storage
from tensorcheck.words import absolute, listed, natural


class Holdings(NamedTuple):
    """The files of a folder that can be read."""

    path: str
    safetensors: list[str]  # and their indexes
    others: dict[str, Role]


class Scope(NamedTuple):
    storage: Storage
    leaves_out: Callable[[str], bool]  # a file, by its path
    see: Callable[[Storage, Folder], None] | None = None  # which is told of each folder before what it holds


def survey(scope: Scope, top: str, seen: set[Hashable], skips: Skips) -> Iterator[Holdings | FileGroup | NotChecked]:
    """Gives what each folder holds, and the checkpoints that have no file to read."""
    is_barren = True
    for node in _nodes(scope, walk(scope.storage, top, seen, skips), []):
        if scope.see and isinstance(node, _Node):
            scope.see(scope.storage, node.folder)
        remarks = [node] if isinstance(node, NotChecked) else list(node.remarks())
        is_barren &= not _is_of_note(node) and all(isinstance(gap, NotChecked) and not gap.blocking for gap in remarks)
        if isinstance(node, _Node):
            yield from node.holdings()
        yield from remarks
    # An earlier walk may have taken what it holds.
    if is_barren and not any(map(_is_of_note, _nodes(scope, walk(scope.storage, top, set()), []))):
        reason = "no .safetensors files in this folder, and no weights in another format that is read"
        yield NotChecked(path=top, reason=reason, blocking=True)


def _nodes(
    scope: Scope, folders: Iterator[Folder | NotChecked], ancestors: list["_Node"]
) -> Iterator["_Node | NotChecked"]:
    trail = list(ancestors)
    for folder in folders:
        if isinstance(folder, NotChecked):
            yield folder
        else:
            del trail[len(ancestors) + folder.depth :]
            trail.append(_Node(scope, folder, list(trail)))
            yield trail[-1]


def _is_of_note(node: "_Node | NotChecked") -> bool:
    return isinstance(node, NotChecked) or bool(node.safetensors or node.foreign or node.has_readable_weights)


class _Node:
    """A folder. What it `has` is in it. What it `holds` is in it or below it, and is looked up."""

    def __init__(self, scope: Scope, folder: Folder, ancestors: list["_Node"]) -> None:
        self.scope, self.storage, self.folder, self.ancestors = scope, scope.storage, folder, ancestors
        self.path, self.names = folder.path, folder.names
        self.name = os.path.basename(os.path.normpath(absolute(folder.path)))
        self.is_code: bool = bool(ancestors and (ancestors[-1].is_code or saves.FOLDER_OF_CODE.fullmatch(self.name)))
        files = sort(self.storage, self.path, self.names, self.is_code)
        self.safetensors, self.readable, self.unread = files.safetensors, files.readable, files.unread
        own_names = self.name, os.path.basename(folder.target or "")
        self.is_named_as_a_save = any(map(saves.SAVE_FOLDER.fullmatch, own_names))
        self.is_described = not set(saves.DESCRIPTIONS).isdisjoint(self.names)
        self.is_marked = self.is_named_as_a_save or self.is_described
        self.foreign = [
            name for name in filter(_may_be_weights, self.unread) if self.is_marked or not saves.DATA.fullmatch(name)
        ]
        sure = (tier for name, tier in self.readable.items() if self.is_sure_of(name))
        self.best = Tier.SAFETENSORS if any(map(_may_be_weights, self.safetensors)) else min(sure, default=Tier.UNREAD)
        self.covered: dict[Tier, bool] = {}

    def holdings(self) -> Iterator[Holdings]:
        if self.safetensors or self.readable:
            yield Holdings(self.path, self.safetensors, {name: self.role_of(name) for name in self.readable})

    def is_state(self, name: str) -> bool:
        """The files of a distributed checkpoint go by their folder's name."""
        is_distributed = saves.METADATA.fullmatch(name) or saves.RANK_DATA.fullmatch(name)
        return saves.is_training_state(self.name) if is_distributed else not _may_be_weights(name)

    def is_sure_of(self, name: str) -> bool:
        return bool(saves.SURELY_WEIGHTS.fullmatch(name)) and not self.is_state(name)

    def role_of(self, name: str) -> Role:
        """Judges a file that can be read, and is not safetensors."""
        if self.is_state(name):
            return Role.STATE
        if saves.DATA.fullmatch(name) and self.readable[name] is not Tier.PYTORCH and not self.is_of_plain_arrays:
            return Role.DATA
        return Role.COPY if self.is_covered(self.readable[name]) else Role.WEIGHTS

    @cached_property
    def is_of_plain_arrays(self) -> bool:
        """Whether nothing here or nearby has a better claim to be the weights than arrays of any name."""
        archives = [name for name in self.readable if not name.lower().endswith(".npy") and _may_be_weights(name)]
        has_others = self.safetensors or self.unread or Tier.PYTORCH in self.readable.values()
        if self.is_described or has_others or not all(map(saves.DATA.fullmatch, archives)):
            return False
        surroundings = self.ancestors[-1:] if self.is_named_as_a_save else self.ancestors[:1]
        return all(node.best_held >= Tier.EXPORT for node in (self, *surroundings))

    @property
    def has_readable_weights(self) -> bool:
        return any(self.role_of(name) is Role.WEIGHTS for name in self.readable)

    def within(self) -> Iterator["_Node | NotChecked"]:
        folders = walk(self.storage, self.path, {node.folder.identity for node in self.ancestors}, self.disowns)
        return _nodes(self.scope, folders, self.ancestors)

    def disowns(self, name: str, target: str | None) -> bool:
        """An adapter's config is written with its weights, whereas a run's state may lie above all its saves."""
        if saves.ADAPTER_CONFIG in self.names:
            return bool(target or saves.SAVE_FOLDER.fullmatch(name))
        return self.is_named_as_a_save and bool(saves.SAVE_FOLDER.fullmatch(os.path.basename(target or "")))

    @cached_property
    def best_held(self) -> Tier:
        best = self.best
        for node in self.within() if best else ():
            if not (best := min(best, node.best) if isinstance(node, _Node) else best):
                break
        return best

    @cached_property
    def holds_any(self) -> bool:
        nodes = (node for node in self.within() if isinstance(node, _Node))
        return self.best_held < Tier.UNREAD or any(node.foreign or node.has_readable_weights for node in nodes)

    def remarks(self) -> Iterator[FileGroup | NotChecked]:
        skipped = {name for name in self.unread if self.scope.leaves_out(os.path.join(self.path, name))}
        unchecked = [name for name in self.only_elsewhere() if name not in skipped]
        for name in sorted(self.unread.keys() - unchecked[:3], key=natural):  # those three are named below
            reason = SKIPPED if name in skipped else f"it is {self.unread[name]}, which is not read"
            yield NotChecked(path=os.path.join(self.path, name), reason=reason, blocking=False)
        if unchecked:
            described = [f"{name} ({self.unread[name]})" for name in unchecked]
            reason = f"its weights are only in files that are not read: {listed(described)}"
            gap = NotChecked(path=self.path, reason=reason, blocking=True)
            yield FileGroup(self.storage, self.path, not_checked=(gap,))
            return
        yield from self.absent_components()
        yield from self.broken_documents()
        if self.is_save() and not self.holds_any and not any(isinstance(node, NotChecked) for node in self.within()):
            rest = f"only {listed(self.names)}" if self.names else "and no other files"
            finding = MISSING_WEIGHTS.finding(f"The folder holds no weights, {rest}", self.path)
            yield FileGroup(self.storage, self.path, findings=(finding,))

    def is_save(self) -> bool:
        """Whether it must hold weights. A pipeline that has none at all is a set of configs, and meant so."""
        if self.ancestors and saves.PIPELINE_INDEX in (parent := self.ancestors[-1]).names:
            return saves.CONFIG in self.names and parent.holds_any
        marked = self.is_named_as_a_save or any(map(saves.SAVE_MARKER.fullmatch, self.names))
        return marked and not self.is_code

    def only_elsewhere(self) -> list[str]:
        """Lists its files that cannot be read, and whose weights are in none that can."""
        if self.ancestors and (model := self.ancestors[-1]).name.startswith(saves.HUB_MODEL) and not model.holds_any:
            return list(self.unread)
        if self.foreign and not self.is_covered(Tier.UNREAD):
            return self.foreign
        finished = {name: os.path.splitext(name)[0] for name in self.foreign if saves.UNFINISHED.fullmatch(name)}
        return [name for name, twin in finished.items() if is_checkpoint_name(twin) and twin not in self.names]

    def broken_documents(self) -> Iterator[FileGroup]:
        """Those beside weights are read with them."""
        is_of_a_pipeline = any(saves.PIPELINE_INDEX in node.names for node in (self, *self.ancestors[-1:]))
        if is_of_a_pipeline and (saves.PIPELINE_INDEX in self.names or not (self.safetensors or self.readable)):
            shelf = of_a_pipeline(self.storage, self.path)
            if shelf.findings or shelf.gaps:
                yield FileGroup(self.storage, self.path, findings=tuple(shelf.findings), not_checked=tuple(shelf.gaps))

    def absent_components(self) -> Iterator[FileGroup]:
        """A caller may supply a component of a pipeline from elsewhere, so an absent one is only a warning."""
        if saves.PIPELINE_INDEX not in self.names or not self.holds_any:
            return
        index = read_config(self.storage, os.path.join(self.path, saves.PIPELINE_INDEX))
        for name, kind in index.items() if isinstance(index, dict) else ():
            is_needed = isinstance(kind, list) and list(map(type, kind)) == [str, str]
            is_needed = is_needed and name not in saves.OPTIONAL_COMPONENTS
            if is_needed and name.isidentifier() and not self.storage.exists(path := os.path.join(self.path, name)):
                problem = f"{saves.PIPELINE_INDEX} names this component, and its folder is absent"
                finding = MISSING_WEIGHTS.finding(problem, path, severity="warning")
                yield FileGroup(self.storage, path, findings=(finding,))

    def is_covered(self, tier: Tier) -> bool:
        """Whether its files of this tier belong to a checkpoint that has weights of an earlier one, as `onnx/` does."""
        if tier not in self.covered:
            self.covered[tier] = self.best < tier or (not self.stands_alone and self.best_around() < tier)
        return self.covered[tier]

    @property
    def stands_alone(self) -> bool:
        """Whether it is the folder of a model or a save, whose weights are its own."""
        is_a_part = saves.PIPELINE_INDEX in self.names or saves.FOLDER_OF_EXPORTS.fullmatch(self.name)
        is_loaded = any(map(saves.LOADED_AS_A_MODEL.fullmatch, (*self.foreign, *self.readable)))
        return is_loaded or (self.is_marked and not is_a_part)

    def best_around(self) -> Tier:
        """Gives the best tier below it, or in the nearest folder above it that is a checkpoint."""
        around = (node for node in reversed(self.ancestors) if node.best < Tier.UNREAD or node.is_save())
        return min(self.best_held, self.best_held if self.is_save() else next(around, self).best_held)


def _may_be_weights(name: str) -> bool:
    return not saves.TRAINING_STATE.fullmatch(name)
