"""Compiles kernels in other processes, since Numba holds the GIL.

`multiprocessing` will not do: it forks a process that has threads, or else runs the caller's main module again.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from subprocess import DEVNULL, PIPE, Popen

from tensorcheck.devices.runtime.cache import Kernel, TypedKernel

WORTH_A_PROCESS = 1.5  # seconds of compiling, since each process first spends one on loading Numba

Build = Callable[[Kernel, tuple[type, ...]], bytes]


@contextmanager
def shared_out(
    build: Build, efforts: Mapping[TypedKernel, float], cores: int
) -> Iterator[dict[TypedKernel, Callable[[], bytes]]]:
    """Gives for each kernel a function that returns its code. Those that this process is to compile come first."""
    own, *others = _shares(efforts, cores)
    builds: dict[TypedKernel, Callable[[], bytes]] = {key: partial(build, *key) for key in own}
    with ExitStack() as stack:
        for share in others:
            helper = _CompilerProcess(build, share)
            stack.callback(helper.stop)
            builds |= {key: partial(helper.code, key) for key in share}
        yield builds


def start_python(module: str, *arguments: str) -> Popen[bytes]:
    """Runs a module with the import path of this process. Raises OSError in a program that only embeds Python."""
    if "python" not in os.path.basename(sys.executable or "").lower():
        raise OSError("there is no Python to run")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", module, *arguments]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)


def _shares(efforts: Mapping[TypedKernel, float], most: int) -> list[list[TypedKernel]]:
    """Divides kernels among processes. From the hardest down, each goes to the one with the least to do."""
    count = max(min(most, len(efforts), int(sum(efforts.values()) / WORTH_A_PROCESS)), 1)
    shares: list[list[TypedKernel]] = [[] for _ in range(count)]
    for key in sorted(efforts, key=efforts.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(efforts[taken] for taken in share)).append(key)
    return shares


class _CompilerProcess:
    """Compiles a share of the kernels. If it fails, they are compiled here, where any error is reported as usual."""

    def __init__(self, build: Build, share: list[TypedKernel]) -> None:
        self.build = build
        self.process: Popen[bytes] | None = None
        with suppress(OSError):
            self.process = start_python(__name__, pickle.dumps((build, share)).hex())

    @cached_property
    def codes(self) -> dict[TypedKernel, bytes]:
        if self.process:
            output, _ = self.process.communicate()
            with suppress(pickle.UnpicklingError, EOFError):
                return dict(pickle.loads(output))
        return {}

    def code(self, key: TypedKernel) -> bytes:
        return self.codes.get(key) or self.build(*key)

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()


def _serve(request: str) -> None:
    gc.disable()
    build, share = pickle.loads(bytes.fromhex(request))
    sys.stdout.buffer.write(pickle.dumps({key: build(*key) for key in share}))
    sys.stdout.buffer.flush()
    os._exit(0)  # without tearing down LLVM


if __name__ == "__main__":
    _serve(sys.argv[1])
