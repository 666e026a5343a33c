"""Finds in SOURCE the file or the tensor that answers to one of the input."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tensorcheck.checkpoints.checkpoint import bare
from tensorcheck.checkpoints.group import FileGroup, Role, gather
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.ranks import is_rank_name
from tensorcheck.checkpoints.names.shards import index_names, is_index_name, stem_of
from tensorcheck.checkpoints.select import Selection
from tensorcheck.checkpoints.walk import is_checkpoint_name
from tensorcheck.commands.repair.places import Tree
from tensorcheck.errors import ReadError
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.locate import locate
from tensorcheck.storage.urls import is_url


class Unavailable(Exception):
    """Values cannot be had. The message says why."""


class Source:
    """Files are named by their way from the input's folder. A web server's folders cannot be listed, only tried."""

    def __init__(self, given: str, tree: Tree) -> None:
        self.storage, self.path = locate(given)
        self.tree, self.loaded = tree, dict[str, dict[str, Tensor]]()
        is_folder = self.storage.is_folder(self.path)
        self.file = self.path if not is_folder and self.storage.exists(self.path) else None
        self.folder = os.path.dirname(self.path) if self.file else self.path
        is_web_folder = not self.file and not is_folder and is_url(self.path) and self._has_any(tree.files)
        if not is_folder and not is_web_folder:
            self._check_readable(self.path)

    def _has_any(self, names: list[str]) -> bool:
        return any(self.storage.exists(os.path.join(self.path, name)) for name in names)

    def _check_readable(self, path: str) -> None:
        try:
            with self.storage.open(path):
                pass
        except ReadError as error:
            raise error.at(path) from None

    def copy_of(self, name: str, size: int | None = None) -> str | None:
        """Gives the file that stands for this one. SOURCE itself does if it has the name, or else the size."""
        if not self.file or is_index_name(os.path.basename(self.file)):
            return path if self._is_there(path := os.path.join(self.folder, name)) else None
        if os.path.basename(self.file) == os.path.basename(name) or name == os.path.basename(self.tree.path):
            return self.file
        with self.storage.open(self.file) as file:
            return self.file if file.size == size else None

    def _is_there(self, path: str) -> bool:
        return os.path.isfile(path) if self.storage is LOCAL else self.storage.exists(path)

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
            yield self._groups("", [self.file])
            return
        if own := self.copy_of(name):
            yield [FileGroup(self.storage, own, (own,))]
        if is_rank_name(name):  # each rank has other values under the same names
            return
        inside, stem = os.path.dirname(name), stem_of(os.path.basename(name))
        folder = os.path.join(self.folder, inside) if inside else self.folder
        groups = [group for group in self._groups(folder, self._names_in(folder, stem)) if not group.is_of_one_rank]
        yield [group for group in groups if group.place[1] == stem]
        if saves.USUAL_STEM.fullmatch(stem):
            yield [group for group in groups if saves.USUAL_STEM.fullmatch(group.place[1])]
        taken = {stem_of(os.path.basename(other)) for other in self.tree.files if os.path.dirname(other) == inside}
        yield [group for group in groups if group.place[1] not in taken]

    def _names_in(self, folder: str, stem: str) -> list[str]:
        with suppress(ReadError):
            names = sorted(self.storage.listing(folder).files)
            return [n for n in names if is_checkpoint_name(n) or is_index_name(n) or saves.METADATA.fullmatch(n)]
        usual = dict.fromkeys((*index_names(stem, ".safetensors"), *index_names(stem, ".bin"), f"{stem}.safetensors"))
        return [name for name in usual if self._is_there(os.path.join(folder, name))]

    def _groups(self, folder: str, names: list[str]) -> list[FileGroup]:
        return [group for group in gather(self.storage, folder, names, set(), str) if group]

    def _tensors(self, group: FileGroup) -> dict[str, Tensor]:
        """A server that is down must not pass for a source that lacks the tensor. A folder may hold other formats."""
        if group.path not in self.loaded:
            (checkpoint,) = load([group if self.file else replace(group, role=Role.COPY)], Selection())
            opened = {file.path for file in checkpoint.files}
            for gap in (gap for gap in checkpoint.not_checked if gap.blocking and gap.path not in opened):
                raise ReadError(gap.reason).at(gap.path)
            self.loaded[group.path] = {bare(name): t for name, t in checkpoint.tensors.items()} | checkpoint.tensors
        return self.loaded[group.path]
