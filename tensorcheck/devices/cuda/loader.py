"""Loads kernels onto a GPU: from the cache, or from numba-cuda when they have to be compiled."""

import importlib.util

from tensorcheck.devices.runtime import cache
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.errors import DeviceError
from tensorcheck.interop import driver


def require_compiler() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise DeviceError("CUDA needs numba-cuda; install it with: pip install 'numba-cuda[cu13]' 'numpy<2.5'")


def function(gpu: driver.Gpu, kernel: Kernel, parameters: tuple[type, ...]) -> int:
    """Loads a kernel, and gives its handle. The GPU's context must be current."""

    def build() -> bytes:
        from tensorcheck.devices.cuda.compiler import assemble, compile_ptx

        return assemble(compile_ptx(kernel, parameters, gpu.capability), gpu.capability)

    toolchain = cache.version_stamp("numba_cuda", "VERSION"), driver.get("cuDriverGetVersion")
    with cache.loading:
        code = cache.fetch(repr((kernel, parameters, gpu.capability, toolchain)), build)
    return driver.get("cuModuleGetFunction", driver.get("cuModuleLoadData", code), cache.ENTRY.encode())
