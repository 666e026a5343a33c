"""The headers of one checkpoint's files, which are read before any of its values."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice, tee
from typing import cast

from tensorcheck.engine import in_order
from tensorcheck.errors import ReadError
from tensorcheck.formats.safetensors import Layout, read_layout
from tensorcheck.records import NotChecked, Tensor
from tensorcheck.rules import shards, structure
from tensorcheck.storage.base import Edition, Storage
from tensorcheck.storage.files import LocalFile
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.survey import Checkpoint

Header = tuple[Edition, Layout] | ReadError


@dataclass(frozen=True)
class Member:
    """One file. Its tensors are in the order of their data."""

    path: str
    edition: Edition  # of the file, or of a copy that is read in its place
    selected: list[Tensor]
    tensors: list[Tensor]  # those of them whose bytes are there
    metadata: dict[str, str]

    @property
    def size(self) -> int:
        return self.edition.size

    @contextmanager
    def reopened(self) -> Iterator[LocalFile]:
        """For the commands that read local files alone."""
        try:
            with self.edition.reopened() as file:
                yield cast(LocalFile, file)
            self.edition.verify()
        except ReadError as error:
            error.path = self.path
            raise


class Headers:
    def __init__(self, checkpoint: Checkpoint, selection: Selection, read: Iterable[Header] | None = None) -> None:
        self.checkpoint = checkpoint
        self.members: list[Member] = []
        self.findings, self.not_checked = list(checkpoint.findings), list(checkpoint.not_checked)
        self.is_whole = not self.findings and not self.not_checked  # whether every tensor that it has is known
        headers = zip(checkpoint.files, read or map(_read, _files([checkpoint])), strict=True)
        held = {path: tensors for path, header in headers if (tensors := self._add(path, header, selection))}
        self.findings += shards.check_members(checkpoint.index, held, self.is_whole)
        self.tensors = {name: tensor for tensors in held.values() for name, tensor in tensors.items()}
        self.homes = {name: path for path, tensors in held.items() for name in tensors}

    def _add(self, path: str, header: Header, selection: Selection) -> dict[str, Tensor]:
        if isinstance(header, ReadError):
            self.not_checked.append(NotChecked(path=path, reason=str(header), blocking=True))
            self.is_whole = False
            return {}
        edition, layout = header
        if edition.caveat:
            self.not_checked.append(NotChecked(path=path, reason=edition.caveat, blocking=False))
        self.findings += [structure.report(flaw, path) for flaw in layout.flaws]
        self.is_whole &= bool(layout.tensors) and all(flaw.rule != structure.BAD_HEADER.name for flaw in layout.flaws)
        selected = [tensor for tensor in layout.tensors if selection.takes(tensor.name)]
        readable = [tensor for tensor in selected if tensor.name not in layout.unreadable]
        self.members.append(Member(path, edition, selected, readable, layout.metadata))
        return {tensor.name: tensor for tensor in layout.tensors}


def read_headers(checkpoints: Iterable[Checkpoint], selection: Selection, workers: int) -> Iterator[Headers]:
    """Workers read ahead, which pays where each read is a request."""
    if not workers:
        yield from (Headers(checkpoint, selection) for checkpoint in checkpoints)
        return
    ahead, behind = tee(checkpoints)
    with closing(in_order(_read, _files(ahead), workers)) as read:
        for checkpoint in behind:
            yield Headers(checkpoint, selection, islice(read, len(checkpoint.files)))


def _files(checkpoints: Iterable[Checkpoint]) -> Iterator[tuple[Storage, str]]:
    return ((checkpoint.storage, path) for checkpoint in checkpoints for path in checkpoint.files)


def _read(place: tuple[Storage, str]) -> Header:
    storage, path = place
    try:
        with storage.open(path) as file:
            return file.edition, read_layout(file.read, file.size)
    except ReadError as error:
        return error.with_traceback(None)
