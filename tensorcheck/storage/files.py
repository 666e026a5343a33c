"""Local files, opened read-only. They are never mapped: a mapped file that shrinks kills the process."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from tensorcheck import system
from tensorcheck.errors import ReadError, TargetIsReadError
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import CHANGED, File, FileVersion, Listing, Storage
from tensorcheck.storage.urls import hub_hint
from tensorcheck.words import absolute

DANGLING = "a symbolic link whose target is missing"
FINE_TICK, COARSE_TICK = 0.025, 2.0  # seconds for which a file system's clock may stand still

_targets: dict[tuple[int, ...], str] = {}  # of the outputs that are being written, by device and inode


class LocalFile(File):
    version: "LocalVersion"

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path, self.version = descriptor, path, LocalVersion(path, os.fstat(descriptor))
        self.size = self.version.size

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(max(min(size, self.size - offset), 0))
        self.fill(memoryview(data), offset)
        return data

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                got = system.read_at(self.descriptor, buffer, offset)
            except OSError as error:
                raise read_error(error.errno, self.path) from None
            if not got:
                raise read_error(None, self.path)
            buffer, offset = buffer[got:], offset + got

    def close(self) -> None:
        os.close(self.descriptor)


class LocalVersion(FileVersion):
    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path, self.status, self.size = path, status, status.st_size

    def __reduce__(self) -> tuple[object, ...]:
        """Another process has another working directory."""
        return LocalVersion, (absolute(self.path), self.status)

    @property
    def identity(self) -> tuple[int, ...]:
        status = self.status
        return status.st_dev, status.st_ino, self.size, status.st_mtime_ns, system.change_time(status)

    def reopen(self) -> LocalFile:
        """Each machine numbers devices and inodes in its own way, so those are left to `verify`."""
        file = _open(self.path)
        if self._differs(file.version.status):
            file.close()
            raise ReadError(CHANGED)
        return file

    def verify(self) -> None:
        try:
            now = os.stat(self.path)  # by name: a verdict on a file that has been replaced says nothing of the new one
        except OSError as error:
            raise read_error(None if isinstance(error, FileNotFoundError) else error.errno) from None
        if self._differs(now) or not os.path.samestat(now, self.status):
            raise ReadError(CHANGED)

    def _differs(self, now: os.stat_result) -> bool:
        """The ctime shows a rewrite or a copy that keeps all else, but chmod, chown and ln move it too."""
        then = self.status
        has_changed = system.change_time(now) != system.change_time(then)
        is_touched = has_changed and system.attributes(now) == system.attributes(then)
        return is_touched or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)

    def label(self) -> tuple[str, str] | None:
        """No program can set a file's ctime. A write within the same tick would keep it, so the tick is waited out."""
        changed = system.change_time(self.status)
        wait = changed / 1e9 + (FINE_TICK if changed % 10**7 else COARSE_TICK) - time.time()
        if wait > COARSE_TICK:
            return None
        if wait > 0:
            time.sleep(wait)
        return os.path.realpath(self.path), f"{self.status.st_ino} {self.size} {self.status.st_mtime_ns} {changed}"


class Local(Storage):
    def open(self, path: str) -> AbstractContextManager[LocalFile]:
        return open_file(path)

    def listing(self, folder: str) -> Listing:
        try:
            status = os.stat(folder)
            found = Listing(status.st_dev << 64 | status.st_ino, {}, [], [])
            with os.scandir(folder) as entries:
                for entry in entries:
                    is_link = entry.is_symlink()
                    if os.path.isdir(entry) if is_link else entry.is_dir():
                        found.folders[entry.name] = os.path.realpath(entry) if is_link else None
                    else:
                        found.files.append(entry.name)
                    if is_link and not os.path.exists(entry):
                        found.gaps.append(NotChecked(path=entry.path, reason=DANGLING, blocking=True))
        except OSError as error:
            raise read_error(error.errno) from None
        return found

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def real(self, folder: str) -> str:
        return os.path.realpath(folder)


LOCAL = Local()


def read_error(errno: int | None, path: str | None = None) -> ReadError:
    """A failed read. Without an error number, the file ended early."""
    return ReadError(os.strerror(errno).lower() if errno else CHANGED).at(path)


@contextmanager
def open_file(path: str) -> Iterator[LocalFile]:
    """Raises ReadError if the file cannot be read, and on leaving if it has changed."""
    with closing(_open(path)) as file:
        yield file
        file.version.verify()


def _open(path: str) -> LocalFile:
    try:
        # Checked before opening, which would wait for a pipe's writer, or release one that waits for its reader.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ReadError("not a regular file; save a pipe or stream to a file first")
        descriptor = system.open_to_read(path)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            raise ReadError(DANGLING) from None
        if isinstance(error, FileNotFoundError):
            raise ReadError(f"{read_error(error.errno)}{hub_hint(path)}") from None
        raise read_error(error.errno) from None
    file = LocalFile(descriptor, path)
    if target := _targets.get(file.version.identity[:2]):
        file.close()
        raise TargetIsReadError(f"will not write over the input, {target}; give another name")
    return file


@contextmanager
def not_to_be_read(target: str) -> Iterator[None]:
    """Makes it an error to open, by whatever name, the file that an output is about to replace."""
    key: tuple[int, ...] = ()
    with suppress(OSError):
        key = LocalVersion(target, os.stat(target)).identity[:2]
        _targets[key] = target
    try:
        yield
    finally:
        _targets.pop(key, None)


def same_file(a: str | int, b: str | int) -> bool:
    """Each is a path or a descriptor."""
    try:
        return os.path.samestat(os.stat(a), os.stat(b))
    except OSError:
        return False
