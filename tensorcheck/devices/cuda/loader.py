"""Loads kernels onto a GPU: from the cache, or from numba-cuda when they have to be compiled."""

import importlib.util
from functools import cache as remember

from tensorcheck.devices.runtime import cache
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.errors import DeviceError
from tensorcheck.interop import driver


def require_compiler() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError("CUDA needs numba-cuda; install it with: pip install 'numba-cuda[cu13]' 'numpy<2.5'")


def function(gpu: driver.Gpu, kernel: Kernel, parameters: tuple[type, ...]) -> int:
    """The kernel's handle. The GPU's context must be current."""
    with cache.loading:
        return _load(gpu, kernel, parameters)


@remember
def _load(gpu: driver.Gpu, kernel: Kernel, parameters: tuple[type, ...]) -> int:
    def build() -> bytes:
        from tensorcheck.devices.cuda.compiler import assemble, compile_ptx

        return assemble(compile_ptx(kernel, parameters, gpu.capability), gpu.capability)

    toolchain = cache.version_stamp("numba_cuda", "VERSION"), driver.get("cuDriverGetVersion")
    module = driver.get("cuModuleLoadData", cache.fetch(repr((kernel, parameters, gpu.capability, toolchain)), build))
    return driver.get("cuModuleGetFunction", module, cache.ENTRY.encode())
