"""Has each tensor that crosses measured once, where it lies."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch._C import _functorch as functorch
from torch._C import _has_storage as has_storage

from tensorcheck import devices, system
from tensorcheck.devices.cpu.meter import CpuMeter
from tensorcheck.devices.meters import HostMeter, Meter, Summaries
from tensorcheck.dtypes import Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.tracing.log import Reading
from tensorcheck.interop.known import Torch

TORCH = Torch(torch)
FLOATS = {kind: dtype for kind, dtype in TORCH.dtypes.items() if dtype.kind is Kind.FLOAT}
PLAIN = torch.Tensor, torch.nn.Parameter
SETTINGS = frozenset((type(None), bool, int, float, str))
PARALLEL_FOR = system.c_function_address("torch_parallel_for", torch._C.__file__)  # since torch 2.10
HOST = -1, 0  # in place of a GPU and its stream


def floats_in(values: Any, found: list[Any], object_depth: int = 0) -> list[Any]:
    """Adds the float and complex tensors among some values, however deep they lie in containers and dataclasses.

    It looks into other objects, such as distributions, if they lie within fewer than `object_depth` of their kind.
    """
    for x in values:
        if isinstance(x, torch.Tensor):
            if x.dtype in FLOATS or x.is_complex():
                found.append(x)
        elif type(x) in SETTINGS:
            continue
        elif isinstance(x, tuple | list):
            floats_in(x, found, object_depth)
        elif isinstance(x, Mapping):
            floats_in(x.values(), found, object_depth)
        elif is_dataclass(x) and not isinstance(x, type):
            floats_in((getattr(x, field.name, None) for field in fields(x)), found, object_depth)
        elif object_depth and not callable(x) and not _is_a_cache(x):
            floats_in(getattr(x, "__dict__", {}).values(), found, object_depth - 1)
    return found


def _is_a_cache(x: object) -> bool:
    """What transformers keeps of earlier tokens has been read when it was made."""
    return any(kind.__name__ == "Cache" for kind in type(x).__mro__)


class Readings:
    """Reads each tensor as it is taken. A later look would miss a NaN that is wiped out in place meanwhile."""

    def __init__(self, device: devices.Choice, threads: int) -> None:
        self._host = devices.select("cpu" if device == "auto" else device, threads=threads)
        self._stays_on_gpu, self._threads = device in ("auto", "cuda"), threads
        self._meters: dict[tuple[int, int], Meter] = {}
        self._known: dict[int, tuple[Callable[[], Any], int, Reading]] = {}  # by id: a weak reference and a version

    def take(self, x: Any, name: str) -> Reading:
        version = None if x.is_inference() else x._version  # which torch counts up at each change in place
        known = self._known.get(id(x))
        if known and known[0]() is x and known[1] == version:
            return known[2]
        values, order, gpu = x, None, x.get_device()
        is_plain = type(x) in PLAIN and x.dtype in FLOATS and x.layout is torch.strided and not x.is_nested
        is_dense = is_plain and has_storage(x) and x.is_contiguous() and not x.is_neg()
        if not (is_dense and (x.is_cpu or (x.is_cuda and self._stays_on_gpu))):
            with torch._C._DisableFuncTorch():
                values, order = self._dense(x, name)
            gpu = values.get_device()
        reading = Reading(name, FLOATS[values.dtype], values.shape, values.numel(), order)
        if version is not None:
            self._known[id(x)] = weakref.ref(x), version, reading
        address = values.data_ptr()
        is_freed = address == reading.dtype.size(values.storage_offset())  # by FSDP, under the views of a weight
        if reading.count and not is_freed:
            place = HOST if gpu < 0 else (gpu, TORCH.stream(gpu))
            (self._meters.get(place) or self._new_meter(place)).read(reading, address)
        return reading

    def end_pass(self) -> None:
        self._known.clear()

    def finish(self) -> list[Callable[[], list[Summaries]]]:
        """Gives a function for each meter, which waits for the summaries of all that was taken since the last time."""
        self.end_pass()
        meters, self._meters = self._meters, {}
        return [meter.finish() for meter in meters.values()]

    def _new_meter(self, place: tuple[int, int]) -> Meter:
        if place == HOST and self._host.name == "cpu":
            self._meters[place] = CpuMeter(PARALLEL_FOR, self._threads)
        elif place == HOST:
            self._meters[place] = HostMeter(self._host)
        else:
            from tensorcheck.devices.cuda.meter import CudaMeter

            self._meters[place] = CudaMeter(*place)
        return self._meters[place]

    def _dense(self, x: Any, name: str) -> tuple[Any, list[int] | None]:
        """Gives a tensor's values as floats that lie side by side, and the order of their axes in memory."""
        while functorch.is_functorch_wrapped_tensor(x):  # under `vmap`, it stands for a whole batch
            x = functorch.get_unwrapped(x)
        try:
            if functorch.is_legacy_batchedtensor(x):
                raise TypeError("it is one of a batch of gradients; use torch.func for those")
            x = TORCH.parts(x.values() if x.is_nested else x)[""]
            x = (x.wait() if hasattr(x, "wait") else x).detach()  # the result of a collective may be on its way
            x = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).resolve_neg()
            order = TORCH.view(x).memory_order
        except TypeError as error:
            raise TensorcheckError(f"cannot trace a tensor of {name or 'the model'}: {error}") from None
        if order and x.permute(order).is_contiguous() and (x.is_cpu or self._stays_on_gpu):
            return x, order
        return (x if self._stays_on_gpu else x.cpu()).contiguous(), None
