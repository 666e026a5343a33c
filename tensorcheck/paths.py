"""Paths and URLs as text.

A local path is spelled as its system spells it. A *way*, which leads from a folder to something in it, has slashes on
every system, as a URL has. So the names in seals, indexes and reports mean the same everywhere.
"""

import os
import posixpath
import re
from collections.abc import Iterable

from tensorcheck import system
from tensorcheck.errors import TensorcheckError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


def is_url(path: str) -> bool:
    return "://" in path and bool(_SCHEME.match(path))


def has_a_url(paths: Iterable[str]) -> bool:
    return any(map(is_url, paths))


def as_typed(given: str | bytes | os.PathLike[str]) -> str:
    """Gives a user's path in the form that a search would give, with the letter case that its name has on the disk."""
    path = os.fsdecode(given)
    if is_url(path) or "\0" in path:
        return path
    path = system.from_a_shell(path)
    name, stored = os.path.basename(path), system.stored_name(path)
    return system.reachable(path.removesuffix(name) + stored if stored.lower() == name.lower() else path)


def join(folder: str, way: str) -> str:
    if is_url(folder):
        return posixpath.join(folder, way)
    return os.path.join(folder, way.replace("/", os.sep))


def slashed(path: str) -> str:
    return path.replace(os.sep, "/")


def stays_inside(way: str) -> bool:
    """Whether a way that a file gives leads down from its folder, as this system would take it."""
    return not os.path.splitdrive(way)[0] and {"", ".", ".."}.isdisjoint(slashed(way).split("/"))


def absolute(path: str) -> str:
    """Gives a path from the root. Only a relative one needs the working directory, which may have been deleted."""
    if os.path.splitdrive(path)[0]:  # D:model lies in that drive's own working directory
        return path if os.path.isabs(path) else os.path.abspath(path)
    try:
        return path if path.startswith("/") or is_url(path) else os.path.join(os.getcwd(), path)
    except FileNotFoundError:
        raise TensorcheckError(f"{path}: the working directory has been deleted; give an absolute path") from None


def below(path: str, folder: str) -> str:
    """Gives the way from a folder to a path that was found in it. Either may be a URL."""
    return posixpath.relpath(f"/{slashed(path)}", f"/{slashed(folder)}")


def relative(path: str) -> str:
    """Gives a path from the working directory if it lies below it, which is how CI services know a file."""
    try:
        inside = path if is_url(path) else os.path.relpath(path)
    except (FileNotFoundError, ValueError):  # the working directory has been deleted, or lies on another drive
        return path
    return os.path.abspath(path) if inside.split(os.sep)[0] == os.pardir else inside
