"""Reads and writes seals, and says which files one is to cover."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorcheck.checkpoints.names.seals import SEAL, is_hidden_folder, is_sealable, path_in, seal_of_file, seals_above
from tensorcheck.checkpoints.walk import walk
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.seal import MAX_SEAL_BYTES, SealedFile, encode, parse
from tensorcheck.records import NotChecked
from tensorcheck.storage.location import Location
from tensorcheck.storage.outputs import write_file


class Seal(NamedTuple):
    path: str
    files: Sequence[SealedFile]

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def is_of_a_folder(self) -> bool:
        return os.path.basename(self.path) == SEAL

    def path_of(self, file: SealedFile) -> str:
        return path_in(self.folder, file.name)


def read_seal(location: Location) -> Seal:
    """Raises ReadError if it cannot be read, is damaged, or has a later version."""
    try:
        files = parse(location.read(MAX_SEAL_BYTES, "bytes in a seal"))
    except ValueError as error:
        raise ReadError(f"the seal {error}").at(location.path) from None
    except ReadError as error:
        raise error.at(location.path) from None
    if location.name != SEAL:  # a file may have been renamed together with its seal
        files[0] = files[0]._replace(name=location.name.removesuffix(f".{SEAL}"))
    return Seal(location.path, files)


def write_seal(seal: Seal) -> None:
    if len(data := encode(seal.files)) > MAX_SEAL_BYTES:
        raise limits.beyond(MAX_SEAL_BYTES, "bytes in a seal").at(seal.path)
    with write_file(seal.path) as file:
        file.write(data)


def find_sealed(file: Location) -> tuple[Seal, SealedFile] | None:
    """Gives the nearest seal that lists a file, which may be gone, and its entry. Raises as `read_seal` does."""
    places = seal_of_file(file.path), (file.parent / SEAL).path, *seals_above(file.parent.path)
    for seal in (read_seal(place) for place in map(file.at, places) if place.exists()):
        for sealed in seal.files:
            listed = file.at(seal.path_of(sealed))
            if listed.name == file.name and listed.parent.real() == file.parent.real():
                return seal, sealed
    return None


def files_to_seal(top: Location) -> Iterator[str]:
    """Gives the paths of all files in a folder and below it, but for seals and what is hidden. Raises ReadError."""
    inside = (top.real() / "").path

    def skips(name: str, target: str | None) -> bool:
        return is_hidden_folder(name) or (target or "").startswith(inside)

    for folder in walk(top, set(), skips):
        if isinstance(folder, NotChecked):
            raise ReadError(folder.reason).at(folder.path)
        yield from ((folder.location / name).path for name in folder.names if is_sealable(name))
