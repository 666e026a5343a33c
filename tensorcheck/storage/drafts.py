"""A copy that is edited out of sight, and then takes its place in one step."""

import contextlib
import fcntl
import glob
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tensorcheck.storage.base import File
from tensorcheck.storage.files import LocalFile, LocalVersion

COPY_BYTES, READ_BYTES = 32 << 20, 8 << 20  # at once, by the kernel and by way of memory
LOCK = "lock"
_sync_data = getattr(os, "fdatasync", os.fsync)  # which holds up the copy less; macOS lacks it


class EditedVersion(LocalVersion):
    """A file of a draft, which is read between the writes of this process."""

    def __init__(self, path: str) -> None:
        super().__init__(path, os.stat(path))

    def reopen(self) -> LocalFile:
        return LocalFile(os.open(self.path, os.O_RDONLY), self.path)

    def verify(self) -> None:
        """No other program knows of it."""


class Draft:
    """Its files lie in `folder`. The disk is given each as it is copied, so that little is left to wait for."""

    def __init__(self, home: str, flusher: ThreadPoolExecutor) -> None:
        self.folder, self._replaced = os.path.join(home, "new"), os.path.join(home, "old")
        self.scratch = os.path.join(home, "scratch")  # for a file that may not be kept
        self._flusher, self._flushes = flusher, list[Future[None]]()
        os.mkdir(self.folder)

    def copy(self, file: File, path: str, advance: Callable[[int], None]) -> None:
        """The copy is open to no more people than the file is."""
        mode = file.version.status.st_mode & 0o777 | 0o600 if isinstance(file, LocalFile) else 0o666
        with open(path, "xb", 0, opener=lambda name, flags: os.open(name, flags, mode)) as out:
            done = 0
            while done < file.size:
                size = _copy_some(file, out.fileno(), done)
                done += size
                advance(size)
                if not self._flushes or self._flushes[-1].done():
                    self._flushes.append(self._flusher.submit(_flush_and_close, os.dup(out.fileno()), _sync_data))

    def put(self, path: str, target: str) -> None:
        """Moves a file or a folder of the draft to its target. A link there is replaced, and not followed."""
        for flush in self._flushes:
            flush.result()
        for folder, _, names in os.walk(path):
            for name in (*names, os.curdir):
                _flush(os.path.join(folder, name))
        _flush(path)
        is_in_the_way = os.path.isdir(path) and os.path.lexists(target)  # no rename replaces that
        try:
            if is_in_the_way:
                os.rename(target, self._replaced)
            os.replace(path, target)
        except BaseException:
            if is_in_the_way and not os.path.lexists(target):
                os.rename(self._replaced, target)
            raise
        with contextlib.suppress(OSError):  # the folder may be one that cannot be read
            _flush(os.path.dirname(target) or os.curdir)


@contextlib.contextmanager
def draft_for(target: str) -> Iterator[Draft]:
    """Gives a hidden draft beside the target, having removed any that a killed run left for the same target."""
    folder, name = os.path.split(target)
    stem = os.path.join(folder, f".tensorcheck-{zlib.crc32(os.fsencode(name)):08x}-")
    for other in glob.glob(f"{glob.escape(stem)}*.part"):
        with contextlib.suppress(OSError), open(os.path.join(other, LOCK), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    home, flusher = f"{stem}{os.urandom(6).hex()}.part", ThreadPoolExecutor(1)
    try:
        os.mkdir(home, 0o700)
        with open(os.path.join(home, LOCK), "xb") as lock:
            with contextlib.suppress(OSError):  # where there are no locks, no other run can take this one either
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield Draft(home, flusher)
    finally:
        flusher.shutdown(wait=False, cancel_futures=True)
        shutil.rmtree(home, ignore_errors=True)


def _copy_some(file: File, out: int, offset: int) -> int:
    """The kernel's copy shares blocks where the file system can. If it fails, plain reads and writes say why."""
    if isinstance(file, LocalFile) and hasattr(os, "copy_file_range"):
        with contextlib.suppress(OSError):
            if size := os.copy_file_range(file.descriptor, out, COPY_BYTES, offset, offset):
                return size
    return os.pwrite(out, file.read(offset, READ_BYTES), offset)


def _flush(path: str) -> None:
    _flush_and_close(os.open(path, os.O_RDONLY))


def _flush_and_close(descriptor: int, sync: Callable[[int], None] = os.fsync) -> None:
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
