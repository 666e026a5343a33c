"""A checkpoint's tensors as a state dict of lazy ones: decoded, unconverted from GGUF, or with an adapter applied."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from tensorcheck.commands.diff.changes import Change, LowRank
from tensorcheck.commands.probe.lazy import SMALL_VALUES, Lazy, LazyValues
from tensorcheck.devices.base import Device
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F32, Kind
from tensorcheck.encodings.quantised import Quantised
from tensorcheck.encodings.views import Derived, DerivedTensor
from tensorcheck.execution import plan
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.tracing.readings import TORCH
from tensorcheck.execution.values import Values
from tensorcheck.formulas import COPY
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.arrays import Array

LEAST_QUANTISED_ERROR = 0.03  # which FP8 has, and 8 bits with one scale for a whole matrix


class Weights:
    """Reads for one model. Floats come as F32, which holds every narrower kind exactly."""

    def __init__(self, reader: Reader, store: LazyValues) -> None:
        self.reader, self.store = reader, store
        self._small: dict[Tensor, Any] = {}

    def plain(self, tensors: Mapping[str, Tensor], changes: Mapping[str, Sequence[Change]]) -> dict[str, Any]:
        """Gives the tensors under their keys, with an adapter's changes to some of them."""
        self._read_small(tensors.values())
        state = {}
        for name, tensor in tensors.items():
            if tensor.dtype.kind is not Kind.FLOAT:
                state[name] = self._exact(tensor)
            elif changes.get(name):
                state[name] = self._lazy(tensor.shape, partial(self._changed, tensor, changes[name]), [tensor])
            else:
                state[name] = self._lazy(tensor.shape, partial(self._floats, tensor), [tensor])
        return state

    def unconverted(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
        """Undoes llama.cpp's converter. Each pair is a part of an original tensor, and what that has become."""
        by_name = defaultdict[str, list[tuple[Derived, Tensor]]](list)
        for part, stored in pairs:
            derived = part.derived if isinstance(part, DerivedTensor) else Derived(part)
            by_name[derived.origin.name].append((derived, stored))
        self._read_small(stored for parts in by_name.values() for _, stored in parts)
        return {
            name: self._lazy(parts[0][0].origin.shape, partial(self._put_together, parts), [x for _, x in parts])
            for name, parts in by_name.items()
        }

    def _lazy(self, shape: tuple[int, ...], make: Callable[[], Any], sources: Sequence[Tensor]) -> Lazy:
        return Lazy(torch.empty(shape, device="meta"), make, max(map(_rounding_of, sources)), self.store)

    def _read_small(self, tensors: Iterable[Tensor]) -> None:
        """Reads them all together, which at a URL spares a wait for each."""
        small = [tensor for tensor in tensors if tensor.dtype.kind is Kind.FLOAT and tensor.count <= SMALL_VALUES]
        self._small |= zip(small, self._read(small), strict=True)

    def _floats(self, tensor: Tensor) -> Any:
        return self._small[tensor].clone() if tensor in self._small else self._read([tensor])[0]

    def _read(self, tensors: Sequence[Tensor]) -> list[Any]:
        ordered = self.reader.in_row_order(*tensors)
        outs = {tensor: torch.empty(tensor.shape, device=self.store.device) for tensor in ordered}
        gpu = self.store.device.index if self.store.device.type == "cuda" else None

        def copy(device: Device, tile: Tile, x: Array) -> None:
            address = outs[tile.tensors[0]].data_ptr() + F32.size(tile.first)
            workspace = device.workspace(1)
            with workspace:
                workspace.apply(COPY, [x], Box.whole(x), Array(address, F32, (x.count,), (F32.size(1),), gpu, None))

        # The reader has streams of its own. Torch's queued work may still use that memory, or may use it too early.
        wait = partial(torch.cuda.synchronize, gpu) if gpu is not None else lambda: None
        wait()
        for _ in self.reader.map(copy, chain.from_iterable(map(plan.flat, outs))):
            pass
        wait()
        return [outs[tensor] for tensor in ordered]

    def _exact(self, tensor: Tensor) -> Any:
        x = torch.empty(tensor.shape, dtype=TORCH.torch_dtypes[tensor.dtype])
        with Values() as values:
            values.read(tensor, 0, tensor.count, x.data_ptr())
        return x

    def on_the_host(self, tensor: Tensor) -> Any:
        """Gives a NumPy array."""
        return (self._floats(tensor) if tensor.dtype.kind is Kind.FLOAT else self._exact(tensor)).float().cpu().numpy()

    def _changed(self, tensor: Tensor, changes: Sequence[Change]) -> Any:
        values = self.on_the_host(tensor)
        for change in changes:
            is_of_one_expert = isinstance(change, LowRank) and change.experts > 1 and values.ndim == 3
            part = values[change.expert] if isinstance(change, LowRank) and is_of_one_expert else values
            matrix = part.reshape(len(part), -1)
            matrix += change.step(self.on_the_host)(matrix, slice(0, len(matrix)), slice(None))
        return torch.from_numpy(values).to(self.store.device)

    def _put_together(self, parts: Sequence[tuple[Derived, Tensor]]) -> Any:
        """Takes each step of `Derived` backwards. Rows that the converter has dropped are zero."""
        origin, whole = parts[0][0].origin, None
        for derived, stored in parts:
            values = self._floats(stored)
            if derived.turned:
                values = values.reshape(-1, derived.taken_shape[-1], derived.turned).transpose(1, 2)
            values = values.reshape(derived.taken_shape)
            order = None if derived.order is None else torch.tensor(derived.order, device=values.device)
            for rewrite in reversed(derived.rewrites):
                values = (-values).log() if rewrite.is_minus_exp else values - rewrite.addend
                factor = values.new_tensor(rewrite.factor)
                if factor.ndim and order is not None and derived.axis < factor.ndim:
                    factor = factor.index_select(derived.axis, order)
                values = values / factor[..., None]
            if order is None:
                whole = values
            else:
                whole = values.new_zeros(origin.shape) if whole is None else whole
                whole.index_copy_(derived.axis, order, values)
        assert whole is not None
        return whole.reshape(origin.shape).contiguous()


def _rounding_of(tensor: Tensor) -> float:
    """Gives about the relative error that storing normal values in this way brings."""
    stored = tensor.derived.origin if isinstance(tensor, DerivedTensor) else tensor
    if isinstance(stored.encoding, Quantised):
        return max(2.0 ** (1.3 - stored.bits), LEAST_QUANTISED_ERROR)
    return 2.0 ** -(stored.dtype.mantissa + 2)
