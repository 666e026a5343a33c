"""The CUDA driver, through ctypes. Importing numba-cuda or cuda-bindings takes longer than most scans."""

import ctypes
from functools import cache, cached_property
from typing import Any

from tensorcheck import system
from tensorcheck.errors import DeviceError

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY
# CUdevice_attribute, CUpointer_attribute, CUmemPool_attribute and flags, as cuda.h numbers them.
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
POINTER_DEVICE_ORDINAL = 9
POOL_RELEASE_THRESHOLD = 4
EVENT_DISABLE_TIMING = 2
ALLOCATION_PINNED = LOCATION_DEVICE = 1


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(system.CUDA_DRIVER)
    except OSError:
        raise DeviceError("CUDA is not available: no NVIDIA driver is installed") from None
    if status := library.cuInit(0):
        raise DeviceError(f"CUDA is not available: {_explain(library, status)}")
    return library


def _explain(library: ctypes.CDLL, status: int) -> str:
    text = ctypes.c_char_p()
    library.cuGetErrorString(status, ctypes.byref(text))
    return text.value.decode() if text.value else f"error {status}"


@cache
def _function(name: str, arity: int) -> Any:
    try:
        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arity)((name, _library()))
    except AttributeError:
        raise DeviceError(f"the NVIDIA driver is too old: it lacks {name}") from None


def call(name: str, *arguments: Any) -> None:
    """Calls a function of the driver. Every argument is an integer or a pointer."""
    if status := _function(name, len(arguments))(*arguments):
        raise DeviceError(f"CUDA failed in {name}: {_explain(_library(), status)}")


def get(name: str, *arguments: Any) -> int:
    """Calls a function whose first parameter receives an integer or a handle."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


class Gpu:
    """One GPU. Inside `with`, its primary context, which torch and CuPy use too, is the thread's current one."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._handle = ordinal, get("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        self.memory = get("cuDeviceTotalMem_v2", self._handle)
        self.capability = self._attribute(CAPABILITY_MAJOR), self._attribute(CAPABILITY_MINOR)

    def _attribute(self, number: int) -> int:
        return get("cuDeviceGetAttribute", number, self._handle)

    @cached_property
    def _context(self) -> int:
        return get("cuDevicePrimaryCtxRetain", self._handle)

    @cached_property
    def pool(self) -> int:
        """Stream-ordered memory. It keeps freed blocks for reuse, up to a sixteenth of the GPU's memory."""
        properties = (ctypes.c_int32 * 22)(ALLOCATION_PINNED, 0, LOCATION_DEVICE, self.ordinal)  # CUmemPoolProps
        pool = get("cuMemPoolCreate", properties)
        call("cuMemPoolSetAttribute", pool, POOL_RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(self.memory // 16)))
        return pool

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", None)


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def gpus() -> list[Gpu]:
    return [gpu(ordinal) for ordinal in range(get("cuDeviceGetCount"))]


def gpu_holding(address: int) -> Gpu:
    """Gives the GPU of an address. An empty array may have none, and then any GPU will do."""
    return gpu(get("cuPointerGetAttribute", POINTER_DEVICE_ORDINAL, address) if address else 0)


def order_streams(first: int, then: int) -> None:
    """Makes one stream wait for the work that is now queued on another, while the host goes on."""
    if first != then:
        event = get("cuEventCreate", EVENT_DISABLE_TIMING)
        call("cuEventRecord", event, first)
        call("cuStreamWaitEvent", then, event, 0)
        call("cuEventDestroy_v2", event)
