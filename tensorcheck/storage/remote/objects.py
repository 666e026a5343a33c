"""A file that is read by range requests."""

import re
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tensorcheck.errors import AbsentError, ForbiddenError, ReadError
from tensorcheck.storage.base import CHANGED, File, FileVersion, Storage
from tensorcheck.storage.urls import public

FORBIDDEN = re.compile("Forbidden|Access Denied")  # gcsfs raises a plain OSError, and says so only in its text
HEAD_BYTES = 64 << 10  # that come with the first request: most headers, and all of a small file


class Stamp(NamedTuple):
    """What a server says of a file."""

    size: int
    tag: str  # which the server changes with the contents, or nothing
    time: str  # of the last change, or nothing


class Remote(Storage):
    @abstractmethod
    def describe(self, url: str) -> Stamp:
        """Asks the server afresh."""

    @abstractmethod
    def fetch(self, url: str, stamp: Stamp, start: int, out: memoryview) -> None:
        """Fills all of `out`."""

    def begin(self, url: str) -> "RemoteFile":
        """Gives the file with its first bytes."""
        file = RemoteFile(self, url, self.describe(url))
        file.head = bytes(file.read(0, HEAD_BYTES))
        return file

    def name_of(self, url: str) -> str:
        """What tells it from every other file, with no secret in it."""
        return url

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        with explained():
            file = self.begin(path)
        yield file
        file.verify()

    def size(self, path: str) -> int:
        with explained():
            return self.describe(path).size

    def exists(self, path: str) -> bool:
        """Whether something may be there. Only a server's word that nothing is there gives False."""
        try:
            with explained():
                try:
                    self.describe(path)
                except FileNotFoundError:
                    return self.is_folder(path)
        except ReadError:
            pass  # whoever opens it will meet the error, and report it
        return True

    def real(self, folder: str) -> str:
        return folder.rstrip("/")


@dataclass(frozen=True)
class Unusable(Remote):
    """For a URL that cannot be read, which must not stop the other paths."""

    reason: str

    def describe(self, *_: Any, **__: Any) -> NoReturn:
        raise ReadError(self.reason)

    fetch = listing = describe

    def is_folder(self, path: str) -> bool:
        return False


@dataclass(eq=False)
class RemoteFile(File, FileVersion):
    """A version of a file at a URL. Once it has been verified, it need not be again until more is fetched."""

    is_remote = True
    storage: Remote
    path: str
    stamp: Stamp
    head: bytes = field(default=b"", repr=False)
    is_verified: bool = False

    def __post_init__(self) -> None:
        self.version, self.size = self, self.stamp.size

    @property
    def identity(self) -> Hashable:
        return self.storage, self.path, self.stamp

    @property
    def caveat(self) -> str | None:
        if self.stamp.tag or self.stamp.time or self.held == self.size:
            return None
        return "whether it was replaced while it was read, since the server sends no ETag or Last-Modified"

    @property
    def held(self) -> int:
        return len(self.head)

    @property
    def tag(self) -> str:
        return self.stamp.tag

    def fill(self, buffer: memoryview, offset: int) -> None:
        held = self.head[offset : offset + len(buffer)]
        buffer[: len(held)] = held
        if len(held) == len(buffer):
            return
        try:
            with explained():
                self.storage.fetch(self.path, self.stamp, offset + len(held), buffer[len(held) :])
        except ReadError:
            self._compare()  # a change is the likelier cause
            raise
        self.is_verified = False

    def reopen(self) -> File:
        return self

    def verify(self) -> None:
        if not self.is_verified:
            self.is_verified = True  # first, so that a reply which ends meanwhile takes it back
            self._compare()

    def _compare(self) -> None:
        try:
            with explained():
                if self.storage.describe(self.path) != self.stamp:
                    raise ReadError(CHANGED)
        except ReadError:
            self.is_verified = False
            raise

    def label(self) -> tuple[str, str] | None:
        """Gives none for a weak tag, or for one that is made of the size and the time, which a rewrite may keep."""
        tag, parts = self.stamp.tag, self.stamp.tag.strip('"').split("-")
        if not tag or tag.startswith("W/") or (parts[1:] and {f"{self.size:x}", str(self.size)}.intersection(parts)):
            return None
        return self.storage.name_of(self.path), f"{self.size} {tag}"


def put(data: bytes, out: memoryview) -> None:
    """Copies a reply that a library has made."""
    if len(data) != len(out):
        raise ReadError(f"the server sent {len(data):,} bytes when asked for {len(out):,}")
    out[:] = data


@contextmanager
def explained() -> Iterator[None]:
    """Turns each library's own errors into ReadError."""
    try:
        yield
    except (ReadError, MemoryError):
        raise
    except FileNotFoundError:
        raise AbsentError("no such file") from None
    except Exception as error:
        is_forbidden = isinstance(error, PermissionError) or FORBIDDEN.match(str(error))
        raise (ForbiddenError if is_forbidden else ReadError)(problem_of(error)) from None


def problem_of(error: Exception) -> str:
    """Gives a library's message as one line, without the secrets of any signed URL that it quotes."""
    problem = re.sub(r"\w+://\S+", lambda url: public(url[0]), " ".join(str(error).split()))
    problem = re.sub(r"\?\S+", "", problem)  # urllib3 quotes a path and its query without their server
    return problem[:300] or type(error).__name__
