"""Calls h5py and tensorstore in helper processes, since a damaged file may crash them or make them loop.

A helper opens no file. It asks for the bytes that it needs, so it serves a URL or an archive's member as well.
"""

import atexit
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from tensorcheck import system
from tensorcheck.errors import OtherFormatError, ReadError, missing_extra
from tensorcheck.libraries.protocol import PATIENCE, receive, send

START = "import sys; sys.path[:] = sys.argv[2:]; from tensorcheck.libraries.helper import serve; serve(sys.argv[1])"
EXTRAS = {"h5py": ("reading HDF5", "hdf5"), "tensorstore": ("reading Orbax or Zarr", "jax")}
FREE_READS, BYTES_PER_READ = 1000, 256  # a library that asks more often than this for its bytes goes in circles

Read = Callable[[int, int], bytes | bytearray]  # by an offset and a size


class RefusedError(Exception):
    """The library has raised an error, so it takes the bytes for damaged."""


class _Helper:
    """A process that has imported one library, and answers one call at a time."""

    def __init__(self, library: str) -> None:
        if not find_spec(library):
            raise OtherFormatError(str(missing_extra(*EXTRAS[library])))
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy then starts sooner
        command, pipe = [sys.executable, "-c", START, library, *map(str, sys.path)], subprocess.PIPE
        try:
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env)
        except OSError as error:
            raise ReadError(f"cannot start a process for {library}: {error.strerror}") from None

    def call(self, request: object, read: Read, most_reads: int) -> tuple[str, Any]:
        """Gives the kind of the last reply, and what it holds."""
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        with suppress(EOFError, OSError, ValueError, TypeError, OverflowError, MemoryError):
            send(requests, request)
            for _ in range(most_reads):
                kind, value = receive(replies)
                if kind != "read":
                    return kind, value
                send(requests, read(*value))
        return "died", None

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:
            pass


_idle: defaultdict[str, list[_Helper]] = defaultdict(list)


def call(library: str, function: str, read: Read, size: int, *arguments: object) -> Any:
    """Calls a function of this package's module for the library, with a stream of `size` bytes and the arguments.

    Raises RefusedError, or ReadError if the library gave no answer.
    """
    try:
        helper, is_fresh = _idle[library].pop(), False
    except IndexError:
        helper, is_fresh = _Helper(library), True
    kind, start = "died", time.monotonic()
    try:
        kind, value = helper.call((function, size, arguments), read, FREE_READS + size // BYTES_PER_READ)
    finally:
        if kind == "died":
            helper.stop()
        else:
            _idle[library].append(helper)
    if kind == "died" and not is_fresh and time.monotonic() - start < PATIENCE:  # an earlier file may have harmed it
        return call(library, function, read, size, *arguments)
    if kind == "died":
        raise ReadError(f"{library} crashed on it, or made no progress for {PATIENCE} s, so it may well be damaged")
    if kind == "refused":
        raise RefusedError(value)
    if kind == "unread":
        raise ReadError(value)
    return value


def _stop_all() -> None:
    while _idle:
        for helper in _idle.popitem()[1]:
            helper.stop()


atexit.register(_stop_all)
system.after_fork(_idle.clear)
