"""The known-good checkpoint of `--like` and the model of `--base`, of which only the headers are read."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.discover import discover_weights
from tensorcheck.checkpoints.group import FileGroup, Role
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.names.saves import SAVE_FOLDER, is_training_state
from tensorcheck.checkpoints.select import Selection
from tensorcheck.errors import PolicyError
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.expectations import UNLIKE_REFERENCE
from tensorcheck.storage.locate import locate
from tensorcheck.words import absolute, listed

CONTAINERS = "state_dict.", "model_state_dict.", "app.model.", "model.", "net."
Place = tuple[str, ...]  # the folders that lead to a checkpoint, and its stem


class Reference:
    """If it holds several checkpoints, as a pipeline does, each stands for those whose path ends like its own."""

    def __init__(self, path: str, selection: Selection) -> None:
        self.selection, self.models, self.unused = selection, dict[Place, Checkpoint](), dict[Place, str]()
        gaps: list[NotChecked] = []
        groups, (storage, path) = discover_weights([path], gaps), locate(path)
        problems = [gap.reason for gap in gaps if gap.blocking]
        top = _parts(path if storage.is_folder(path) else os.path.dirname(path))
        for group, model in zip(groups, load(groups, Selection()), strict=True):
            if model.is_whole:
                place = _place(group)[len(top) :]
                self.models[place], self.unused[place] = model, group.path
            elif all(finding.severity == "error" for finding in group.findings):  # stray shards do no harm
                problems += [g.reason if g.blocking else f"it is only a part: {g.reason}" for g in model.not_checked]
                problems += [finding.problem for finding in model.findings]
        if problems or not self.models:
            raise PolicyError(f"cannot use {path} as a reference: {(problems or ['it is not whole'])[0]}")

    def model_for(self, checkpoint: Checkpoint) -> Mapping[str, Tensor] | None:
        """Gives the selected tensors that the checkpoint should have, or adds to its gaps why that cannot be told."""
        if isinstance(model := self._choose(checkpoint), NotChecked):
            checkpoint.not_checked.append(model)
            return None
        tensors = model.tensors
        if len(tensors) == len(checkpoint.tensors) == 1 and not (model.names_tensors and checkpoint.names_tensors):
            tensors = dict(zip(checkpoint.tensors, tensors.values(), strict=True))
        spare = model.spare_state(checkpoint.tensors.values())
        if spare:
            reason = f"the reference's {listed(sorted(spare))}, which are taken for no weights"
            checkpoint.not_checked.append(NotChecked(path=checkpoint.path, reason=reason, blocking=False))
        tensors = {name: tensor for name, tensor in tensors.items() if name not in spare}
        own = checkpoint.tensors.keys() - checkpoint.spare_state(model.tensors.values())
        if own.isdisjoint(tensors):
            old, new = _container(model, tensors), _container(checkpoint, own)
            tensors = {new + name.removeprefix(old): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in tensors.items() if self.selection.covers(name)}

    def _choose(self, checkpoint: Checkpoint) -> Checkpoint | NotChecked:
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
        """At the end come the reference's subfolders that are missing from a folder which is otherwise like it."""
        parents: set[Place] = set()
        for group in groups:
            place = _place(group)
            parents.update(place[: -len(known)] for known in self.models if place[-len(known) :] == known)
            yield group
        absent = {}
        for storage, top in map(locate, paths):
            for known in self.models if _parts(top) in parents else ():
                folder, model = os.path.join(top, *known[:-1]), self.models[known]
                if not model.names_tensors and known in self.unused and storage.exists(folder):
                    folder = os.path.join(folder, os.path.basename(self.unused[known]))  # a tensor that is a file
                if not storage.exists(folder) and not any(map(SAVE_FOLDER.fullmatch, known)):
                    finding = UNLIKE_REFERENCE.finding("It is missing; the reference has weights there", folder)
                    absent[folder] = FileGroup(storage, folder, findings=(finding,))
                    self.unused.pop(known, None)
        yield from absent.values()

    def gaps(self) -> Iterator[NotChecked]:
        for path in self.unused.values():
            yield NotChecked(path=path, reason="nothing was compared with this part of the reference", blocking=False)


def load_base(path: str) -> Mapping[str, Tensor]:
    from tensorcheck.checkpoints.combine import load_model

    base = load_model(path)
    if not base.tensors or not all(part.is_whole for _, part in base.parts):
        causes = [*(finding.problem for finding in base.findings), *(gap.reason for gap in base.not_checked)]
        raise PolicyError(f"cannot use {base.path} as a base: {(causes or ['it is not whole'])[0]}")
    tensors, undecoded = base.folding.applied_to(base.tensors), base.folding.undecoded
    if undecoded:
        raise PolicyError(f"cannot use {base.path} as a base: the shapes of its quantised weights are not known")
    return tensors


def _container(checkpoint: Checkpoint, names: Collection[str]) -> str:
    """Gives the key under which a trainer keeps all the weights beside its own state, if it does."""
    is_pickled = any(file.format.is_pickled for file in checkpoint.files)
    return next((key for key in CONTAINERS if is_pickled and all(name.startswith(key) for name in names)), "")


def _place(group: FileGroup) -> Place:
    folder, stem = group.place
    return *_parts(folder), stem


def _parts(path: str) -> Place:
    return tuple(os.path.normpath(absolute(path)).rstrip(os.sep).split(os.sep))
