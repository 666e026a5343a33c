"""The checksums that other tools have left for files, which `--verify` checks."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from tensorcheck import system
from tensorcheck.checkpoints.names.saves import OLLAMA_BLOB
from tensorcheck.checkpoints.names.seals import SUMS_NAME, folders_above, path_in
from tensorcheck.errors import ReadError
from tensorcheck.formats.registry import is_checkpoint_name
from tensorcheck.formats.sums import MAX_SUMS_BYTES, Sum, parse
from tensorcheck.paths import join, slashed, stays_inside
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Algorithm
from tensorcheck.storage.base import FileVersion
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.location import Location
from tensorcheck.words import listed, plural

# Hugging Face knows a large file by its SHA-256, and a small one by its name in Git.
ALGORITHMS: dict[int, Algorithm] = {64: "SHA-256", 40: "Git SHA-1"}
BLOBS, SNAPSHOTS = "blobs", "snapshots"
DOWNLOADS = ".cache/huggingface/download", ".huggingface/download"
MAX_LINKS, MAX_TRIED = 8, 20


class Checksum(NamedTuple):
    origin: str  # in words
    algorithm: Algorithm
    digest: bytes


def from_tag(origin: str, tag: str) -> list[Checksum]:
    """Gives the checksum that a server's tag spells, if any. A mirror may use tags that are no hashes."""
    is_a_hash = len(tag) in ALGORITHMS and re.fullmatch("[0-9a-f]+", tag)
    return [Checksum(origin, ALGORITHMS[len(tag)], bytes.fromhex(tag))] if is_a_hash else []


def of_a_download(location: Location, version: FileVersion) -> list[Checksum]:
    """Gives what the Hub says of a file, what huggingface_hub has noted of a local one, or a blob's own name."""
    if blob := OLLAMA_BLOB.fullmatch(location.name):
        return from_tag("Ollama's store", blob[1])
    if not location.is_local:
        return from_tag("the Hub", version.tag) if location.storage.tags_are_hashes else []
    return _noted(version.path, _metadata_folders(os.path.dirname(version.path)))


def downloads_in(location: Location, names: list[str]) -> list[str]:
    """Names the files that have such checksums. The cache's blobs are met by way of their links."""
    if blobs := list(filter(OLLAMA_BLOB.fullmatch, names)):
        return blobs
    if not location.is_local:
        return names if location.storage.tags_are_hashes else []
    if location.real().name == BLOBS:
        return []
    metadata_folders = _metadata_folders(location.path)
    return [name for name in names if _noted((location / name).path, metadata_folders)]


def _noted(path: str, metadata_folders: Sequence[str]) -> list[Checksum]:
    tag = _noted_tag(os.path.basename(path), metadata_folders)
    in_the_cache = _blob_name(path) or _listed_tag(path)
    return from_tag("the Hugging Face cache", in_the_cache) + from_tag("the download's metadata", tag)


def _listed_tag(path: str) -> str:
    """Gives a file's hash from the cache's list of its commit's files, for a cache without links and blobs."""
    folder, name = os.path.split(path)
    repository, is_in_a_snapshot, inside = f"{slashed(system.real_path(folder))}/{name}".rpartition(f"/{SNAPSHOTS}/")
    commit, _, way = inside.partition("/")
    with suppress(OSError, ReadError, ValueError, LookupError, TypeError, AttributeError):
        if is_in_a_snapshot:
            tree = join(repository, f"trees/{commit}.json")
            entry = _tree(tree, system.status_of(tree).st_mtime_ns)["files"][way]
            return str(entry.get("lfs_sha256") or entry["blob_id"])
    return ""


@lru_cache(1)
def _tree(path: str, modified: int) -> Any:
    return json.loads(Location(LOCAL, path).read(MAX_SUMS_BYTES, "bytes in a list of files"))


def _blob_name(path: str) -> str:
    """Names the cache's blob behind a file. Links are followed one by one, since a blob may be a link too."""
    with suppress(OSError):
        for _ in range(MAX_LINKS):
            folder, name = system.real_path(os.path.dirname(path)), os.path.basename(path)
            repository, kind = os.path.split(folder)
            if kind == BLOBS and os.path.isdir(os.path.join(repository, SNAPSHOTS)):
                return name
            path = os.path.join(folder, os.readlink(path))
    return ""


def _metadata_folders(folder: str) -> list[str]:
    """Lists the folders in which `hf download --local-dir` has left notes on the files of this one."""
    real = system.real_path(folder)
    places = ((top, join(top, downloads)) for top in (real, *folders_above(real)) for downloads in DOWNLOADS)
    return [os.path.join(place, os.path.relpath(real, top)) for top, place in places if os.path.isdir(place)]


def _noted_tag(name: str, metadata_folders: Sequence[str]) -> str:
    """Gives the tag in a download's note on a file, whose lines are the commit, the tag and the time."""
    for folder in metadata_folders:
        lines = Location(LOCAL, os.path.join(folder, f"{name}.metadata")).start(1000).split()
        if len(lines) > 1:
            return lines[1].decode(errors="replace")
    return ""


def read_sums(location: Location, beside: Sequence[str]) -> Iterator[tuple[Location, Checksum] | NotChecked]:
    """Gives the files that a list of sums is about, and what cannot be used of it. `beside` are its neighbours."""

    def gap(reason: str) -> NotChecked:
        return NotChecked(path=location.path, reason=reason, blocking=False)

    try:
        sums, bad = parse(location.read(MAX_SUMS_BYTES, "bytes in a list of checksums"))
    except (ReadError, ValueError) as error:
        yield gap(str(error) if isinstance(error, ReadError) else "it is not text")
        return
    if bad:
        yield gap(f"{plural('line', len(bad))} {listed(list(map(str, bad)))}, where no SHA-256 was found")
    elif not sums:
        yield gap("it holds no SHA-256")
    for (digest, stated), name in zip(sums, _names(location, sums, beside), strict=True):
        if name is None:
            yield gap("a hash without a name, since it is unclear which file it is for")
        elif not stays_inside(name):
            yield gap(f"{stated}, which is not in its folder")
        else:
            yield location.at(path_in(location.parent.path, name)), Checksum(location.name, "SHA-256", digest)


def _names(location: Location, sums: Sequence[Sum], beside: Sequence[str]) -> list[str | None]:
    """Gives the ways from the list's folder to its files. The list may have been made in another folder."""

    def exists(name: str | None) -> bool:
        return bool(name and stays_inside(name) and location.at(path_in(location.parent.path, name)).exists())

    names = [name and posixpath.normpath(name) for _, name in sums]
    if any(map(exists, names[:MAX_TRIED])):
        return names
    match = re.fullmatch(SUMS_NAME, location.name)
    stem = match["stem"] if match else None
    if len(names) == 1 and stem:
        twins = [name for name in beside if os.path.splitext(name)[0] == stem and is_checkpoint_name(name)]
        if exists(stem) or (len(twins) == 1 and not names[0]):
            return [stem if exists(stem) else twins[0]]
    columns = zip(*(name.split("/")[:-1] for name in names if name), strict=False)
    steps = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]  # that all share
    here = location.parent.real().name
    if here in steps:
        steps = steps[: len(steps) - steps[::-1].index(here)]
    elif not (steps and re.fullmatch("([A-Za-z]:)?", steps[0])):  # which is how an absolute path begins
        return names
    return [name and name.split("/", len(steps))[-1] for name in names]
