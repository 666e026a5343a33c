"""What a folder holds besides safetensors files: saves without weights, and weights that cannot be checked."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.formats import saves
from tensorcheck.formats.shards import is_index_name
from tensorcheck.records import Checkpoint, NotChecked
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.sources.files import open_file
from tensorcheck.sources.folders import Folder, is_checkpoint_name, walk
from tensorcheck.words import listed

MAX_CONFIG_BYTES = 20_000_000


@dataclass
class Survey:
    found: list[str | Checkpoint] = field(default_factory=list)  # files and indexes, and checkpoints that have none
    not_checked: list[NotChecked] = field(default_factory=list)


def survey(top: str) -> Survey:
    result, nodes = Survey(), []
    trail: list[_Node] = []
    for item in walk(top):
        if isinstance(item, NotChecked):
            result.not_checked.append(item)
        else:
            trail[item.depth :] = [_Node(item, trail[: item.depth])]
            nodes.append(trail[-1])
    unreadable = [os.path.join(item.path or "", "") for item in result.not_checked]
    for node in nodes:
        result.found += (os.path.join(node.path, name) for name in node.ours)
        if unchecked := node.only_elsewhere():
            reason = f"its weights are not in finished safetensors files: {listed(unchecked)}"
            gap = NotChecked(path=node.path, reason=reason, blocking=True)
            result.found.append(Checkpoint(node.path, not_checked=(gap,)))
            continue
        result.not_checked += node.left_out()
        result.found += node.absent_components()
        if (
            node.is_save()
            and not node.holds_any
            and not any(p.startswith(os.path.join(node.path, "")) for p in unreadable)
        ):
            rest = f"only {listed(node.names)}" if node.names else "nor any other file"
            finding = MISSING_WEIGHTS.finding(f"The folder holds no weights, {rest}", node.path)
            result.found.append(Checkpoint(node.path, findings=(finding,)))
    if not result.found and not unreadable:
        result.not_checked.append(NotChecked(path=top, reason="no .safetensors files in this folder", blocking=True))
    return result


def read_config(path: str) -> dict[str, Any] | NotChecked:
    try:
        with open_file(path) as file:
            config = json.loads(file.read(0, MAX_CONFIG_BYTES))
    except (ReadError, ValueError, RecursionError) as error:
        reason = str(error) if isinstance(error, ReadError) else f"it is not valid JSON: {error}"
        return NotChecked(path=path, reason=reason, blocking=False)
    return config if isinstance(config, dict) else {}


class _Node:
    """A folder. What it `holds` is in it or below it, and is known once the walk has ended."""

    def __init__(self, folder: Folder, ancestors: list["_Node"]) -> None:
        self.path, self.names, self.ancestors = folder.path, folder.names, ancestors
        self.name = os.path.basename(os.path.abspath(folder.path))
        self.is_code: bool = bool(ancestors and (ancestors[-1].is_code or saves.FOLDER_OF_CODE.fullmatch(self.name)))
        self.ours = [name for name in self.names if is_checkpoint_name(name) or is_index_name(name)]
        self.others = [] if self.is_code else [name for name in self.names if _is_in_another_format(name)]
        self.is_marked = bool(saves.SAVE_FOLDER.fullmatch(self.name) or {*saves.DESCRIPTIONS} & {*self.names})
        self.foreign = [
            name for name in filter(_may_be_weights, self.others) if self.is_marked or not saves.DATA.fullmatch(name)
        ]
        self.has_own = any(map(_may_be_weights, self.ours))
        self.holds_own = self.holds_any = False
        is_earlier_save = False
        for node in (self, *reversed(ancestors)):
            # An adapter's config is written with its weights, whereas a run's state may lie above all its saves.
            if not (is_earlier_save and saves.ADAPTER_CONFIG in node.names):
                node.holds_own |= self.has_own
                node.holds_any |= self.has_own or bool(self.foreign)
            is_earlier_save |= bool(saves.SAVE_FOLDER.fullmatch(node.name))

    def is_save(self) -> bool:
        """Whether it must hold weights. A pipeline that has none at all is a set of configs, and meant so."""
        if self.ancestors and saves.PIPELINE_INDEX in (parent := self.ancestors[-1]).names:
            return saves.CONFIG in self.names and parent.holds_any
        marked = saves.SAVE_FOLDER.fullmatch(self.name) or any(map(saves.SAVE_MARKER.fullmatch, self.names))
        return bool(marked) and not self.is_code

    def only_elsewhere(self) -> list[str]:
        """Its files whose weights are in no finished safetensors file."""
        if self.ancestors and (model := self.ancestors[-1]).name.startswith(saves.HUB_MODEL) and not model.holds_any:
            return self.others
        if self.foreign and not self.has_own and not self.is_covered():
            return self.foreign
        downloads = (name for name in self.foreign if is_checkpoint_name(os.path.splitext(name)[0]))
        return [name for name in downloads if os.path.splitext(name)[0] not in self.names]

    def absent_components(self) -> Iterator[Checkpoint]:
        """A caller may supply a component of a pipeline from elsewhere, so an absent one is only a warning."""
        if saves.PIPELINE_INDEX not in self.names or not self.holds_any:
            return
        index = read_config(os.path.join(self.path, saves.PIPELINE_INDEX))
        for name, kind in index.items() if isinstance(index, dict) else ():
            is_needed = isinstance(kind, list) and all(kind) and name not in saves.OPTIONAL_COMPONENTS
            if is_needed and name.isidentifier() and not os.path.lexists(path := os.path.join(self.path, name)):
                problem = f"{saves.PIPELINE_INDEX} names this component, and its folder is absent"
                yield Checkpoint(path, findings=(MISSING_WEIGHTS.finding(problem, path, severity="warning"),))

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
