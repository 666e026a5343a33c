"""Compiled kernels on disk, so that a warm run never imports Numba.

An entry is machine code, so it is used only if it is intact, was stored under the same key, and could have been
written by no other user. Anything else is a miss.
"""

import contextlib
import hashlib
import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

from tensorcheck import system

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # not by pathlib, which is slow to import
KERNEL_SOURCES = "encodings", "formulas", "devices"  # and dtypes.py
DIGEST_BYTES = 32
ENTRY = "kernel"  # the name of the function in a kernel's machine code

log = logging.getLogger("tensorcheck.compile")

# Held while any device loads a kernel. A forked child would inherit a compile that no thread of its own finishes.
loading = threading.Lock()
system.around_fork(loading.acquire, loading.release)


class Kernel(NamedTuple):
    """The name of a kernel, which is enough to find it in the cache without importing its source."""

    factory: str  # "module:function", below `tensorcheck.devices`
    options: tuple[Hashable, ...]  # the factory's arguments; their repr is part of the cache key

    def define(self) -> Callable[..., Any]:
        import pkgutil

        function: Callable[..., Any] = pkgutil.resolve_name(f"tensorcheck.devices.{self.factory}")(*self.options)
        return function


TypedKernel = tuple[Kernel, tuple[type, ...]]  # a kernel with the types of its parameters


def folder() -> str:
    return os.environ.get("TENSORCHECK_CACHE_DIR") or os.path.join(system.cache_folder(), "tensorcheck")


def fetch(identity: str, build: Callable[[], bytes]) -> bytes:
    """The code that `build` makes, from the cache if it is there. `identity` names the kernel and its hardware."""
    key, path = _entry(identity)
    code = _read(path, key)
    if code is None:
        log.info("compiling kernels for this machine; later runs will reuse them")
        with system.working_directory():  # which Numba and its imports need
            code = build()
        try:
            _write(path, hashlib.sha256(key + code).digest() + code)
        except OSError as error:
            log.warning("cannot keep kernels in %s (%s); set TENSORCHECK_CACHE_DIR", folder(), error.strerror)
    return code


def holds(identity: str) -> bool:
    """Whether there is an entry, which `fetch` may yet refuse."""
    return os.path.exists(_entry(identity)[1])


def _entry(identity: str) -> tuple[bytes, str]:
    key = hashlib.sha256(_toolchain() + identity.encode()).digest()
    return key, os.path.join(folder(), f"{key.hex()[:40]}.kernel")


def version_stamp(package: str, file: str) -> bytes:
    """The file in which a package states its version. Importing it, or `importlib.metadata`, takes far longer."""
    spec = importlib.util.find_spec(package)
    return _contents(os.path.dirname(spec.origin), file) if spec and spec.origin else b""


@cache
def _toolchain() -> bytes:
    folders = (found for top in KERNEL_SOURCES for found in _folders(os.path.join(PACKAGE, top)))
    paths = sorted((place, name) for place, names in folders for name in names if name.endswith(".py"))
    sources = [_contents(*path) for path in ((PACKAGE, "dtypes.py"), *paths)]
    versions = [version_stamp(package, "_version.py") for package in ("numba", "llvmlite")]
    flags = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return hashlib.sha256(b"\0".join([*sources, *versions, ascii(flags).encode()])).digest()


def _folders(top: str) -> Iterator[tuple[str, list[str]]]:
    for place, inner, names in os.walk(top):
        inner[:] = (name for name in inner if name not in ("__pycache__", "schemes"))  # which only choose a decoder
        yield place, names


def _contents(place: str, name: str) -> bytes:
    with open(os.path.join(place, name), "rb", buffering=0) as file:
        return file.readall()


def _read(path: str, key: bytes) -> bytes | None:
    try:
        with open(path, "rb") as file:
            is_private = system.is_private(file.fileno())
            digest, code = file.read(DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if is_private and hashlib.sha256(key + code).digest() == digest else None


def _write(path: str, entry: bytes) -> None:
    os.makedirs(folder(), 0o700, exist_ok=True)
    draft = f"{path}.{os.getpid()}-{threading.get_ident()}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
