"""Says what a file that a search has met is: weights that can be read, something that is not read, or no tensors."""

from enum import IntEnum
from typing import NamedTuple

from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.seals import is_list_of_sums
from tensorcheck.checkpoints.names.shards import KERAS_FIRST_SHARD, KERAS_INDEX, is_index_name
from tensorcheck.errors import ReadError, TargetIsReadError
from tensorcheck.formats import foreign, registry
from tensorcheck.formats.base import Format, OpenFile
from tensorcheck.storage.location import Location


class Tier(IntEnum):
    """Weights of a later tier are taken for a copy if they lie with those of an earlier one."""

    SAFETENSORS = 0
    PYTORCH = 1
    EXPORT = 2  # any other format that is read, but for those below
    OTHER_FRAMEWORK = 3
    ARCHIVE = 4
    UNREAD = 5


class Unread(NamedTuple):
    """A file that is listed and not read. If it holds a model's only weights, the job is incomplete."""

    kind: str
    is_weights: bool = False
    may_be_weights: bool = True  # so that it counts as weights in the folder of a model or a save


OTHER_PICKLE = Unread("a pickle that is not named as weights")
UNFINISHED = "an unfinished download or save"


def is_of_safetensors(name: str) -> bool:
    return registry.is_safetensors_name(name.lower().rpartition(".index.")[0] if is_index_name(name) else name)


def identify(file: Location) -> Tier | Unread | None:
    """Says what a file is, or None if it holds no tensors. It is opened unless its name settles the matter."""
    name = file.name
    if is_of_safetensors(name):
        return Tier.SAFETENSORS
    if saves.UNFINISHED.fullmatch(name):
        return unfinished(name)
    if is_index_name(name) or registry.folder_format_of(name):
        return Tier.PYTORCH
    if name.endswith(KERAS_INDEX) and _is_an_index_of_keras(file):
        return Tier.OTHER_FRAMEWORK
    claimed = registry.format_named(name)
    if claimed and not (claimed is registry.PYTORCH and registry.VAGUE_NAME.fullmatch(name)):
        return _tier_of(claimed)
    leftover = _by_name("a leftover or a compressed copy", name) if saves.LEFTOVER.fullmatch(name) else None
    if leftover and not saves.ARCHIVE.fullmatch(name):
        return leftover
    if foreign.is_spared(name):
        return None
    is_named_as_weights = bool(claimed or saves.OTHER_FORMAT.fullmatch(name) or foreign.MODEL_ARCHIVE.fullmatch(name))
    try:
        with file.open() as opened:
            start = bytes(opened.read(0, registry.SNIFF_BYTES))
            is_an_archive = not claimed and _is_archive(opened, start)
            if is_an_archive and _holds_weights(opened, start, name):
                is_a_piece = saves.PIECE_OF_AN_ARCHIVE.fullmatch(name)
                return Unread("a piece of an archive", is_weights=True) if is_a_piece else Tier.ARCHIVE
            if leftover:
                return leftover
            if is_named_as_weights:
                return _as_named(opened, start, file)
            return _by_contents(opened, start, name, is_an_archive)
    except TargetIsReadError:  # an earlier output, which this job is about to write again
        return None
    except ReadError as error:  # which the reader will explain, if it matters
        is_a_file = not file.is_local or file.is_file()
        if is_named_as_weights or (is_a_file and saves.SURELY_WEIGHTS.fullmatch(name)):
            return Tier.EXPORT
        return Unread(f"a file that cannot be opened ({error})", may_be_weights=False) if is_a_file else None


def unfinished(name: str) -> Unread:
    return _by_name(UNFINISHED, name)


def _is_an_index_of_keras(file: Location) -> bool:
    """Other programs use such names too. An index that is damaged is known by its first shard."""
    first_shard = file.parent / (file.name.removesuffix(KERAS_INDEX) + KERAS_FIRST_SHARD)
    return first_shard.exists() or b'.weights.h5"' in file.start(registry.SNIFF_BYTES)


def _is_archive(opened: OpenFile, start: bytes) -> bool:
    if not foreign.container_of(start):
        return False
    from tensorcheck.formats.containers import is_archive

    return is_archive(opened, start)


def _holds_weights(opened: OpenFile, start: bytes, name: str) -> bool:
    """Whether an archive's name or its first members show weights."""
    from tensorcheck.formats.containers import holds_weights

    return bool(foreign.MODEL_ARCHIVE.fullmatch(name) or holds_weights(opened, start))


def _as_named(opened: OpenFile, start: bytes, file: Location) -> Tier | Unread:
    """Identifies a file that is named as weights. A pointer or a damaged file is left for the reader to report."""
    found, name = registry.format_of(start), file.name
    if not found and registry.format_named(name) is registry.PYTORCH and registry.ends_as_pytorch(opened):
        return Tier.PYTORCH
    if found and found is not registry.PICKLE and _is_sure(found, start):
        return _tier_of(found)
    is_a_container = found or start.startswith(b"PK")
    kind = foreign.kind_named(file.path) if is_a_container else registry.other_kind(start, file.path)
    if kind:
        return Unread(kind, not saves.DATA.fullmatch(name) or foreign.names_weights(start))
    if not is_a_container and saves.DATA.fullmatch(name):
        return Unread("a file without weights")
    return Tier.EXPORT


def _by_contents(opened: OpenFile, start: bytes, name: str, is_an_archive: bool) -> Tier | Unread | None:
    found = None if is_an_archive else registry.format_of(start)
    if found is registry.PICKLE and not foreign.names_weights(start):
        return OTHER_PICKLE
    if found and _is_sure(found, start):
        return _tier_of(found)
    if kind := foreign.container_of(start):
        if not is_an_archive and registry.ends_as_pytorch(opened):
            return Tier.PYTORCH
        return Unread(f"{kind} whose first members show no weights", may_be_weights=False)
    if kind := foreign.kind_of(start, name):
        return Unread(kind, is_weights=True)
    if saves.ARCHIVE.fullmatch(name):
        return Unread(foreign.NO_ARCHIVE, may_be_weights=False)
    if saves.PICKLE.fullmatch(name):
        return OTHER_PICKLE
    if foreign.holds_no_tensors(start.replace(b"\0", b"\n") if is_list_of_sums(name) else start):
        return None
    is_weights = bool(saves.SURELY_WEIGHTS.fullmatch(name))
    return Unread(foreign.UNKNOWN, is_weights, is_weights)


def _is_sure(found: Format, start: bytes) -> bool:
    """Whether first bytes prove their format. TensorFlow's saved models begin as ONNX would at version 1."""
    return found is not registry.ONNX or start[1] > 1


def _tier_of(found: Format) -> Tier:
    if found in (registry.HDF5, registry.FLAX):
        return Tier.OTHER_FRAMEWORK
    return Tier.PYTORCH if found in (registry.PYTORCH, registry.SAFETENSORS) else Tier.EXPORT


def _by_name(kind: str, name: str) -> Unread:
    return Unread(kind, not saves.DATA.fullmatch(name))
