"""Temporary files, for what may outgrow memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from tensorcheck.errors import TensorcheckError
from tensorcheck.storage.base import FileVersion
from tensorcheck.storage.files import LocalFile

IN_MEMORY_BYTES, READ_BYTES = 8 << 20, 256 << 10


class Spool:
    """Holds bytes in memory, and in a temporary file once they are many. All are appended before any is read."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: "array[float] | memoryview") -> int:
        """Gives the offset at which the data now lies."""
        offset = self.size
        with _explained():
            self.size += self._file.write(data)
            self._file.flush()
        return offset

    def numbers(self, offset: int, size: int) -> Iterator["array[float]"]:
        for start in range(offset, offset + size, READ_BYTES):
            self._file.seek(start)
            yield array("d", self._file.read(min(READ_BYTES, offset + size - start)))


class TemporaryFile(Spool, FileVersion):
    """A copy of some of a file's values, which goes by that file's path. Only this process can read it."""

    identity = None

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        with _explained():
            self._file.rollover()

    def reopen(self) -> LocalFile:
        return LocalFile(os.dup(self._file.fileno()), self.path)

    def verify(self) -> None:
        """No other program can change it."""

    def label(self) -> None:
        return None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TensorcheckError(f"cannot write a temporary file: {error.strerror}; set TMPDIR") from None
