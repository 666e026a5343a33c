"""The known-good checkpoint of `--like` and the model of `--base`, of which only the headers are read."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import with_documents
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.find import find_weights, top_of
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.names.saves import CONFIG, SAVE_FOLDER, is_training_state
from tensorcheck.checkpoints.select import Selection
from tensorcheck.errors import PolicyError
from tensorcheck.paths import absolute, slashed
from tensorcheck.records import NotChecked, Role
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import Base, Reference
from tensorcheck.rules.expectations import UNLIKE_REFERENCE
from tensorcheck.rules.policy import Policy
from tensorcheck.storage.location import locate
from tensorcheck.words import listed

Place = tuple[str, ...]  # the folders that lead to a checkpoint, and its stem


class Counterparts(NamedTuple):
    """What a checkpoint is held to, or why that cannot be told."""

    reference: Reference | None = None
    base: Base | None = None
    gaps: tuple[NotChecked, ...] = ()


class References:
    """Finds each checkpoint's counterparts. Of several references, each is for the paths that end like its own."""

    def __init__(self, policy: Policy, selection: Selection) -> None:
        self.selection = selection
        self.models = {} if policy.like is None else _load_models(policy.like)
        self.unused = {place: model.path for place, model in self.models.items()}
        self.base = None if policy.base is None else _load_base(policy.base)
        self.has_met_an_adapter = False

    def of(self, checkpoint: Checkpoint) -> Counterparts:
        self.has_met_an_adapter |= self.base is not None and any(map(roles.is_lora, checkpoint.tensors.values()))
        model = self._choose(checkpoint) if self.models and checkpoint.tensors else None
        if isinstance(model, NotChecked):
            return Counterparts(None, self.base, (model,))
        if not model:
            return Counterparts(None, self.base)
        from tensorcheck.commands.scan.likeness import pair_with_reference  # which only `--like` needs

        reference, gaps = pair_with_reference(checkpoint, model, self.selection)
        return Counterparts(reference, self.base, tuple(gaps))

    def _choose(self, checkpoint: Checkpoint) -> Checkpoint | NotChecked:
        """Picks the reference whose path ends most like the checkpoint's, or else the only one, or says why none."""
        group, path = checkpoint.group, checkpoint.path
        place = _place(group) if group else ("model",)
        fitting = [known for known in self.models if place[-len(known) :] == known]
        if checkpoint.role is not Role.WEIGHTS:
            return NotChecked(path=path, reason="--like: these are not the model's own weights", blocking=False)
        if not fitting and is_training_state(place[-1]):
            reason = "--like: the reference has no such training state"
            return NotChecked(path=path, reason=reason, blocking=False)
        weights = [known for known in self.models if not is_training_state(known[-1])] or list(self.models)
        in_folder = [known for known in weights if place[-len(known) : -1] == known[:-1]]
        if chosen := fitting or [some[0] for some in (weights, in_folder) if len(some) == 1]:
            self.unused.pop(best := max(chosen, key=len), None)
            return self.models[best]
        reason = f"the reference has {listed(['/'.join(known) for known in weights])}; name one of them with --like"
        return NotChecked(path=path, reason=reason, blocking=True)

    def with_absent_parts(self, paths: Sequence[str], groups: Iterable[FileGroup]) -> Iterator[FileGroup]:
        """Passes the groups on, and then adds one for each subfolder of the reference that a folder like it lacks."""
        if not self.models:
            yield from groups
            return
        parents, archived = set[Place](), set[Place]()  # the latter are folders that are on no disk
        for group in groups:
            place = _place(group)
            parents.update(place[: -len(known)] for known in self.models if place[-len(known) :] == known)
            if group.location.archive or group.is_in_a_store:
                archived.update(place[:depth] for depth in range(len(place)))
            yield group
        absent = {}
        for top in (top for top in map(locate, paths) if _parts(top.path) in parents):
            for known, model in self.models.items():
                part = top / "/".join(known[:-1]) if known[:-1] else top
                if not model.names_tensors and known in self.unused and part.exists():
                    part /= os.path.basename(model.path or "")  # a tensor that is a file
                is_there = part.exists() or _parts(part.path) in archived
                if not is_there and not any(map(SAVE_FOLDER.fullmatch, known)):
                    finding = UNLIKE_REFERENCE.finding("It is missing; the reference has weights there", part.path)
                    absent[part] = FileGroup(part, findings=(finding,))
                    self.unused.pop(known, None)
        yield from absent.values()

    def gaps(self) -> Iterator[NotChecked]:
        if self.base is not None and not self.has_met_an_adapter:
            yield NotChecked(path=None, reason="--base was given, and no LoRA adapter was found", blocking=True)
        for path in self.unused.values():
            yield NotChecked(path=path, reason="nothing was compared with this part of the reference", blocking=False)


def _load_models(path: str) -> dict[Place, Checkpoint]:
    named, models = locate(path), {}
    groups, gaps = find_weights([path])
    problems = [gap.reason for gap in gaps if gap.blocking]
    top = _parts(top_of(named, groups).path)
    for group, model in zip(groups, load(groups, Selection()), strict=True):
        if model.is_whole:
            models[_place(group)[len(top) :]] = with_documents(model)
        elif all(finding.severity == "error" for finding in group.findings):  # stray shards do no harm
            problems += [
                gap.reason if gap.blocking else f"it is only a part: {gap.reason}" for gap in model.not_checked
            ]
            problems += [finding.problem for finding in model.findings]
    if problems or not models:
        raise PolicyError(f"cannot use {named.path} as a reference: {(problems or ['it is not whole'])[0]}")
    return models


def _load_base(path: str) -> Base:
    from tensorcheck.checkpoints.combine import load_model

    base = load_model(path)
    if not base.tensors or not all(part.is_whole for _, part in base.parts):
        causes = [*(finding.problem for finding in base.findings), *(gap.reason for gap in base.not_checked)]
        raise PolicyError(f"cannot use {base.path} as a base: {(causes or ['it is not whole'])[0]}")
    tensors, undecoded = base.quantised.applied_to(base.tensors), base.quantised.undecoded
    if undecoded:
        raise PolicyError(f"cannot use {base.path} as a base: the shapes of its quantised weights are not known")
    group = base.parts[0][1].group if len(base.parts) == 1 else None
    return Base(tensors, ConfigFiles(group.folder).json(CONFIG) if group else {})


def _place(group: FileGroup) -> Place:
    return *_parts(group.folder.path), group.stem


def _parts(path: str) -> Place:
    return tuple(posixpath.normpath(slashed(absolute(path))).rstrip("/").split("/"))
