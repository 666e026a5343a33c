"""The GPU's kernels. Importing them imports numba-cuda, so they are loaded only to compile."""

from collections.abc import Callable
from typing import cast

from numba import cuda

from tensorcheck.devices.cuda.geometry import BLOCK_THREADS
from tensorcheck.devices.jit import Function

cuda_jit = cast(Callable[[Function], Function], cuda.jit)
# For kernels that memory bounds: room for 8 blocks on a multiprocessor, which caps a thread at 64 registers.
streaming_jit = cast(Callable[[Function], Function], cuda.jit(launch_bounds=(BLOCK_THREADS, 8)))
