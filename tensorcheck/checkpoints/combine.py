"""All that a job's paths lead to as one checkpoint, for the commands that must know it before they read any value."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.discover import discover_weights
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import load, unless_read
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import Selection
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.locate import locate
from tensorcheck.storage.urls import is_url
from tensorcheck.words import below

REQUESTS = 8  # for headers, at once


@dataclass
class Combined(Checkpoint):
    parts: list[tuple[str, Checkpoint]] = field(default_factory=list)  # each with what its names gain in front
    arrays: list[Tensor] = field(default_factory=list)  # those that are selected of a live object

    @property
    def readable(self) -> list[Tensor]:
        """The selected tensors whose bytes are there, in the order of their data and under their files' own names."""
        return self.arrays + [tensor for file in self.files for tensor in file.tensors]


def load_all(paths: Sequence[str], selection: Selection) -> Combined:
    """Every tensor keeps its name."""
    combined = Combined(None)
    groups = discover_weights(paths, combined.not_checked)
    _add(combined, (("", part) for part in load(groups, selection, _requests(paths))))
    combined.not_checked += selection.gaps()
    return combined


def load_model(path: str, *, model_only: bool = True) -> Combined:
    """Among several checkpoints, as in a pipeline, a name starts with its checkpoint's place: `unet/conv.bias`.

    `model_only` leaves out an optimizer's state and earlier saves, if they lie beside a model.
    """
    storage, public = locate(path)
    combined, top = Combined(public), public if storage.is_folder(public) else os.path.dirname(public)
    groups = discover_weights([path], combined.not_checked)
    if model_only and (model := [group for group in groups if not _is_aside(group, top)]):
        aside = (group.path for group in groups if _is_aside(group, top))
        combined.not_checked += (NotChecked(path=p, reason="not a part of the model", blocking=False) for p in aside)
        groups = model
    parts: list[tuple[str, Checkpoint]] = []
    taken: set[str] = set()
    for group, part in zip(groups, load(groups, Selection(), _requests([path])), strict=True):
        folder, stem = group.place
        is_implied = saves.USUAL_STEM.fullmatch(stem) or not part.names_tensors
        names = *below(folder, top).split(os.sep), "" if is_implied else stem
        place = "".join(f"{name}/" for name in names if name not in ("", os.curdir))
        claims = {place} if part.names_tensors else {place + name for name in part.tensors}
        place = place if taken.isdisjoint(claims) else f"{below(group.path, top)}/"
        taken |= claims
        parts.append((place if len(groups) > 1 else "", part))
    _add(combined, parts)
    return combined


def _add(combined: Combined, parts: Iterable[tuple[str, Checkpoint]]) -> None:
    for place, part in parts:
        combined.parts.append((place, part))
        combined.files += part.files
        combined.findings += part.findings
        combined.not_checked += part.not_checked
        combined.folding.take_in(part.folding, place)
        placed = {place + name: replace(tensor, name=place + name) for name, tensor in part.tensors.items() if place}
        combined.tensors |= placed or part.tensors
    combined.files = list({file.path: file for file in combined.files}.values())  # two indexes may share one
    combined.not_checked = unless_read(combined.not_checked, {version.path for version in combined.companions})
    if not combined.tensors and not combined.findings and not any(gap.blocking for gap in combined.not_checked):
        combined.not_checked.append(NotChecked(path=combined.path, reason="no tensor could be read", blocking=True))


def _is_aside(group: FileGroup, top: str) -> bool:
    folder, stem = group.place
    names = *below(folder, top).split(os.sep), stem
    return any(saves.SAVE_FOLDER.fullmatch(name) or saves.is_training_state(name) for name in names)


def _requests(paths: Iterable[str]) -> int:
    return REQUESTS if any(map(is_url, paths)) else 0
