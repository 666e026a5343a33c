"""The files beside one that keeps its values in others."""

import os
from contextlib import AbstractContextManager
from typing import NamedTuple

from tensorcheck.errors import ReadError
from tensorcheck.storage.base import File, Storage


class Neighbours(NamedTuple):
    storage: Storage
    path: str  # of that file

    def has(self, name: str) -> bool:
        return self.storage.exists(self._path_of(name))

    def names(self) -> list[str]:
        try:
            return self.storage.listing(os.path.dirname(self.path) or os.curdir).files
        except ReadError:
            return []

    def open(self, name: str) -> AbstractContextManager[File]:
        """In the Hugging Face cache the file and its neighbours are all links, into one other folder."""
        real, path = self.storage.real, self._path_of(name)
        homes = real(os.path.dirname(self.path)), os.path.dirname(real(self.path))
        if not real(path).startswith(tuple(os.path.join(home, "") for home in homes)):
            raise ReadError("it is a link that leads out of the model's folder, so it was not opened")
        return self.storage.open(path)

    def _path_of(self, name: str) -> str:
        return os.path.join(os.path.dirname(self.path), name)
