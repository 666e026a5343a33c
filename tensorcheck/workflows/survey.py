"""What a folder holds besides safetensors files: saves without weights, and weights that cannot be checked."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorcheck.formats import saves
from tensorcheck.formats.shards import is_index_name
from tensorcheck.records import Checkpoint, NotChecked
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.sources.folders import Folder, is_checkpoint_name, walk
from tensorcheck.words import listed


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
        if node.foreign and not node.has_own and not node.is_covered():
            reason = f"its weights are not in finished safetensors files: {listed(node.foreign)}"
            gap = NotChecked(path=node.path, reason=reason, blocking=True)
            result.found.append(Checkpoint(node.path, not_checked=(gap,)))
            continue
        result.not_checked += node.left_out()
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


class _Node:
    """A folder. What it `holds` is in it or below it, and is known once the walk has ended."""

    def __init__(self, folder: Folder, ancestors: list["_Node"]) -> None:
        self.path, self.names, self.ancestors = folder.path, folder.names, ancestors
        self.name = os.path.basename(os.path.abspath(folder.path))
        self.is_code: bool = bool(ancestors and (ancestors[-1].is_code or saves.FOLDER_OF_CODE.fullmatch(self.name)))
        self.ours = [name for name in self.names if is_checkpoint_name(name) or is_index_name(name)]
        self.others = [] if self.is_code else [name for name in self.names if _is_in_another_format(name)]
        self.foreign = [name for name in self.others if _may_be_weights(name)]
        self.has_own = any(map(_may_be_weights, self.ours))
        self.holds_own = self.holds_any = False
        for node in (*ancestors, self):
            node.holds_own |= self.has_own
            node.holds_any |= self.has_own or bool(self.foreign)

    def is_save(self) -> bool:
        """Whether it must hold weights. A pipeline that has none at all is a set of configs, and meant so."""
        if self.ancestors and saves.PIPELINE_INDEX in (parent := self.ancestors[-1]).names:
            return saves.CONFIG in self.names and parent.holds_any
        marked = saves.SAVE_FOLDER.fullmatch(self.name) or any(map(saves.SAVE_MARKER.fullmatch, self.names))
        return bool(marked) and not self.is_code

    def is_covered(self) -> bool:
        """Whether its weights of other formats belong to a checkpoint that has safetensors too, as `onnx/` does."""
        if any(map(saves.LOADED_AS_A_MODEL.fullmatch, self.foreign)):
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
    return not saves.TRAINING_STATE.fullmatch(name) and not saves.DATA.fullmatch(name)
