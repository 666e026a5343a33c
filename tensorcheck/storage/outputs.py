"""The one way in which a command writes: a draft is built out of sight, and then takes its target's name.

A link at the target is replaced and never followed, and a file that the job reads is never replaced.
"""

import contextlib
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from tensorcheck import system
from tensorcheck.errors import TensorcheckError
from tensorcheck.patterns import regex
from tensorcheck.storage.files import not_to_be_read

DRAFT_NAME = regex(r"\.tensorcheck-[0-9a-f]{8}-[0-9a-f]{12}\.part")
LOCK = "lock"
DRAFT_ROOM = 160  # characters, for the paths inside a draft


class Abandoned(Exception):
    """Raised inside a `with` block of this module, it leaves the target as it was."""


class Draft:
    """A hidden folder beside the target. Build the file or the folder at `path`, and then `put` it in place."""

    def __init__(self, home: str) -> None:
        self.path = os.path.join(home, "new")
        self.scratch = os.path.join(home, "scratch")  # for a file that may not be kept
        self._replaced = os.path.join(home, "old")

    def put(self, path: str, target: str) -> None:
        """Syncs a file or a folder of the draft, and moves it to its target."""
        for folder, _, names in os.walk(path):
            for name in (*names, os.curdir):
                system.sync(os.path.join(folder, name))
        system.sync(path)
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
            system.sync(os.path.dirname(target) or os.curdir)


@contextlib.contextmanager
def draft_for(target: str) -> Iterator[Draft]:
    """Gives a draft, and removes what is left of it at the end. It first removes any that a killed run left."""
    import glob
    import shutil

    folder, name = os.path.split(target)
    stem = system.reachable(os.path.join(folder, f".tensorcheck-{zlib.crc32(os.fsencode(name)):08x}-"), DRAFT_ROOM)
    for other in glob.glob(f"{glob.escape(stem)}*.part"):
        with contextlib.suppress(OSError):
            with open(os.path.join(other, LOCK), "r+b") as lock:
                system.lock(lock, wait=False)
            shutil.rmtree(other)
    home = f"{stem}{os.urandom(6).hex()}.part"
    with explained(target), not_to_be_read(target):
        try:
            os.mkdir(home, 0o700)
            with open(os.path.join(home, LOCK), "xb") as lock:
                with contextlib.suppress(OSError):  # where there are no locks, no other run can take this one either
                    system.lock(lock, wait=True)
                yield Draft(home)
        finally:
            shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def write_file(path: str, *, may_go_unread: bool = False) -> Iterator[BinaryIO]:
    """Gives a file to write, which appears whole or not at all. A device or a pipe is written to directly."""
    if is_a_stream(path):
        closed_pipes = [BrokenPipeError] if may_go_unread else []
        with explained(path), contextlib.suppress(*closed_pipes), open(path, "ab") as stream:
            yield stream
        return
    with draft_for(path) as draft:
        with open(draft.path, "xb") as file:
            _keep_mode(path, draft.path)
            yield file
        draft.put(draft.path, path)


@contextlib.contextmanager
def write_folder(path: str) -> Iterator[str]:
    """Gives a new folder to fill, which appears whole or not at all. Only an empty folder is replaced."""

    def check_is_free() -> None:
        if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
            raise TensorcheckError(f"will not write a folder over {path}, which is not an empty folder")

    path = path.rstrip(os.sep) or path
    with draft_for(path) as draft:
        check_is_free()
        os.mkdir(draft.path)
        _keep_mode(path, draft.path)
        yield draft.path
        check_is_free()
        draft.put(draft.path, path)


@contextlib.contextmanager
def write_log(path: str) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that appends. It outlasts an interruption, at `partial_of` the path if a file is there."""
    if is_a_stream(path):
        with write_file(path, may_go_unread=True) as stream:
            yield partial(_send, stream)
        return
    visible, size = partial_of(path) if os.path.lexists(path) else path, 0
    with draft_for(path) as draft, open(system.create(draft.path), "wb", buffering=0) as file:
        _keep_mode(path, draft.path)

        def write(data: bytes) -> None:
            nonlocal size
            try:
                _send(file, data)
            except BaseException:
                file.truncate(size)
                raise
            if data and not size:
                draft.put(draft.path, visible)
            size += len(data)

        yield write
        if size:
            draft.put(visible, path)


def partial_of(path: str) -> str:
    return f"{path}.partial"


def is_a_stream(path: str) -> bool:
    """Whether the path names a device, a pipe or an open descriptor. A folder counts too, and then fails to open."""
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return is_special or path.endswith(os.sep) or bool(system.DESCRIPTOR_PATH.fullmatch(path))


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {system.explain(error)}") from error


def _send(stream: BinaryIO, data: bytes) -> None:
    rest = memoryview(data)
    with contextlib.suppress(BrokenPipeError):
        while rest:
            rest = rest[stream.write(rest) :]
        stream.flush()


def _keep_mode(target: str, draft: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        system.set_mode(draft, stat.S_IMODE(os.stat(target).st_mode))
