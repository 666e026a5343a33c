"""The headers of one checkpoint's files, which are read before any of its values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensorcheck.errors import ReadError
from tensorcheck.formats.safetensors import read_layout
from tensorcheck.records import Checkpoint, NotChecked, Tensor
from tensorcheck.rules import shards, structure
from tensorcheck.sources.files import CHANGED, LocalFile, open_file
from tensorcheck.workflows.selection import Selection


@dataclass(frozen=True)
class Member:
    """One file. Its tensors are in the order of their data."""

    path: str
    size: int
    version: tuple[int, ...]
    selected: list[Tensor]
    tensors: list[Tensor]  # those of them whose bytes are there
    metadata: dict[str, str]
    copy: str | None = None  # that is read in its place

    @contextmanager
    def reopened(self) -> Iterator[LocalFile]:
        try:
            with open_file(self.copy or self.path) as file:
                if file.version != self.version:
                    raise ReadError(CHANGED)
                yield file
        except ReadError as error:
            error.path = error.path or self.path
            raise


class Headers:
    def __init__(self, checkpoint: Checkpoint, selection: Selection) -> None:
        self.members: list[Member] = []
        self.findings, self.not_checked = list(checkpoint.findings), list(checkpoint.not_checked)
        self.is_whole = not self.findings and not self.not_checked  # whether every tensor that it has is known
        held = {path: tensors for path in checkpoint.files if (tensors := self._read(path, selection))}
        self.findings += shards.check_members(checkpoint.index, held, self.is_whole)
        self.tensors = {name: tensor for tensors in held.values() for name, tensor in tensors.items()}
        self.homes = {name: path for path, tensors in held.items() for name in tensors}

    def _read(self, path: str, selection: Selection) -> dict[str, Tensor]:
        try:
            with open_file(path) as file:
                layout = read_layout(file.read, file.size)
        except ReadError as error:
            self.not_checked.append(NotChecked(path=path, reason=str(error), blocking=True))
            self.is_whole = False
            return {}
        self.findings += [structure.report(flaw, path) for flaw in layout.flaws]
        self.is_whole &= bool(layout.tensors) and all(flaw.rule != structure.BAD_HEADER.name for flaw in layout.flaws)
        selected = [tensor for tensor in layout.tensors if selection.takes(tensor.name)]
        readable = [tensor for tensor in selected if tensor.name not in layout.unreadable]
        self.members.append(Member(path, file.size, file.version, selected, readable, layout.metadata))
        return {tensor.name: tensor for tensor in layout.tensors}
