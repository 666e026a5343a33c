"""Scans a checkpoint, and writes the hashes of its files beside it."""

import os
from dataclasses import fields, replace

from tensorcheck import system
from tensorcheck.checkpoints.find import find, groups_of
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.manifest import Manifest
from tensorcheck.checkpoints.names.seals import SEAL, is_seal_name, name_in, seal_of_file
from tensorcheck.checkpoints.seals import Seal, files_to_seal, write_seal
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.formats.seal import block_bytes_for
from tensorcheck.paths import is_url
from tensorcheck.records import ScanReport
from tensorcheck.records.seals import SealReport
from tensorcheck.rules.policy import Policy
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.location import locate
from tensorcheck.storage.urls import public


def place_for(path: str, force: bool) -> str:
    """Gives the path of the seal, or refuses before anything is read."""
    if is_url(path):
        raise TensorcheckError(f"cannot seal {public(path)}: seal a local copy, and upload the seal with it")
    if is_seal_name(os.path.basename(path)):
        raise TensorcheckError(f"{path} is a seal; name the file or the folder that it is for")
    if not os.path.isdir(path):
        _size_of(path)
    place = os.path.join(path, SEAL) if os.path.isdir(path) else seal_of_file(path)
    if os.path.lexists(place) and not force:
        raise TensorcheckError(f"{place} exists; `tensorcheck scan` verifies it, and `seal --force` replaces it")
    if os.path.lexists(place) and not (os.path.isfile(place) or system.is_link(place)):
        raise TensorcheckError(f"will not write a seal over {place}, which is not a regular file")
    if not os.access(os.path.dirname(place) or os.curdir, os.W_OK):
        raise TensorcheckError(f"cannot write {place}: the folder is read-only")
    return place


def seal(path: str, place: str, policy: Policy, force: bool, reader: Reader) -> SealReport:
    """Scans and seals. One pass does both, so the bytes that passed are the bytes that are sealed."""
    scanner, paths = Scanner(reader, Cache(None), Selection(), policy), _files_of(path)
    scanner.manifest = Manifest(replaced_seal=locate(place))
    sizes = {file: _size_of(file) for file in paths}
    total = sum(sizes.values())
    for file, size in sizes.items():
        scanner.manifest.note(locate(file), new_block_bytes=block_bytes_for(size, total))
    scan = scanner.report(scanner.scan_paths([path]))
    report = SealReport(**{field.name: getattr(scan, field.name) for field in fields(ScanReport)})
    by_place = {_place_of(own.path): own for own in scanner.measurer.hasher.for_a_new_seal}
    hashed = {file: by_place[_place_of(file)] for file in paths if _place_of(file) in by_place}
    if not (scan.passed or force) or not paths or len(hashed) < len(paths):
        return replace(report, can_be_forced=len(hashed) == len(paths) > 0)
    reader.confirm(own.version for own in hashed.values() if own.version)
    if os.path.isdir(path) and _files_of(path) != paths:
        raise TensorcheckError(
            f"{path}: files were added or removed while it was being read; try again once it is complete"
        )
    files = [own.sealed_as(name_in(os.path.dirname(place), file)) for file, own in hashed.items()]
    write_seal(Seal(place, files))
    return replace(report, written=place, sealed=tuple(file.name for file in files), sealed_bytes=total)


def _files_of(path: str) -> list[str]:
    """Gives the files to seal: a folder's, or a file and those that it loads, such as shards or external data."""
    if os.path.isdir(path):
        return list(files_to_seal(locate(path)))
    checkpoints = load(groups_of(find([path]), []), Selection())
    versions = (version for checkpoint in checkpoints for file in checkpoint.files for version in file.versions)
    return list(dict.fromkeys([path, *(version.path for version in versions if not version.member)]))


def _place_of(path: str) -> tuple[str, str]:
    """Gives one key for a file, by whatever link to its folder the scan has reached it."""
    return system.real_path(os.path.dirname(path)), os.path.basename(path)


def _size_of(path: str) -> int:
    try:
        with LOCAL.open(path) as file:
            return file.size
    except ReadError as error:
        raise error.at(path) from None
