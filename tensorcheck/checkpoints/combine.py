"""All that a job's paths lead to as one checkpoint, for the commands that must know it before they read any value."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.find import find_weights, top_of
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import headers_at_once, load, unless_read
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import Selection
from tensorcheck.encodings.weights import QuantisedWeights
from tensorcheck.paths import has_a_url, is_url
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.location import Location, locate


@dataclass(frozen=True)
class Combined(Checkpoint):
    parts: Sequence[tuple[str, Checkpoint]] = ()  # each with what its names gain in front
    arrays: Sequence[Tensor] = ()  # those that are selected of a live object

    @property
    def is_gguf(self) -> bool:
        return len(self.parts) == 1 and super().is_gguf

    @property
    def readable(self) -> list[Tensor]:
        """The selected tensors whose bytes are there, in the order of their data and under their files' own names."""
        return [*self.arrays, *(tensor for file in self.files for tensor in file.tensors)]


def load_all(paths: Sequence[str], selection: Selection) -> Combined:
    """Loads the weights at all the paths as one checkpoint, in which every tensor keeps its name."""
    groups, gaps = find_weights(paths)
    combined = _combined(
        None, [("", part) for part in load(groups, selection, headers_at_once(has_a_url(paths)))], gaps
    )
    return combined.but(not_checked=(*combined.not_checked, *selection.gaps()))


def load_model(path: str, *, model_only: bool = True) -> Combined:
    """Loads all that a path holds as one model, in which a name starts with its part's place, as `unet/conv.bias` does.
    `model_only` leaves out an optimizer's state and earlier saves, if they lie beside a model.
    """
    named, (groups, gaps) = locate(path), find_weights([path])
    top = top_of(named, groups)
    if model_only and (model := [group for group in groups if not _is_aside(group, top)]):
        aside = (group.path for group in groups if _is_aside(group, top))
        gaps += (NotChecked(path=other, reason="not a part of the model", blocking=False) for other in aside)
        groups = model
    parts: list[tuple[str, Checkpoint]] = []
    taken: set[str] = set()
    for group, part in zip(groups, load(groups, Selection(), headers_at_once(is_url(path))), strict=True):
        is_implied = saves.USUAL_STEM.fullmatch(group.stem) or not part.names_tensors
        names = *group.folder.way_from(top).split("/"), "" if is_implied else group.stem
        place = "".join(f"{name}/" for name in names if name not in ("", os.curdir))
        claims = {place} if part.names_tensors else {place + name for name in part.tensors}
        place = place if taken.isdisjoint(claims) else f"{group.location.way_from(top)}/"
        taken |= claims
        parts.append((place if len(groups) > 1 else "", part))
    return _combined(named.path, parts, gaps)


def _combined(path: str | None, parts: Sequence[tuple[str, Checkpoint]], gaps: Sequence[NotChecked]) -> Combined:
    tensors, quantised = dict[str, Tensor](), QuantisedWeights()
    for place, part in parts:
        quantised.take_in(part.quantised, place)
        placed = {place + name: replace(tensor, name=place + name) for name, tensor in part.tensors.items() if place}
        tensors.update(placed or part.tensors)
    files = {file.location: file for _, part in parts for file in part.files}  # two indexes may share one
    findings = tuple(finding for _, part in parts for finding in part.findings)
    companions = {version.path for _, part in parts for version in part.companions}
    gaps = unless_read((*gaps, *(gap for _, part in parts for gap in part.not_checked)), companions)
    if not tensors and not findings and not any(gap.blocking for gap in gaps):
        gaps.append(NotChecked(path=path, reason="no tensor could be read", blocking=True))
    return Combined(path, None, tuple(files.values()), tensors, findings, tuple(gaps), quantised=quantised, parts=parts)


def _is_aside(group: FileGroup, top: Location) -> bool:
    names = *group.folder.way_from(top).split("/"), group.stem
    return any(saves.SAVE_FOLDER.fullmatch(name) or saves.is_training_state(name) for name in names)
