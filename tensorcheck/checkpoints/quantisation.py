"""Finds a checkpoint's declaration of its scheme, and has the schemes fold its tensors."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any, cast

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.survey import read_config
from tensorcheck.encodings import schemes
from tensorcheck.encodings.folding import Folding
from tensorcheck.encodings.schemes.layer import Config
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.storage.base import FileVersion

OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def fold(group: FileGroup, tensors: Mapping[str, Tensor], is_whole: bool) -> Folding:
    """Raises ReadError if a small tensor that describes a weight cannot be read."""
    config = {"quant_method": "of one rank"} if group.is_of_one_rank else _declaration(group)  # whose layout is its own
    return schemes.fold(tensors, Config(config), _read, is_whole)


def _declaration(group: FileGroup) -> Mapping[str, Any]:
    folder, stem = group.place

    def read(name: str) -> dict[str, Any]:
        path = os.path.join(folder, name)
        config = read_config(group.storage, path) if group.storage.exists(path) else None
        return config if isinstance(config, dict) else {}

    config = read(saves.CONFIG) if saves.MODEL_OF_A_FOLDER.fullmatch(stem) else {}
    for owner in config, config.get("text_config"):
        for key in "quantization", "quantization_config":  # MLX has both, and may keep another scheme's in the second
            if isinstance(owner, dict) and isinstance(owner.get(key), dict):
                return cast(dict[str, Any], owner[key])
    for name, method in OWN_FILES.items() if "adapter" not in stem else ():
        if settings := read(name):
            return {"quant_method": method} | settings
    return {}


def _read(tensor: Tensor) -> bytes:
    (source, offset, _, _), data = tensor.extents[0], bytearray(tensor.size)
    version = source.file if isinstance(source, Member) else source
    with closing(cast(FileVersion, version).reopen()) as file:
        if isinstance(source, Member):
            from tensorcheck.storage import members

            members.fill(file, source, memoryview(data), offset)
        elif data:
            file.fill(memoryview(data), offset)
    return bytes(data)
