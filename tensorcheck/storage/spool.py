"""Results that may outgrow memory."""

import tempfile
import weakref
from array import array
from collections.abc import Iterator

from tensorcheck.errors import TensorcheckError

IN_MEMORY_BYTES, READ_BYTES = 8 << 20, 256 << 10


class Spool:
    """float64 numbers, which move to a temporary file once they are many. All are appended before any is read."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, numbers: "array[float]") -> None:
        try:
            self.size += self._file.write(numbers)
            self._file.flush()
        except OSError as error:
            raise TensorcheckError(f"cannot keep results in a temporary file: {error.strerror}; set TMPDIR") from None

    def read(self, offset: int, size: int) -> Iterator["array[float]"]:
        for start in range(offset, offset + size, READ_BYTES):
            self._file.seek(start)
            yield array("d", self._file.read(min(READ_BYTES, offset + size - start)))
