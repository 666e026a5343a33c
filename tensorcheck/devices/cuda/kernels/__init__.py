"""The GPU's kernels. Importing them imports numba-cuda, so they are loaded only to compile."""

from collections.abc import Callable
from typing import cast

from numba import cuda

from tensorcheck.devices.cuda.geometry import BLOCK_THREADS
from tensorcheck.devices.jit import Function

cuda_jit = cast(Callable[[Function], Function], cuda.jit)


def bounded_jit(blocks: int) -> Callable[[Function], Function]:
    """Leaves room for that many blocks on a multiprocessor, which caps a thread at 512 / blocks registers."""
    return cast(Callable[[Function], Function], cuda.jit(launch_bounds=(BLOCK_THREADS, blocks)))
