"""The GPU's kernels. Importing them imports numba-cuda, so they are loaded only to compile."""

from collections.abc import Callable
from typing import Any

from tensorcheck.devices.cuda.geometry import BLOCK_THREADS
from tensorcheck.devices.cuda.kernels import intrinsics as intrinsics  # registers this device's overloads
from tensorcheck.devices.jit import Function


def bounded(blocks: int) -> Callable[[Function], Function]:
    """Leaves room for that many blocks on a multiprocessor, which caps a thread at 512 / blocks registers."""

    def mark(kernel: Any) -> Any:
        kernel.launch_bounds = BLOCK_THREADS, blocks  # for `compile_ptx`
        return kernel

    return mark
