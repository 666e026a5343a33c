"""The headers of all of a job's files, for a job that must know them before it reads any value."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats.safetensors import read_layout
from tensorcheck.records import Finding, NotChecked, Tensor
from tensorcheck.rules import shards, structure
from tensorcheck.sources.files import CHANGED, LocalFile, open_file
from tensorcheck.workflows.checkpoints import find_checkpoints
from tensorcheck.workflows.selection import Selection


@dataclass(frozen=True)
class Member:
    """One file, and those of its tensors that are selected and whole, in the order of their data."""

    path: str
    tensors: list[Tensor]
    version: tuple[int, ...]

    @contextmanager
    def reopened(self) -> Iterator[LocalFile]:
        try:
            with open_file(self.path) as file:
                if file.version != self.version:
                    raise ReadError(CHANGED)
                yield file
        except ReadError as error:
            raise TensorcheckError(f"{self.path}: {error}") from None


class Inputs:
    def __init__(self, paths: Sequence[str], selection: Selection) -> None:
        self.checkpoints, self.not_checked = find_checkpoints(paths)
        self.members: list[Member] = []
        self.findings: list[Finding] = []
        for checkpoint in self.checkpoints:
            self.findings += checkpoint.findings
            names = {path: held for path in checkpoint.files if (held := self._read(path, selection))}
            self.findings += shards.check_members(checkpoint, names)
        self.not_checked += selection.gaps()

    @property
    def size(self) -> int:
        return sum(tensor.size for member in self.members for tensor in member.tensors)

    @property
    def is_whole(self) -> bool:
        """Whether all that was asked for is there."""
        return not any(item.blocking for item in self.not_checked) and all(f.severity != "error" for f in self.findings)

    def _read(self, path: str, selection: Selection) -> dict[str, None]:
        """The names of all of the file's tensors."""
        try:
            with open_file(path) as file:
                layout = read_layout(file.read, file.size)
        except ReadError as error:
            self.not_checked.append(NotChecked(path=path, reason=str(error), blocking=True))
            return {}
        self.findings += [structure.report(flaw, path) for flaw in layout.flaws]
        tensors = [t for t in layout.tensors if selection.takes(t.name) and t.name not in layout.unreadable]
        self.members.append(Member(path, tensors, file.version))
        return dict.fromkeys(tensor.name for tensor in layout.tensors)


def refuse_what_an_npu_lacks(tensors: Iterable[Tensor], hint: str) -> None:
    from tensorcheck.calculators.npu import require

    try:
        for tensor in tensors:
            require(tensor.dtype, tensor.name)
    except TypeError as error:
        raise TensorcheckError(f"{error}; {hint}") from None
