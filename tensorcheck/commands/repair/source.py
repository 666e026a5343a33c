"""Finds in SOURCE the file or the tensor that answers to one of the input."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tensorcheck.checkpoints.checkpoint import bare
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.named import as_a_folder, is_archive
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import index_names, is_index_name, stem_of
from tensorcheck.checkpoints.ranks import is_rank_name
from tensorcheck.checkpoints.select import Selection
from tensorcheck.checkpoints.shards import gather
from tensorcheck.commands.repair.places import InputTree, errors_at
from tensorcheck.errors import ReadError
from tensorcheck.formats.registry import folder_format_of, is_checkpoint_name
from tensorcheck.records import Role
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.location import Location, locate


class Unavailable(Exception):
    """Values cannot be had. The message says why."""


class SourceFiles:
    """SOURCE's files, by their paths relative to the input's folder. A web server's can be tried, but not listed."""

    def __init__(self, given: str, tree: InputTree) -> None:
        self.location, self.tree, self.loaded = locate(given), tree, dict[str, dict[str, Tensor]]()
        if tree.is_folder and self.location.is_local and self.location.is_file() and is_archive(self.location):
            self.location = _only_folder_in(as_a_folder(self.location))
        is_folder = self.location.is_folder()
        self.file = self.location if not is_folder and self.location.exists() else None
        self.folder = self.location.parent if self.file else self.location
        may_be_a_web_folder = not self.file and not self.location.is_local
        if not is_folder and not (may_be_a_web_folder and any((self.folder / name).exists() for name in tree.files)):
            _size_of(self.location)

    def copy_of(self, name: str, size: int | None = None) -> Location | None:
        """Gives the file that stands for this one. SOURCE itself does if it has the name, or else the size."""
        if not self.file or is_index_name(self.file.name):
            return self.folder / name if (self.folder / name).is_file() else None
        has_the_name = self.file.name == os.path.basename(name) or name == self.tree.location.name
        return self.file if has_the_name or _size_of(self.file) == size else None

    def tensor_like(self, name: str, tensor: Tensor) -> Tensor:
        """Gives the one of the same name and shape, whatever wrapper either was saved in. Raises Unavailable."""
        found = None
        for groups in self._places(name):
            held = [self._tensors(group) for group in groups]
            fitting = [own for tensors in held if (own := tensors.get(tensor.name) or tensors.get(bare(tensor.name)))]
            if len(fitting) > 1:
                raise Unavailable("several checkpoints in SOURCE have this tensor; name one of them")
            if found := next(iter(fitting), None):
                break
        if not found:
            raise Unavailable("SOURCE has no such tensor")
        if found.shape != tensor.shape:
            raise Unavailable(f"SOURCE's tensor has the shape {list(found.shape)}")
        if not found.is_readable:
            raise Unavailable("SOURCE's tensor is cut off or misplaced")
        return found

    def _places(self, name: str) -> Iterator[list[FileGroup]]:
        """Gives the checkpoints that may hold a file's tensors, the likeliest first."""
        if self.file:
            yield _groups([self.file], are_named=True)
            return
        if own := self.copy_of(name):
            yield [FileGroup(own, (own,), was_named=True)]
        if is_rank_name(name):  # each rank has other values under the same names
            return
        inside, stem = os.path.dirname(name), stem_of(os.path.basename(name))
        folder = self.folder / inside if inside else self.folder
        groups = [group for group in _groups(_weights_in(folder, stem)) if not group.is_of_one_rank]
        yield [group for group in groups if group.stem == stem]
        if saves.USUAL_STEM.fullmatch(stem):
            yield [group for group in groups if saves.USUAL_STEM.fullmatch(group.stem)]
        taken = {stem_of(os.path.basename(other)) for other in self.tree.files if os.path.dirname(other) == inside}
        yield [group for group in groups if group.stem not in taken]

    def _tensors(self, group: FileGroup) -> dict[str, Tensor]:
        """Loads a checkpoint once. It raises if it cannot, so that a server's outage is not taken for a lack."""
        if group.path not in self.loaded:
            (checkpoint,) = load([group if self.file else replace(group, role=Role.COPY)], Selection())
            opened = {file.path for file in checkpoint.files}
            for gap in (gap for gap in checkpoint.not_checked if gap.blocking and gap.path not in opened):
                raise ReadError(gap.reason).at(gap.path)
            unwrapped = {bare(name): tensor for name, tensor in checkpoint.tensors.items()}
            self.loaded[group.path] = {**unwrapped, **checkpoint.tensors}
        return self.loaded[group.path]


def _size_of(location: Location) -> int:
    with errors_at(location.path):
        return location.size()


def _weights_in(folder: Location, stem: str) -> list[Location]:
    """Lists the weights in a folder, or tries the usual names if it cannot be listed."""
    with suppress(ReadError):
        names = sorted(folder.listing().files)
        return [
            folder / name for name in names if is_checkpoint_name(name) or is_index_name(name) or folder_format_of(name)
        ]
    usual = dict.fromkeys((*index_names(stem, ".safetensors"), *index_names(stem, ".bin"), f"{stem}.safetensors"))
    return [folder / name for name in usual if (folder / name).is_file()]


def _groups(files: list[Location], are_named: bool = False) -> list[FileGroup]:
    groups = gather(files, set(), (lambda file: file) if are_named else None)
    return [replace(group, was_named=True) for group in groups if group]


def _only_folder_in(top: Location) -> Location:
    """An archive of a folder usually holds that folder, and not its files."""
    listing = top.listing()
    return top / next(iter(listing.folders)) if not listing.files and len(listing.folders) == 1 else top
