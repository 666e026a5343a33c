"""Local files, opened read-only. They are never mapped: a mapped file that shrinks kills the process."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from tensorcheck import system
from tensorcheck.errors import ReadError, TargetIsReadError
from tensorcheck.paths import absolute
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import CHANGED, File, FileVersion, Listing, Storage
from tensorcheck.storage.urls import hub_hint

DANGLING = "a symbolic link whose target is missing"
MAX_NAME = 255  # characters
FINE_TICK, COARSE_TICK = 0.025, 2.0  # seconds for which a file system's clock may stand still

_targets: dict[tuple[int, ...], str] = {}  # of the outputs that are being written, by their `inode`


class LocalFile(File):
    version: "LocalVersion"

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path, self.version = descriptor, path, LocalVersion(path, system.status_of(descriptor))
        self.size = self.version.size

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                got = system.read_at(self.descriptor, buffer, offset)
            except OSError as error:
                raise read_error(error, self.path) from None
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
    def inode(self) -> tuple[int, int]:
        """The device and the inode, which all versions of the file share."""
        return self.status.st_dev, self.status.st_ino

    @property
    def identity(self) -> tuple[int, ...]:
        return *self.inode, self.size, self.status.st_mtime_ns, system.change_time(self.status)

    def reopen(self) -> LocalFile:
        """Opens it unless its size or times differ. Inodes are left to `verify`, as each machine numbers its own."""
        file = _open(self.path)
        if self._differs(file.version.status):
            file.close()
            raise ReadError(CHANGED)
        return file

    def verify(self) -> None:
        try:
            now = system.status_of(self.path)  # by name, since a verdict on a replaced file says nothing of the new one
        except OSError as error:
            raise read_error(None if isinstance(error, FileNotFoundError) else error) from None
        if self._differs(now) or not os.path.samestat(now, self.status):
            raise ReadError(CHANGED)

    def _differs(self, now: os.stat_result) -> bool:
        """Whether it has been written since. A new ctime shows that, unless chmod, chown or ln explains it."""
        then = self.status
        has_changed = system.change_time(now) != system.change_time(then)
        is_touched = has_changed and system.attributes(now) == system.attributes(then)
        return is_touched or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)

    def label(self) -> tuple[str, str] | None:
        """Stamps it with its ctime, which any change moves on a disk that keeps one.

        A write within the same tick would keep it, so the tick is waited out.
        """
        changed = system.change_time(self.status)
        wait = changed / 1e9 + (FINE_TICK if changed % 10**7 else COARSE_TICK) - time.time()
        if wait > COARSE_TICK or not changed:
            return None
        if wait > 0:
            time.sleep(wait)
        return system.real_path(self.path), f"{self.status.st_ino} {self.size} {self.status.st_mtime_ns} {changed}"


class Local(Storage):
    def open(self, path: str) -> AbstractContextManager[LocalFile]:
        return open_file(path)

    def listing(self, folder: str) -> Listing:
        try:
            status = os.stat(system.reachable(folder))
            found = Listing(status.st_dev << 64 | status.st_ino, {}, [], [])
            with os.scandir(system.reachable(folder, MAX_NAME)) as entries:
                for entry in entries:
                    is_link = system.is_link(entry)
                    if os.path.isdir(entry) if is_link else entry.is_dir():
                        found.folders[entry.name] = system.real_path(entry.path) if is_link else None
                    else:
                        found.files.append(entry.name)
                    if is_link and not os.path.exists(entry):
                        path = os.path.join(folder, entry.name)
                        found.gaps.append(NotChecked(path=path, reason=DANGLING, blocking=True))
        except OSError as error:
            raise read_error(error) from None
        return found

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(system.reachable(path))

    def exists(self, path: str) -> bool:
        return os.path.lexists(system.reachable(path))

    def real(self, folder: str) -> str:
        return system.real_path(folder)


LOCAL = Local()


def read_error(error: OSError | None, path: str | None = None) -> ReadError:
    """A failed read. Without an error, the file ended early."""
    return ReadError(system.explain(error) if error else CHANGED).at(path)


@contextmanager
def open_file(path: str) -> Iterator[LocalFile]:
    """Raises ReadError if the file cannot be read, and on leaving if it has changed."""
    with closing(_open(path)) as file:
        yield file
        file.version.verify()


def _open(path: str) -> LocalFile:
    file = peek_at(path)
    if target := _targets.get(file.version.inode):
        file.close()
        raise TargetIsReadError(f"will not write over the input, {target}; give another name")
    return file


def peek_at(path: str) -> LocalFile:
    """Opens even a file that an output is about to replace, to see whether it is an input."""
    try:
        # Checked before opening, which would wait for a pipe's writer, or release one that waits for its reader.
        if not stat.S_ISREG(os.stat(system.reachable(path)).st_mode):
            raise ReadError("not a regular file; save a pipe or stream to a file first")
        descriptor = system.open_to_read(path)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and system.is_link(path):
            raise ReadError(DANGLING) from None
        if isinstance(error, FileNotFoundError):
            raise ReadError(f"{read_error(error)}{hub_hint(path)}") from None
        raise read_error(error) from None
    return LocalFile(descriptor, path)


@contextmanager
def not_to_be_read(target: str) -> Iterator[None]:
    """Makes it an error to open, by whatever name, the file that an output is about to replace."""
    key: tuple[int, ...] = ()
    with suppress(OSError):
        key = LocalVersion(target, system.status_of(target)).inode
        _targets[key] = target
    try:
        yield
    finally:
        _targets.pop(key, None)


def same_file(a: str | int, b: str | int) -> bool:
    """Each is a path or a descriptor."""
    try:
        return os.path.samestat(system.status_of(a), system.status_of(b))
    except OSError:
        return False
