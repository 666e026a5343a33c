"""Keras's sharded weights, in which `m.weights.json` lists `m_00000.weights.h5` and those that follow it."""

from collections.abc import Sequence
from dataclasses import replace

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.keras_index import ADVICE, KerasIndex, mismatch
from tensorcheck.checkpoints.load import open_header
from tensorcheck.checkpoints.missing import missing_shards
from tensorcheck.checkpoints.names.shards import KERAS_FIRST_SHARD, KERAS_INDEX
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Header
from tensorcheck.formats.limits import MAX_INDEX_BYTES
from tensorcheck.records import NotChecked
from tensorcheck.rules.shards import MISSING_INDEX
from tensorcheck.storage.location import Location
from tensorcheck.words import counted

VARIABLES = "vars"  # the group in which the model, and each layer, has its own variables under their numbers
MAY_BE_A_SHARD = "whether the rest of its shards and their index are lost; if it is a whole save, name the file itself"


def group_of(folder: Location, stem: str, files: Sequence[Location], were_named: bool) -> FileGroup | None:
    """Joins the index and the shards of one stem, which were found or named. Gives None if they are no shards."""
    index = folder / f"{stem}{KERAS_INDEX}"
    shards = tuple(sorted((file for file in files if file != index), key=lambda file: file.name))
    if index not in files and not index.exists():
        return _of_unlisted(stem, index, shards, were_named)
    group = FileGroup(index, shards, keras_index=index)
    try:
        contents = KerasIndex.parse(index.path, index.read(MAX_INDEX_BYTES, "bytes in an index"))
    except ReadError as error:
        return replace(group, not_checked=(NotChecked(path=index.path, reason=str(error), blocking=True),))
    except ValueError as error:
        return replace(group, findings=(mismatch(str(error), index.path),))
    # Keras opens the first shard whether or not it is listed.
    wanted = {folder / name for names in ([stem + KERAS_FIRST_SHARD], *contents.homes.values()) for name in names}
    present = sorted((file for file in wanted if file.exists()), key=lambda file: file.name)
    absent = wanted.difference(present)
    findings = missing_shards(index.path, len(absent), absent, len(present))
    if index in files:
        return replace(group, files=tuple(present), findings=findings, keras_contents=contents)
    return replace(group, location=index if len(shards) > 1 else shards[0], findings=findings)


def _of_unlisted(stem: str, index: Location, files: tuple[Location, ...], were_named: bool) -> FileGroup | None:
    """Tells shards from the saves of a run, which are numbered alike, but which are whole and repeat each other."""
    first, last = files[0], _header_of(files[-1])
    if not last.tensors:
        return None
    if _lacks_its_start(last) or (len(files) > 1 and _have_other_tensors(_header_of(first), last)):
        return _without_an_index(stem, index, files, were_named)
    if len(files) > 1 or not first.name.endswith(KERAS_FIRST_SHARD):
        return None
    # A first shard that is left alone looks like a whole save. One that was named may be meant as a part.
    gap = NotChecked(path=first.path, reason=MAY_BE_A_SHARD, blocking=not were_named)
    return FileGroup(first, files, not_checked=(gap,))


def _header_of(file: Location) -> Header:
    """Gives an empty one if the file cannot be read, which loading it reports."""
    opened = open_header(file)
    return Header() if isinstance(opened, ReadError) else opened[2]


def _lacks_its_start(header: Header) -> bool:
    """Whether a file is a later shard. A save begins with the model's own variables, or their empty group."""
    names = [tensor.name for tensor in header.tensors]
    if not all(VARIABLES in name.split(".") for name in names):  # an older Keras wrote it, which has no shards
        return False
    own = {name.removeprefix(f"{VARIABLES}.") for name in names}
    if any(map(str.isdecimal, own)):
        return "0" not in own
    return bool(header.top_names) and VARIABLES.encode() not in header.top_names


def _have_other_tensors(first: Header, last: Header) -> bool:
    names = {tensor.name for tensor in first.tensors}
    return bool(names) and names.isdisjoint(tensor.name for tensor in last.tensors)


def _without_an_index(stem: str, index: Location, shards: tuple[Location, ...], were_named: bool) -> FileGroup:
    """One shard that was named may be meant as a part, so for that it is only a note."""
    location = index.parent / f"{stem}_*.weights.h5" if len(shards) > 1 else shards[0]
    problem = f"There is no {index.name} for {counted(len(shards), 'shard')}"
    is_a_part = were_named and len(shards) == 1
    finding = MISSING_INDEX.finding(problem, location.path, severity="note" if is_a_part else None, advice=ADVICE)
    gaps = (NotChecked(path=location.path, reason="the other shards", blocking=False),) if is_a_part else ()
    return FileGroup(location, shards, findings=(finding,), not_checked=gaps, keras_index=index)
