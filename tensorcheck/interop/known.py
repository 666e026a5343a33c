"""NumPy, torch and CuPy, through their own attributes. DLPack costs as much time as a GPU needs for 100 MB."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, not_
from typing import Any

import numpy as np

from tensorcheck.dtypes import ARITHMETIC, MAX_VALUE_BYTES, U8, DType
from tensorcheck.interop.library import BY_NUMPY_NAME, FlatArrays, Library, Places, aligned, from_numpy_dtype
from tensorcheck.storage.arrays import Array, dense_strides, unpair


class NumPy(Library):
    def view(self, x: Any) -> Array:
        x = np.asarray(x, x.dtype.newbyteorder("="))
        return Array(x.ctypes.data, from_numpy_dtype(x.dtype), x.shape, x.strides, None, x)

    def new(self, like: Array, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        result = np.empty(shape, dtype.numpy_name)
        return result, result.ctypes.data

    def places(self, xs: Sequence[Any]) -> Places | None:
        layouts = list(map(attrgetter("dtype", "shape", "strides"), xs))
        return Places([x.ctypes.data for x in xs], layouts) if set(map(type, xs)) == {np.ndarray} else None

    def finished(self, result: Any) -> Any:
        return result if result.ndim else result[()]


class Torch(Library):
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.dtypes = {getattr(torch, name): row for name, row in BY_NUMPY_NAME.items() if hasattr(torch, name)}
        self.torch_dtypes = {row: dtype for dtype, row in self.dtypes.items()}

    def view(self, x: Any) -> Array:
        try:
            if x.is_nested:
                raise RuntimeError
            if x.is_neg() or x.is_conj():  # signs that torch has yet to apply
                x = x.resolve_neg().resolve_conj()
            address, shape, dtype = x.data_ptr(), tuple(x.shape), self.dtypes.get(x.dtype)
            if dtype is None:
                return self._pairs(x)
            width = dtype.bits >> 3
            strides = dense_strides(shape, dtype) if x.is_contiguous() else tuple(s * width for s in x.stride())
        except RuntimeError:
            raise TypeError("it is sparse, nested or a wrapper; give a plain tensor of its values") from None
        gpu = x.get_device() if x.is_cuda else None
        if gpu is None and not x.is_cpu:
            raise TypeError(f"it lies on {x.device}, which is neither the CPU nor a CUDA GPU")
        if address == x.storage_offset() * width and x.numel():
            raise TypeError("it has no memory of its own, like a sharded or a freed tensor")
        array = Array(address, dtype, shape, strides, gpu, x)
        return aligned(array) if address % width else array

    def _pairs(self, x: Any) -> Array:
        if str(x.dtype) != "torch.float4_e2m1fn_x2":
            raise TypeError(f"safetensors has no dtype like {x.dtype}")
        return unpair(self.view(x.view(self.torch_dtypes[U8])))

    def new(self, like: Array, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        if dtype is like.dtype and shape == like.shape and like.owner.is_contiguous():
            result = self.torch.empty_like(like.owner)  # in half the time
        else:
            result = like.owner.new_empty(shape, dtype=self.torch_dtypes[dtype])
        return result, result.data_ptr()

    def flat_arrays(self, xs: list[Any]) -> FlatArrays | None:
        """Describes all at once, since a GPU unscales each of a thousand gradients in less time than `view` takes."""
        tensor = self.torch.Tensor
        try:
            addresses, dtypes = list(map(tensor.data_ptr, xs)), [self.dtypes.get(x.dtype) for x in xs]
            is_plain = all(map(tensor.is_contiguous, xs)) and not any(map(tensor.is_neg, xs))
            is_whole = all(addresses) and not any(map(tensor.storage_offset, xs)) and not any(a % 8 for a in addresses)
            if not (is_plain and is_whole and ARITHMETIC.issuperset(dtypes) and len({x.device for x in xs}) == 1):
                return None
        except RuntimeError:
            return None
        gpu, results = self.view(xs[0]).gpu, list(map(self.torch.empty_like, xs))
        strides = {dtype: (dtype.size(1),) for dtype in ARITHMETIC}
        layout: Any = dtypes, list(zip(map(tensor.numel, xs))), list(map(strides.get, dtypes)), repeat(gpu)  # type: ignore[arg-type]
        outs = map(Array, map(tensor.data_ptr, results), *layout, results)
        return FlatArrays(list(map(Array, addresses, *layout, xs)), results, list(outs))

    def places(self, xs: Sequence[Any]) -> Places | None:
        tensor = self.torch.Tensor
        if not set(map(type, xs)) <= {tensor, self.torch.nn.Parameter}:
            xs = [x._local_tensor if self.is_a_piece(x) else x for x in xs]
        try:
            addresses, counts = list(map(tensor.data_ptr, xs)), list(map(tensor.numel, xs))
            is_dense = list(map(tensor.is_contiguous, xs))
        except RuntimeError:
            return None
        # The address of a tensor whose memory was freed is its offset in bytes.
        if min(compress(addresses, counts), default=1) <= MAX_VALUE_BYTES * max(map(tensor.storage_offset, xs)):
            return None
        strided = [] if all(is_dense) else [(x.shape, x.stride()) for x in compress(xs, map(not_, is_dense))]
        kinds = list(map(attrgetter("dtype"), xs)), list(map(tensor.get_device, xs))
        return Places(addresses, (counts, is_dense, strided, kinds))

    def parts(self, x: Any) -> dict[str, Any]:
        torch, x = self.torch, x._local_tensor if self.is_a_piece(x) else x
        if x.layout is torch.sparse_coo:
            x = x.detach().coalesce()
            return {".indices": x.indices(), "": x.values()}
        if x.layout in (torch.sparse_csr, torch.sparse_bsr):
            return {".compressed_indices": x.crow_indices(), ".plain_indices": x.col_indices(), "": x.values()}
        if x.layout in (torch.sparse_csc, torch.sparse_bsc):
            return {".compressed_indices": x.ccol_indices(), ".plain_indices": x.row_indices(), "": x.values()}
        return {"": x}

    def is_a_piece(self, x: Any) -> bool:
        return hasattr(x, "_local_tensor")  # of a DTensor; `to_local` would go through autograd

    def transposed(self, result: Any, axes: list[int]) -> Any:
        return result.permute(axes)

    def stream(self, gpu: int) -> int:
        return int(self.torch._C._cuda_getCurrentRawStream(gpu))  # as Triton does: the public call takes microseconds


class CuPy(Library):
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    def view(self, x: Any) -> Array:
        return aligned(Array(x.data.ptr, from_numpy_dtype(x.dtype), x.shape, x.strides, x.device.id, x))

    def new(self, like: Array, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        with like.owner.device:
            result = self.cupy.empty(shape, dtype.numpy_name)
        return result, result.data.ptr

    def places(self, xs: Sequence[Any]) -> Places | None:
        layouts = list(map(attrgetter("dtype", "shape", "strides", "data.device_id"), xs))
        return Places(list(map(attrgetter("data.ptr"), xs)), layouts)

    def stream(self, gpu: int) -> int:
        return int(self.cupy.cuda.get_current_stream(gpu).ptr)
