"""Where `unscale` writes, in what format, and what it refuses to replace."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO

from tensorcheck import system
from tensorcheck.checkpoints import protected
from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import is_index_name, split_of, stem_of
from tensorcheck.commands.names import check_names
from tensorcheck.errors import TensorcheckError
from tensorcheck.formats import npy
from tensorcheck.formats.base import Format
from tensorcheck.formats.registry import format_named, format_of, read_header
from tensorcheck.paths import below, join
from tensorcheck.rules import roles
from tensorcheck.storage.files import open_file, same_file
from tensorcheck.storage.location import Neighbours, locate
from tensorcheck.storage.outputs import write_file, write_folder

Creator = Callable[[str], AbstractContextManager[BinaryIO]]


class UnscaleOutput:
    """OUT: a file for a file, and a new folder for a folder or an index, unless that is one file to convert."""

    def __init__(self, source: str, target: str, inputs: Combined) -> None:
        self.location = locate(source)
        self.source = self.location.path
        self.target, self.inputs = target, inputs
        self.top = self.source if self.location.is_folder() else os.path.dirname(self.source)
        is_converted = len(inputs.files) == 1 and not inputs.files[0].format.write
        self.is_folder = not is_converted and (self.top == self.source or is_index_name(os.path.basename(self.source)))
        self.may_be_a_model = False
        self._check()

    def format_for(self, file: CheckpointFile) -> Format:
        """Gives the format to write: the file's own, unless OUT's name calls for another."""
        return file.format if self.is_folder else format_named(self.target) or file.format

    @contextmanager
    def opened(self) -> Iterator[Creator]:
        """Gives `create(path)`, which opens the counterpart of an input file."""
        if not self.is_folder:
            yield lambda _path: self._file()
            return
        with write_folder(self.target) as folder:

            def create(path: str) -> BinaryIO:
                counterpart = join(folder, below(path, self.top))
                os.makedirs(os.path.dirname(counterpart), exist_ok=True)
                return open(counterpart, "xb")

            groups = (part.group for _, part in self.inputs.parts if part.group)
            for index in (group.location.at(group.index.path) for group in groups if group.index):
                with index.open() as file, create(index.path) as out:
                    out.write(file.read(0, file.size))
            yield create

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        """Opens OUT. One that may be a model, as gradients share its tensors and name, takes only its own bytes."""
        with write_file(self.target) as out:
            yield out
            out.flush()
            if self.may_be_a_model and not filecmp.cmp(out.name, self.target, shallow=False):
                raise self._refusal("may be a model's weights")

    def _check(self) -> None:
        source, target = self.source, self.target
        read = [source, *(version.path for file in self.inputs.files for version in file.versions)]
        if any(same_file(target, path) for path in read):
            raise TensorcheckError(f"will not write over the input, {target}; give another name")
        if self.is_folder and same_file(target, os.curdir):
            raise TensorcheckError(f"will not replace {target}, which is the working directory; name a new folder")
        if os.path.isfile(target) and any(_is_of_the_same_split(target, file.path) for file in self.inputs.files):
            raise self._refusal("is part of a sharded checkpoint")
        if reason := protected.as_a_member(target):
            raise self._refusal(reason)
        if os.path.isdir(source) and system.real_path(target).startswith(os.path.join(system.real_path(source), "")):
            raise TensorcheckError(f"will not write {target} inside the input, {source}")
        for file in self.inputs.files:
            written = self.format_for(file)
            if not written.write or (written is npy.FORMAT and written is not file.format and len(file.tensors) > 1):
                advice = "name it alone, and a .safetensors file" if self.is_folder else "name a .safetensors file"
                raise TensorcheckError(f"cannot write {file.path} as {written.name}; {advice}")
            if written is not file.format:
                check_names((tensor.name for tensor in file.tensors), written)
            if not self.is_folder and os.path.isfile(target) and os.path.getsize(target):
                self._check_what_is_replaced(file, written)
        if not self.is_folder and len(self.inputs.files) > 1:
            raise TensorcheckError(f"{source} holds several files; name one, such as {self.inputs.files[0].path}")

    def _check_what_is_replaced(self, file: CheckpointFile, written: Format) -> None:
        name = os.path.basename(self.target)
        if format_of(protected.start_of(self.target)) is not written:
            raise self._refusal(f"is not {written.name}")
        with open_file(self.target) as older:
            tensors = read_header(older, self.target, Neighbours(locate(self.target)))[1].tensors
        is_alike = {(t.name, t.shape) for t in tensors} == {(t.name, t.shape) for t in file.tensors}
        if not is_alike and any(map(roles.is_weight, tensors)):
            raise self._refusal("holds other tensors, and may be a model's weights")
        self.may_be_a_model = bool(split_of(name) or saves.SURELY_WEIGHTS.fullmatch(name))

    def _refusal(self, reason: str) -> TensorcheckError:
        return TensorcheckError(f"will not write over {self.target}, which {reason}; give another name")


def _is_of_the_same_split(target: str, source: str) -> bool:
    (folder, name), (source_folder, source_name) = os.path.split(target), os.path.split(source)
    is_beside = same_file(folder or os.curdir, source_folder or os.curdir)
    return is_index_name(name) or (is_beside and bool(split_of(name)) and stem_of(name) == stem_of(source_name))
