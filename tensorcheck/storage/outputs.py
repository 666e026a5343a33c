"""Files that appear whole or not at all, and logs that appear line by line."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import BinaryIO

from tensorcheck.errors import TensorcheckError
from tensorcheck.storage.files import same_file

Creator = Callable[[str], AbstractContextManager[BinaryIO]]


class Abandoned(Exception):
    """Raised inside a `with` block of this module, it leaves the target as it was."""


@contextlib.contextmanager
def write_atomically(path: str, *, may_go_unread: bool = False) -> Iterator[BinaryIO]:
    """Writes beside the target and renames at the end. A device or a pipe, which cannot be replaced, is written to."""
    with explained(path), contextlib.suppress(BrokenPipeError) if may_go_unread else contextlib.nullcontext():
        if _is_special(path):
            with open(path, "wb") as stream:
                yield stream
        else:
            with _draft(path, os.unlink) as draft, _new_file(draft) as file:
                _keep_mode(path, draft)
                yield file


@contextlib.contextmanager
def write_gradually(path: str) -> Iterator[Callable[[bytes], None]]:
    """What is written outlasts an interruption: in the target, or in TARGET.partial if that spares an older one."""
    if _is_special(path):
        with write_atomically(path, may_go_unread=True) as stream:
            yield partial(_send, stream)
        return
    target = os.path.realpath(path)
    visible, size = f"{target}.partial" if os.path.exists(target) else target, 0
    with explained(path), _beside(target, os.unlink) as draft:
        with open(draft, "xb", buffering=0) as file:
            _keep_mode(path, draft)

            def write(data: bytes) -> None:
                nonlocal size
                try:
                    _send(file, data)
                except BaseException:
                    file.truncate(size)
                    raise
                if data and not size:
                    os.replace(draft, visible)
                size += len(data)

            yield write
            os.fsync(file.fileno())
        if size and visible != target:
            os.replace(visible, target)


def _send(stream: BinaryIO, data: bytes) -> None:
    rest = memoryview(data)
    with contextlib.suppress(BrokenPipeError):
        while rest:
            rest = rest[stream.write(rest) :]
        stream.flush()


def _is_special(path: str) -> bool:
    return path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def folder_atomically(path: str) -> Iterator[Creator]:
    """`create(name)` opens a file in the new folder. Only an empty folder is replaced."""
    import shutil

    with explained(path):
        if os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
            raise TensorcheckError(f"will not write a folder over {path}, which is not an empty folder")
        if same_file(path, os.curdir):
            raise TensorcheckError(f"will not replace {path}, which is the working directory; name a new folder")
        with _draft(path, shutil.rmtree) as draft:

            def create(name: str) -> AbstractContextManager[BinaryIO]:
                os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
                return _new_file(os.path.join(draft, name))

            os.mkdir(draft)
            _keep_mode(path, draft)
            yield create


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {str(error.strerror).lower()}") from error


@contextlib.contextmanager
def _draft(path: str, remove: Callable[[str], None]) -> Iterator[str]:
    with _beside(target := os.path.realpath(path), remove) as draft:
        yield draft
        os.replace(draft, target)


@contextlib.contextmanager
def _beside(target: str, remove: Callable[[str], None]) -> Iterator[str]:
    draft = os.path.join(os.path.dirname(target), f".tensorcheck-{os.urandom(6).hex()}.part")
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            remove(draft)


@contextlib.contextmanager
def _new_file(path: str) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _keep_mode(target: str, draft: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
