"""The known-good checkpoint of `--like`, of which only the headers are read."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorcheck.errors import PolicyError
from tensorcheck.formats.saves import SAVE_FOLDER, TRAINING_STATE
from tensorcheck.formats.shards import stem_of
from tensorcheck.records import NotChecked, Tensor
from tensorcheck.rules.expectations import UNLIKE_REFERENCE
from tensorcheck.storage.urls import locate
from tensorcheck.words import listed
from tensorcheck.workflows.checkpoints import discover
from tensorcheck.workflows.headers import Headers
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.survey import Checkpoint


class Reference:
    """If it holds several checkpoints, as a pipeline does, each stands for those whose path ends like its own."""

    def __init__(self, path: str, selection: Selection) -> None:
        self.models: dict[tuple[str, ...], dict[str, Tensor]] = {}
        self.unused: dict[tuple[str, ...], str] = {}
        gaps: list[NotChecked] = []
        checkpoints, (storage, path) = list(discover([path], gaps)), locate(path)
        problems = [gap.reason for gap in gaps if gap.blocking]
        top = _parts(path if storage.is_folder(path) else os.path.dirname(path))
        for checkpoint in checkpoints:
            headers = Headers(checkpoint, Selection((), ()))
            if headers.is_whole:
                place = _place(checkpoint)[len(top) :]
                self.models[place] = {name: t for name, t in headers.tensors.items() if selection.covers(name)}
                self.unused[place] = checkpoint.path
            elif all(finding.severity == "error" for finding in checkpoint.findings):  # stray shards do no harm
                problems += [
                    f"it is only a part: {gap.reason}" if not gap.blocking else gap.reason
                    for gap in headers.not_checked
                ]
                problems += [finding.problem for finding in headers.findings]
        if problems or not self.models:
            raise PolicyError(f"cannot use {path} as a reference: {(problems or ['it is not whole'])[0]}")

    def model_for(self, checkpoint: Checkpoint | None) -> Mapping[str, Tensor] | NotChecked:
        place, path = (_place(checkpoint), checkpoint.path) if checkpoint else (("model",), None)
        fitting = [known for known in self.models if place[-len(known) :] == known]
        if not fitting and TRAINING_STATE.fullmatch(f"{place[-1]}."):
            return NotChecked(
                path=path, reason="its likeness: the reference has no such training state", blocking=False
            )
        weights = [known for known in self.models if not TRAINING_STATE.fullmatch(f"{known[-1]}.")] or list(self.models)
        in_folder = [known for known in weights if place[-len(known) : -1] == known[:-1]]
        if chosen := fitting or [group[0] for group in (weights, in_folder) if len(group) == 1]:
            self.unused.pop(best := max(chosen, key=len), None)
            return self.models[best]
        choices = listed(["/".join(known) for known in weights])
        return NotChecked(
            path=path, reason=f"the reference has {choices}; name the one that this is like", blocking=True
        )

    def with_absent_parts(self, paths: Sequence[str], checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """At the end come the reference's subfolders that are missing from a folder which is otherwise like it."""
        parents: set[tuple[str, ...]] = set()
        for checkpoint in checkpoints:
            place = _place(checkpoint)
            parents.update(place[: -len(known)] for known in self.models if place[-len(known) :] == known)
            yield checkpoint
        absent = {}
        for storage, top in map(locate, paths):
            for known in self.models if _parts(top) in parents else ():
                folder = os.path.join(top, *known[:-1])
                if not storage.exists(folder) and not any(map(SAVE_FOLDER.fullmatch, known)):
                    finding = UNLIKE_REFERENCE.finding("It is missing; the reference has weights there", folder)
                    absent[folder] = Checkpoint(storage, folder, findings=(finding,))
                    self.unused.pop(known, None)
        yield from absent.values()

    def gaps(self) -> Iterator[NotChecked]:
        for path in self.unused.values():
            yield NotChecked(path=path, reason="nothing was compared with this part of the reference", blocking=False)


def _place(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The folders that lead to it, and its stem."""
    *folders, name = _parts(next(iter(checkpoint.files), checkpoint.path))
    return *folders, stem_of(name)


def _parts(path: str) -> tuple[str, ...]:
    return tuple(os.path.abspath(path).rstrip(os.sep).split(os.sep))
