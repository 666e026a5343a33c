"""The plain bytes of a compressed file, in a temporary file that has no name.

Such a file can only be read from its start, and its headers lie among its values. A copy lets one pass serve for both.
"""

import io
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple, cast

from tensorcheck import system
from tensorcheck.compressions import inflating
from tensorcheck.errors import LimitError, ReadError, TensorcheckError
from tensorcheck.records import Breach, Flaw
from tensorcheck.storage.base import AFTER_A_JOB, File, FileVersion
from tensorcheck.storage.files import LocalFile, LocalVersion
from tensorcheck.storage.spool import TemporaryFile
from tensorcheck.streams import PositionedStream

FREE_BYTES, MAX_RATIO = 250_000_000, 100  # a file may inflate to so many bytes, plus so many times its own
MAX_COPIES = 3  # at once, which is as many models as a command compares
STEP, REMOTE_STEP = 1 << 20, 8 << 20


class _Copy(NamedTuple):
    file: TemporaryFile
    flaw: Flaw | None


_copies: dict[Hashable, _Copy] = {}  # the latest to be used comes last
_lock = threading.RLock()


class Inflated(FileVersion):
    """The plain form of a compressed file. Only the latest copies are kept, and one that was dropped is made again."""

    def __init__(self, packed: FileVersion, most: int) -> None:
        """Raises LimitError if it has over `most` bytes. If it has a `flaw`, it ends where that was met."""
        self.packed, self.path, self.most = packed, packed.path, most
        copy = self._copy()
        self.size, self.flaw = copy.file.size, copy.flaw

    @property
    def identity(self) -> Hashable:
        return self.packed.identity, "inflated"

    @property
    def has_checksum(self) -> bool:
        return True

    def reopen(self) -> LocalFile:
        file = self._copy().file.reopen()
        file.version = cast(LocalVersion, self)  # so that what is found in it refers to this, and not to one copy
        return file

    def verify(self) -> None:
        self.packed.verify()

    def label(self) -> tuple[str, str] | None:
        return self.packed.label()

    def _copy(self) -> _Copy:
        with _lock:
            copy = _copies.pop(self.identity, None)
            while len(_copies) >= MAX_COPIES:
                del _copies[next(iter(_copies))]
            _copies[self.identity] = copy = copy or _inflate(self.packed, self.most)
            return copy


def allowed_for(packed_bytes: int) -> int:
    return FREE_BYTES + MAX_RATIO * packed_bytes


def too_large() -> LimitError:
    return LimitError.beyond(FREE_BYTES, f"inflated bytes, plus {MAX_RATIO} for each that is stored")


def _inflate(packed: FileVersion, most: int) -> _Copy:
    try:
        with closing(packed.reopen()) as file:
            copy = TemporaryFile(packed.path)
            return _Copy(copy, _write_inflated(file, copy, most))
    except ReadError:
        raise
    except MemoryError:
        raise ReadError("its compression asks for more memory than there is") from None
    except TensorcheckError as error:  # a full disk, which need not stop the other files of a store
        raise ReadError(str(error)) from None


def _write_inflated(file: File, copy: TemporaryFile, most: int) -> Flaw | None:
    """Fills the copy as far as the file is sound. A second thread writes each piece while the next is inflated."""
    raw, size = _FileStream(file), 0
    packed = io.BufferedReader(raw, REMOTE_STEP if file.version.is_remote else STEP)
    plain, damage = inflating(bytes(file.read(0, 8)), packed)
    written: Future[int] | None = None
    with ThreadPoolExecutor(1, "tensorcheck") as writer:
        try:
            while piece := plain.read1(STEP):
                size += len(piece)
                if size > min(most, allowed_for(raw.position)):
                    raise too_large()
                if written:
                    written.result()
                written = writer.submit(copy.append, memoryview(piece))
        except EOFError:
            return Flaw(Breach.TRUNCATED, f"The file ends after {file.size:,} bytes, inside its compressed data")
        except damage as error:
            return Flaw(Breach.CHECKSUM_MISMATCH, f"Its compressed data is damaged ({str(error)[:200]})")
        finally:
            if written:
                written.result()
    return None


class _FileStream(PositionedStream):
    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self.file = file

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: self.size - self.position]
        self.file.fill(room, self.position)
        self.position += len(room)
        return len(room)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it


AFTER_A_JOB.append(_copies.clear)
system.after_fork(_after_fork)
