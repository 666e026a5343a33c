"""Files that appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO

from tensorcheck.errors import TensorcheckError
from tensorcheck.sources.files import same_file

Creator = Callable[[str], AbstractContextManager[BinaryIO]]


class Abandoned(Exception):
    """Raised inside a `with` block of this module, it leaves the target as it was."""


@contextlib.contextmanager
def write_atomically(path: str, *, may_go_unread: bool = False) -> Iterator[BinaryIO]:
    """Writes beside the target and renames at the end. A device or a pipe, which cannot be replaced, is written to."""
    with _explained(path), contextlib.suppress(*[BrokenPipeError] * may_go_unread):
        if path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as stream:
                yield stream
        else:
            with _draft(path, os.unlink) as draft, _new_file(draft) as file:
                _keep_mode(path, draft)
                yield file


@contextlib.contextmanager
def folder_atomically(path: str) -> Iterator[Creator]:
    """`create(name)` opens a file in the new folder. Only an empty folder is replaced."""
    with _explained(path):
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
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {str(error.strerror).lower()}") from error


@contextlib.contextmanager
def _draft(path: str, remove: Callable[[str], None]) -> Iterator[str]:
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".tensorcheck-{os.urandom(6).hex()}.part")
    try:
        yield draft
        os.replace(draft, target)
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
        shutil.copymode(target, draft)
