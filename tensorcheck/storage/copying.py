"""Copies large files into a draft at the speed of the disk."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tensorcheck import system
from tensorcheck.storage.base import File
from tensorcheck.storage.files import LocalFile, LocalVersion

COPY_BYTES, READ_BYTES = 32 << 20, 8 << 20  # at once, by the kernel and by way of memory


class EditedVersion(LocalVersion):
    """A file of a draft, which is read between the writes of this process."""

    def __init__(self, path: str) -> None:
        super().__init__(path, system.status_of(path))

    def reopen(self) -> LocalFile:
        return LocalFile(system.open_to_read(self.path), self.path)

    def verify(self) -> None:
        """No other program knows of it."""


class Copier:
    """Copies files, and flushes them meanwhile so that little is left to wait for at the end."""

    def __init__(self) -> None:
        self._flusher, self._flushes = ThreadPoolExecutor(1), list[Future[None]]()

    def copy(self, file: File, path: str, advance: Callable[[int], None]) -> None:
        """Copies a file to a new path, which is open to no more people than the file is."""
        mode = file.version.status.st_mode & 0o777 | 0o600 if isinstance(file, LocalFile) else 0o666
        with open(path, "xb", 0, opener=lambda name, flags: os.open(name, flags, mode)) as out:
            done = 0
            while done < file.size:
                size = _copy_some(file, out.fileno(), done)
                done += size
                advance(size)
                if not self._flushes or self._flushes[-1].done():
                    self._flushes.append(self._flusher.submit(_flush_and_close, os.dup(out.fileno())))

    def wait(self) -> None:
        """Raises the OSError of any write that the disk has refused."""
        for flush in self._flushes:
            flush.result()

    def close(self) -> None:
        self._flusher.shutdown(wait=False, cancel_futures=True)


def _copy_some(file: File, out: int, offset: int) -> int:
    """Copies the next bytes, by the kernel if it can share blocks, or else by plain reads and writes."""
    copied = system.copy_at(file.descriptor, out, COPY_BYTES, offset) if isinstance(file, LocalFile) else 0
    return copied or system.write_at(out, file.read(offset, READ_BYTES), offset)


def _flush_and_close(descriptor: int) -> None:
    try:
        system.sync_data(descriptor)
    finally:
        os.close(descriptor)
