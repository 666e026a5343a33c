"""Has each tensor that crosses measured once, where it lies, and in few calls of its device."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch._C import _functorch as functorch
from torch._C import _has_storage as has_storage

from tensorcheck import devices
from tensorcheck.devices.meters import HostMeter, Meter, Summaries
from tensorcheck.dtypes import Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.tracing.log import Reading
from tensorcheck.interop.known import Torch

TORCH = Torch(torch)
FLOATS = {kind: dtype for kind, dtype in TORCH.dtypes.items() if dtype.kind is Kind.FLOAT}
PLAIN = torch.Tensor, torch.nn.Parameter
SETTINGS = frozenset((type(None), bool, int, float, str))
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
    """Holds tensors until `flush`, since one launch for many costs the host far less than one for each.

    A tensor that is changed in place cannot wait. So what a module makes is read at once until it has been seen to stay
    as it was, and always if it has been seen to change.
    """

    def __init__(self, device: devices.Choice, threads: int, reads_all: bool) -> None:
        self._host = devices.select("cpu" if device == "auto" else device, threads=threads)
        self._stays_on_gpu, self._threads, self._reads_all = device in ("auto", "cuda"), threads, reads_all
        self._meters: dict[tuple[int, int], Meter] = {}
        self._known: dict[int, tuple[Callable[[], Any], int, Reading]] = {}  # by id: a weak reference and a version
        self._held: list[tuple[Reading, object, Meter | None]] = []  # with its source, and the meter that it awaits
        self._held_bytes = self._inner_bytes = 0  # in all, and inside the present block
        self._stays: dict[object, bool] = {}  # by source

    def take(self, x: Any, name: str, source: object, is_inner: bool) -> Reading:
        """`source` stands for the code that made the tensor, from one step to the next."""
        version = _version_of(x)
        known = self._known.get(id(x))
        if known and known[0]() is x and known[1] == version:
            known[2].is_inner &= is_inner
            return known[2]
        values, order, gpu = x, None, x.get_device()
        is_plain = type(x) in PLAIN and x.dtype in FLOATS and x.layout is torch.strided and not x.is_nested
        is_dense = is_plain and has_storage(x) and x.is_contiguous() and not x.is_neg()
        if not (is_dense and (x.is_cpu or (x.is_cuda and self._stays_on_gpu))):
            with torch._C._DisableFuncTorch():
                values, order = self._dense(x, name)
            gpu = values.get_device()
        place = HOST if gpu < 0 else (gpu, TORCH.stream(gpu))
        meter = self._meters.get(place) or self._new_meter(place)
        reading = Reading(name, FLOATS[values.dtype], values.shape, values.numel(), order, values, version, is_inner)
        if version is not None:
            self._known[id(x)] = weakref.ref(x), version, reading
        if values is not x:
            reading.version = _version_of(values)
        can_wait = reading.version is not None and self._stays.get(source)
        if not can_wait:
            meter.read(_addressed([reading]))
        self._held.append((reading, source, meter if can_wait else None))
        size = values.nbytes
        self._held_bytes += size
        self._inner_bytes += size * is_inner
        if self._held_bytes > meter.room:
            self.flush()
        return reading

    def end_block(self, has_outputs: bool) -> None:
        """What leaves a large block vouches for the tensors inside it. Those of small blocks are read together."""
        few_bytes = min([meter.few_bytes for meter in self._meters.values()], default=0)
        if self._held_bytes > few_bytes:
            self.flush(may_pass_over=has_outputs and self._inner_bytes > few_bytes and not self._reads_all)
        self._inner_bytes = 0

    def flush(self, may_pass_over: bool = False) -> None:
        """Has the held tensors read. With `may_pass_over`, inner ones are read only if the others are not finite."""
        held, self._held, self._held_bytes = self._held, [], 0
        waiting: dict[Meter, list[Reading]] = {}
        for reading, source, meter in held:
            if reading.version is None or reading.tensor._version != reading.version:
                self._stays[source] = False
            elif meter:
                waiting.setdefault(meter, []).append(reading)
            else:
                self._stays.setdefault(source, True)
        for meter, readings in waiting.items():
            readings = _addressed(readings)
            if may_pass_over and len(waiting) == 1:
                meter.read([x for x in readings if not x.is_inner], [x for x in readings if x.is_inner])
            else:
                meter.read(readings)
        for reading, _, _ in held:
            reading.tensor = None

    def end_pass(self) -> None:
        self.flush()
        self._known.clear()

    def finish(self) -> list[Callable[[], list[Summaries]]]:
        """Gives a function for each meter, which waits for the summaries of all that was taken since the last time."""
        self.end_pass()
        meters, self._meters = self._meters, {}
        return [meter.finish() for meter in meters.values()]

    def _new_meter(self, place: tuple[int, int]) -> Meter:
        if place == HOST:
            self._meters[place] = HostMeter(self._host, self._threads)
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


def _version_of(x: Any) -> int | None:
    """Gives the number that torch counts up at each change in place, which it does not in inference mode."""
    return None if x.is_inference() else x._version


def _addressed(readings: list[Reading]) -> list[Reading]:
    """Gives those that have values. FSDP frees a weight's memory under its views, which leaves them their offset."""
    for reading in readings:
        reading.address = reading.tensor.data_ptr()
    return [x for x in readings if x.count and x.address != x.dtype.size(x.tensor.storage_offset())]
