"""Files that appear whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from tensorcheck.errors import TensorcheckError


@contextlib.contextmanager
def write_atomically(path: str) -> Iterator[BinaryIO]:
    """Writes beside the target and renames at the end. A device or a pipe, which cannot be replaced, is written to."""
    try:
        if path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
            with open(path, "wb") as stream:
                yield stream
        else:
            with _draft(os.path.realpath(path)) as file:
                yield file
    except BrokenPipeError:
        pass
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {str(error.strerror).lower()}") from None


@contextlib.contextmanager
def _draft(target: str) -> Iterator[BinaryIO]:
    draft = os.path.join(os.path.dirname(target), f".tensorcheck-{os.urandom(6).hex()}.part")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
