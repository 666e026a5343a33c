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
from tensorcheck.storage.base import Storage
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


def read_seal(storage: Storage, path: str) -> Seal:
    """Raises ReadError if it cannot be read, is damaged, or has a later version."""
    try:
        with storage.open(path) as file:
            if file.size > MAX_SEAL_BYTES:
                raise limits.beyond(MAX_SEAL_BYTES, "bytes in a seal")
            files = parse(file.read(0, file.size))
    except ValueError as error:
        raise ReadError(f"the seal {error}").at(path) from None
    except ReadError as error:
        raise error.at(path) from None
    if (name := os.path.basename(path)) != SEAL:  # a file may have been renamed together with its seal
        files[0] = files[0]._replace(name=name.removesuffix(f".{SEAL}"))
    return Seal(path, files)


def write_seal(seal: Seal) -> None:
    if len(data := encode(seal.files)) > MAX_SEAL_BYTES:
        raise limits.beyond(MAX_SEAL_BYTES, "bytes in a seal").at(seal.path)
    with write_file(seal.path) as file:
        file.write(data)


def find_sealed(storage: Storage, path: str) -> tuple[Seal, SealedFile] | None:
    """Gives the nearest seal that lists a file, which may be gone, and its entry. Raises as `read_seal` does."""
    folder, name = os.path.split(path)
    for place in filter(storage.exists, (seal_of_file(path), os.path.join(folder, SEAL), *seals_above(folder))):
        seal = read_seal(storage, place)
        for file in seal.files:
            its_folder, its_name = os.path.split(seal.path_of(file))
            if its_name == name and storage.real(its_folder) == storage.real(folder):
                return seal, file
    return None


def files_to_seal(storage: Storage, top: str) -> Iterator[str]:
    """Gives the paths of all files in a folder and below it, but for seals and what is hidden. Raises ReadError."""
    inside = os.path.join(storage.real(top), "")

    def skips(name: str, target: str | None) -> bool:
        return is_hidden_folder(name) or (target or "").startswith(inside)

    for folder in walk(storage, top, set(), skips):
        if isinstance(folder, NotChecked):
            raise ReadError(folder.reason).at(folder.path)
        yield from (os.path.join(folder.path, name) for name in folder.names if is_sealable(name))
