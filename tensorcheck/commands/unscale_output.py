"""Where `unscale` writes, in what format, and what it refuses to replace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.names.shards import is_index_name, split_of, stem_of
from tensorcheck.errors import TensorcheckError
from tensorcheck.formats import npy
from tensorcheck.formats.base import Format
from tensorcheck.formats.registry import SNIFF_BYTES, format_named, format_of
from tensorcheck.storage.files import open_file, same_file
from tensorcheck.storage.locate import locate
from tensorcheck.storage.outputs import Creator, folder_atomically, write_atomically
from tensorcheck.words import below


class Output:
    """A file for a file, and a new folder for a folder or an index, unless that leads to one file of another format."""

    def __init__(self, source: str, target: str, inputs: Combined) -> None:
        self.storage, self.source = locate(source)
        self.target, self.inputs = target, inputs
        self.top = self.source if self.storage.is_folder(self.source) else os.path.dirname(self.source)
        is_converted = len(inputs.files) == 1 and not inputs.files[0].format.write
        self.is_folder = not is_converted and (self.top == self.source or is_index_name(os.path.basename(self.source)))
        self._check()

    def format_for(self, file: CheckpointFile) -> Format:
        """A file keeps its format, unless OUT's name calls for another."""
        return file.format if self.is_folder else format_named(self.target) or file.format

    @contextmanager
    def opened(self) -> Iterator[Creator]:
        """Gives `create(path)`, which opens the counterpart of an input file."""
        if not self.is_folder:
            yield lambda _path: write_atomically(self.target)
            return
        with folder_atomically(self.target) as create:
            for index in (part.group.index for _, part in self.inputs.parts if part.group and part.group.index):
                with self.storage.open(index.path) as file, create(below(index.path, self.top)) as out:
                    out.write(file.read(0, file.size))
            yield lambda path: create(below(path, self.top))

    def _check(self) -> None:
        source, target = self.source, self.target
        if any(
            same_file(target, path) for path in (source, *(v.path for file in self.inputs.files for v in file.versions))
        ):
            raise TensorcheckError(f"will not write over the input, {target}; give another name")
        (folder, name), (source_folder, source_name) = os.path.split(target), os.path.split(source)
        is_beside = same_file(folder or os.curdir, source_folder or os.curdir)
        is_shard = is_beside and split_of(name) and stem_of(name) == stem_of(source_name)
        if os.path.isfile(target) and (is_index_name(name) or is_shard):
            raise TensorcheckError(f"will not write over {target}, which is part of a sharded checkpoint")
        if os.path.isdir(source) and os.path.realpath(target).startswith(os.path.join(os.path.realpath(source), "")):
            raise TensorcheckError(f"will not write {target} inside the input, {source}")
        for file in self.inputs.files:
            written = self.format_for(file)
            if not written.write or (written is npy.FORMAT and written is not file.format and len(file.tensors) > 1):
                advice = "name it alone, and a .safetensors file" if self.is_folder else "name a .safetensors file"
                raise TensorcheckError(f"cannot write {file.path} as {written.name}; {advice}")
            if not self.is_folder and os.path.isfile(target) and os.path.getsize(target):
                with open_file(target) as existing:
                    if format_of(bytes(existing.read(0, SNIFF_BYTES))) is not written:
                        raise TensorcheckError(f"will not write over {target}, which is not {written.name}")
