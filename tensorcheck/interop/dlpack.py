"""DLPack, the C structures through which array libraries lend each other memory."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorcheck import dtypes
from tensorcheck.storage.arrays import Array, dense_strides, unpair

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType
DEFAULT_STREAM = 1  # CUDA's legacy default stream, on which arrays are read

# By DLDataTypeCode and bits.
DTYPES = {
    **{(0, row.bits): row for row in (dtypes.I8, dtypes.I16, dtypes.I32, dtypes.I64)},
    **{(1, row.bits): row for row in (dtypes.U8, dtypes.U16, dtypes.U32, dtypes.U64)},
    **{(2, row.bits): row for row in (dtypes.F16, dtypes.F32, dtypes.F64)},
    (4, 16): dtypes.BF16,
    **{(5, row.bits): row for row in (dtypes.C64, dtypes.C128)},
    (6, 8): dtypes.BOOL,
    (10, 8): dtypes.F8_E4M3,
    (11, 8): dtypes.F8_E4M3FNUZ,
    (12, 8): dtypes.F8_E5M2,
    (13, 8): dtypes.F8_E5M2FNUZ,
    (14, 8): dtypes.F8_E8M0,
}
CODES = {row: code for (code, _), row in DTYPES.items()}
F4_PAIRS = 17, 4, 2  # code, bits and lanes of torch's float4_e2m1fn_x2


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(producer: Any) -> Array:
    """The producer's memory. On a GPU, the producer makes the default stream wait for the work that it has queued."""
    place, ordinal = producer.__dlpack_device__()
    if place not in (CPU, CUDA, CUDA_PINNED, CUDA_MANAGED):
        raise TypeError("it lies on a device that is neither the CPU nor a CUDA GPU")
    gpu = int(ordinal) if place in (CUDA, CUDA_MANAGED) else None
    try:
        capsule = producer.__dlpack__() if gpu is None else producer.__dlpack__(stream=DEFAULT_STREAM)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"its library cannot share it: {error}") from error
    # The capsule is left unconsumed, so it releases the memory itself when the array drops it.
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, address = tuple(tensor.shape[: tensor.ndim]), tensor.data + tensor.byte_offset
    paired = (tensor.code, tensor.bits, tensor.lanes) == F4_PAIRS
    dtype = dtypes.U8 if paired else DTYPES.get((tensor.code, tensor.bits * tensor.lanes))
    if dtype is None or (tensor.lanes > 1 and not paired):
        raise TypeError(f"safetensors has no dtype like {getattr(producer, 'dtype', 'this one')}")
    strides = dense_strides(shape, dtype)
    if tensor.strides:  # CuPy divides a negative stride as if it were unsigned, which wrapping around undoes
        strides = tuple(ctypes.c_int64(stride * dtype.size(1)).value for stride in tensor.strides[: tensor.ndim])
    array = Array(address, dtype, shape, strides, gpu, capsule)
    return unpair(array) if paired else array


def place_of(array: Array) -> tuple[int, int]:
    return (CPU, 0) if array.gpu is None else (CUDA, array.gpu)


def lend(array: Array) -> Any:
    """A capsule that keeps the array alive. NumPy makes it, for the sake of its deleter, and never reads the values."""
    layout = {"data": (array.address, False), "shape": array.shape, "strides": array.strides}
    interface = {"version": 3, "typestr": f"<u{array.dtype.size(1)}", **layout}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, array=array)).__dlpack__()
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.code, (tensor.device_type, tensor.device_id) = CODES[array.dtype], place_of(array)
    return capsule
