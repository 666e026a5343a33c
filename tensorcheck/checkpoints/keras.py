"""Keras's sharded weights, in which `m.weights.json` lists `m_00000.weights.h5` and those that follow it.

The index names groups of variables, several of which span shards, so it is not one of those that `shards.py` reads.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.load import open_header
from tensorcheck.checkpoints.missing import missing_shards
from tensorcheck.checkpoints.names.shards import KERAS_INDEX
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import leads_out
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.limits import MAX_INDEX_BYTES
from tensorcheck.records import NotChecked
from tensorcheck.rules.shards import INDEX_MISMATCH, MISSING_INDEX
from tensorcheck.storage.location import Location
from tensorcheck.words import counted

ADVICE = "Keras cannot load these weights. Fetch or save the index and its shards again, together."


def group_of(folder: Location, stem: str, files: Sequence[Location]) -> FileGroup | None:
    """Joins the index and the shards of one stem, which were found or named. Gives None if they are no shards."""
    index = folder / f"{stem}{KERAS_INDEX}"
    shards = tuple(sorted((file for file in files if file != index), key=lambda file: file.name))
    if index not in files and not index.exists():
        return _without_an_index(folder / f"{stem}_*.weights.h5", index, shards) if _are_shards(shards) else None
    group = FileGroup(index, shards, keras_index=index)
    try:
        # Keras opens the first shard whether or not it is listed.
        wanted = {folder / name for name in (f"{stem}_00000.weights.h5", *_listed_in(index))}
    except ReadError as error:
        return replace(group, not_checked=(NotChecked(path=index.path, reason=str(error), blocking=True),))
    except ValueError as error:
        return replace(group, findings=(INDEX_MISMATCH.finding(f"The index {error}", index.path, advice=ADVICE),))
    present = sorted((file for file in wanted if file.exists()), key=lambda file: file.name)
    absent = wanted.difference(present)
    findings = missing_shards(index.path, len(absent), absent, len(present))
    if index in files:
        return replace(group, files=tuple(present), findings=findings)
    return replace(group, location=index if len(shards) > 1 else shards[0], findings=findings)


def _listed_in(index: Location) -> list[str]:
    """Names the shards, or raises ValueError with a phrase that follows "the index"."""
    homes = parse_json(index.read(MAX_INDEX_BYTES, "bytes in an index")).get("weight_map")
    entries = homes.values() if isinstance(homes, dict) else ()
    names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
    if not names or not all(isinstance(name, str) and not leads_out(name) and "/" not in name for name in names):
        raise ValueError("has no weight_map from groups of variables to files in its folder")
    return names


def _are_shards(files: Sequence[Location]) -> bool:
    """Tells shards from the saves of a run, which are numbered alike, but which repeat each other's tensors."""
    if len(files) < 2:
        return False
    first, last = _tensors_in(files[0]), _tensors_in(files[-1])
    return bool(first and last) and first.isdisjoint(last)


def _tensors_in(file: Location) -> set[str]:
    opened = open_header(file)
    return set() if isinstance(opened, ReadError) else {tensor.name for tensor in opened[2].tensors}


def _without_an_index(location: Location, index: Location, shards: tuple[Location, ...]) -> FileGroup:
    problem = f"There is no {index.name} for {counted(len(shards), 'shard')}"
    finding = MISSING_INDEX.finding(problem, location.path, advice=ADVICE)
    return FileGroup(location, shards, findings=(finding,), keras_index=index)
