"""From a NumPy, torch, CuPy or other library's array to an `Array`, without copying its values."""

import math
from dataclasses import replace
from typing import Any

from tensorcheck.dtypes import DTYPES, DType
from tensorcheck.sources import dlpack
from tensorcheck.sources.arrays import Array, dense_strides

# ml_dtypes gives each F4 or F6 value a byte of its own.
BY_NUMPY_NAME = {row.numpy_name: row if row.bits >= 8 else replace(row, bits=8) for row in DTYPES.values()}


def as_array(x: Any) -> Array:
    """Raises TypeError, with the reason, for anything that cannot be read."""
    array = _view(x)
    width = array.dtype.size(1)
    if array.gpu is not None and width and math.gcd(array.address, *(stride for _, stride in array.axes)) % width:
        raise TypeError("its values are not aligned, which a GPU requires")
    return array


def _view(x: Any) -> Array:
    import numpy as np

    if isinstance(x, np.ndarray | np.generic):
        values = np.asarray(x, x.dtype.newbyteorder("="))
        return Array(values.ctypes.data, _dtype(values.dtype), values.shape, values.strides, None, values)
    if hasattr(x, "__dlpack__"):
        return dlpack.borrow(_plain_tensor(x) if hasattr(x, "resolve_neg") else x)
    if interface := getattr(x, "__cuda_array_interface__", None):
        from tensorcheck.devices.cuda import driver

        dtype, shape, address = _dtype(np.dtype(interface["typestr"])), tuple(interface["shape"]), interface["data"][0]
        strides = tuple(interface.get("strides") or dense_strides(shape, dtype))
        gpu = driver.gpu_holding(address)
        with gpu:
            driver.order_streams(first=interface.get("stream") or dlpack.DEFAULT_STREAM, then=dlpack.DEFAULT_STREAM)
        return Array(address, dtype, shape, strides, gpu.ordinal, x)
    raise TypeError(f"expected an array (NumPy, DLPack or CUDA array interface), not {type(x).__name__}")


def _plain_tensor(tensor: Any) -> Any:
    """torch does not share a tensor that records gradients, and shares a lazily negated one without its sign."""
    return (tensor.detach() if tensor.requires_grad else tensor).resolve_conj().resolve_neg()


def _dtype(dtype: Any) -> DType:
    if dtype.name not in BY_NUMPY_NAME or not dtype.isnative:
        raise TypeError(f"safetensors has no dtype like {dtype}")
    return BY_NUMPY_NAME[dtype.name]
