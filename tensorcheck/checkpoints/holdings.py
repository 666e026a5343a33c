"""Sorts the files of one folder by what can be done with them."""

import os
from dataclasses import dataclass, field
from enum import IntEnum

from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import is_index_name
from tensorcheck.checkpoints.walk import is_safetensors_name
from tensorcheck.errors import ReadError
from tensorcheck.formats import foreign, registry
from tensorcheck.storage.base import Storage


class Tier(IntEnum):
    """Weights of a later tier are taken for a copy if they lie with those of an earlier one."""

    SAFETENSORS = 0
    PYTORCH = 1
    EXPORT = 2  # any other format that is read
    UNREAD = 3


@dataclass
class Files:
    safetensors: list[str] = field(default_factory=list)  # and their indexes
    readable: dict[str, Tier] = field(default_factory=dict)  # in the other formats
    unread: dict[str, str] = field(default_factory=dict)  # each with what it is


def is_of_safetensors(name: str) -> bool:
    return is_safetensors_name(name) or (is_index_name(name) and ".safetensors.index" in name.lower())


def sort(storage: Storage, folder: str, names: list[str], is_code: bool) -> Files:
    """In a folder of code, only safetensors count. A file whose name says too little is opened."""
    files = Files()
    for name in names:
        if is_of_safetensors(name):
            files.safetensors.append(name)
        elif not is_code and (found := _sorted(storage, folder, name)) is not None:
            if isinstance(found, Tier):
                files.readable[name] = found
            else:
                files.unread[name] = found
    return files


def _sorted(storage: Storage, folder: str, name: str) -> Tier | str | None:
    claimed = registry.format_named(name)
    if saves.UNFINISHED.fullmatch(name):
        return "an unfinished download or save"
    if is_index_name(name) or saves.METADATA.fullmatch(name) or saves.RANK_DATA.fullmatch(name):
        return Tier.PYTORCH
    if claimed and not (claimed is registry.PYTORCH and registry.VAGUE_NAME.fullmatch(name)):
        return Tier.PYTORCH if claimed is registry.PYTORCH else Tier.EXPORT
    if claimed or saves.OTHER_FORMAT.fullmatch(name):
        return _sniffed(storage, os.path.join(folder, name))
    if saves.PICKLE.fullmatch(name):
        return "a pickle that is not named as weights"
    return "a leftover or a compressed copy" if saves.LEFTOVER.fullmatch(name) else None


def _sniffed(storage: Storage, path: str) -> Tier | str:
    """What cannot be opened, or is a pointer in the place of weights, is left for the reader to explain."""
    try:
        with storage.open(path) as file:
            start = bytes(file.read(0, registry.SNIFF_BYTES))
            found = registry.format_of(start)
            if not found and registry.format_named(path) is registry.PYTORCH and registry.ends_as_pytorch(file):
                return Tier.PYTORCH
    except ReadError:
        return Tier.EXPORT
    if found and found is not registry.PICKLE:
        return Tier.PYTORCH if found is registry.PYTORCH else Tier.EXPORT
    if kind := foreign.kind_named(path) if found or start.startswith(b"PK") else registry.other_kind(start, path):
        return kind
    is_data = not found and not start.startswith(b"PK") and saves.DATA.fullmatch(os.path.basename(path))
    return "a file without weights" if is_data else Tier.EXPORT
