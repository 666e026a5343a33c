"""A local file, opened read-only. It is never mapped: a mapped file that shrinks kills the process."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorcheck.errors import ReadError

DANGLING = "a symbolic link whose target is missing"
CHANGED = "the file changed while it was being read; try again once it is complete"


class LocalFile:
    def __init__(self, descriptor: int, path: str) -> None:
        status = os.fstat(descriptor)
        self.descriptor, self.path, self.size, self.version = descriptor, path, status.st_size, _version(status)

    def read(self, offset: int, size: int) -> bytearray:
        """Up to `size` bytes, and fewer only at the end of the file."""
        data = bytearray(max(min(size, self.size - offset), 0))
        self.fill(memoryview(data), offset)
        return data

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                got = os.preadv(self.descriptor, [buffer], offset)
            except OSError as error:
                raise read_error(error.errno, self.path) from None
            if not got:
                raise read_error(None, self.path)
            buffer, offset = buffer[got:], offset + got


def read_error(errno: int | None, path: str | None = None) -> ReadError:
    """A failed read. Without an error number, the file ended early."""
    error = ReadError(os.strerror(errno).lower() if errno else CHANGED)
    error.path = path
    return error


@contextmanager
def open_file(path: str) -> Iterator[LocalFile]:
    """Raises ReadError if the file cannot be read, and on leaving if it has changed."""
    try:
        # Checked before opening, which would wait for a pipe's writer, or release one that waits for its reader.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ReadError("not a regular file; save a pipe or stream to a file first")
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            raise ReadError(DANGLING) from None
        raise read_error(error.errno) from None
    try:
        yield (file := LocalFile(descriptor, path))
        try:
            after = os.stat(path)  # by name: a verdict on a file that has been replaced says nothing of the new one
        except OSError as error:
            raise read_error(None if isinstance(error, FileNotFoundError) else error.errno) from None
        if file.version != _version(after):
            raise ReadError(CHANGED)
    finally:
        os.close(descriptor)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def same_file(a: str | int, b: str | int) -> bool:
    """Each is a path or a descriptor."""
    try:
        return os.path.samestat(os.stat(a), os.stat(b))
    except OSError:
        return False


def is_binary(path: str) -> bool:
    """Every format of weights has a zero byte near its start, and no report has one."""
    with suppress(ReadError), open_file(path) as file:
        return 0 in file.read(0, 4096)
    return False
