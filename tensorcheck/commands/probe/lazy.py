"""Tensors whose values are read only while a layer uses them.

A library's loader is given these in place of real ones. What it does to them, such as casting, splitting or stacking,
is noted and not done. Once the model runs, any operation on one reads it and does all that. The values are dropped when
the layer ends, so no architecture needs to be known.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SMALL_VALUES = 1 << 14  # a tensor of no more is kept in memory


class LazyValues:
    """Holds the values of one model's lazy tensors, on its device, until they are released."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.is_loading = True
        self.rounding: dict[str, float] = {}  # by the names that the model has for its weights
        self._values: dict[Callable[[], Any], Any] = {}

    def value(self, lazy: "Lazy") -> Any:
        if lazy.make not in self._values:
            self._values[lazy.make] = lazy.make()
        return self._values[lazy.make]

    def release(self) -> None:
        self._values.clear()

    def settle(self, model: Any) -> None:
        """Ends the loading. It puts a model's tensors on the device, with real ones in place of small lazy ones."""
        settled: dict[Any, Any] = {}  # which keeps tied weights tied
        for prefix, module in model.named_modules():
            for tensors in (module._parameters, module._buffers):
                for name, x in tensors.items():
                    if x is not None:
                        if x not in settled:
                            settled[x] = self._settled(x, tensors is module._parameters)
                        tensors[name] = settled[x]
                        self.rounding[f"{prefix}.{name}".lstrip(".")] = getattr(x, "rounding", 0.0)
            if isinstance(module, torch.nn.RNNBase):  # which keeps a list of its weights
                module._init_flat_weights()
        self.is_loading = False

    def _settled(self, x: Any, is_a_parameter: bool) -> Any:
        if not isinstance(x, Lazy):
            x = x.detach().to(self.device)
        elif x.numel() <= SMALL_VALUES:
            x = x.make()
        else:
            x = Lazy(_on_meta(x), x.make, x.rounding, self, self.device)
        return torch.nn.Parameter(x, requires_grad=False) if is_a_parameter else x


class Lazy(torch.Tensor):  # type: ignore[misc]
    """`make` gives its values on the store's device. `rounding` is the relative error that their storage may have."""

    make: Callable[[], Any]
    rounding: float
    store: LazyValues

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, like: Any, make: Callable[[], Any], rounding: float, store: LazyValues, device: Any = "cpu"
    ) -> Self:
        lazy: Self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        lazy.make, lazy.rounding, lazy.store = make, rounding, store
        return lazy

    def __repr__(self) -> str:
        return f"Lazy({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        lazies = [x for x in tree_leaves(given) if isinstance(x, Lazy)]
        is_loading = lazies[0].store.is_loading
        if is_loading and not operation._schema.is_mutable:
            with suppress(RuntimeError):  # if its result depends on the values
                return _noted(operation, given, lazies)
        values = _made(given, lazies[0].store) if is_loading else tree_map_only(Lazy, lambda x: x.store.value(x), given)
        result = operation(*values[0], **values[1])
        if operation._schema.is_mutable and args[0] is lazies[0]:  # from now on, the file no longer has its values
            lazies[0].make = lambda: result
            return lazies[0]
        return result


def _noted(operation: Any, given: Any, lazies: list[Lazy]) -> Any:
    """Gives an operation's results as lazy tensors."""
    store, device = lazies[0].store, given[1].get("device") or lazies[0].device
    given = given[0], {name: value for name, value in given[1].items() if name != "device"}
    args, kwargs = tree_map_only(torch.Tensor, _on_meta, given)
    results, rounding = operation(*args, **kwargs), max(lazy.rounding for lazy in lazies)
    places = iter(range(len(tree_leaves(results))))

    def make(place: int) -> Any:
        args, kwargs = _made(given, store)
        return tree_leaves(operation(*args, **kwargs))[place]

    return tree_map_only(torch.Tensor, lambda x: Lazy(x, partial(make, next(places)), rounding, store, device), results)


def _made(given: Any, store: LazyValues) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.make() if isinstance(x, Lazy) else x.to(store.device), given)


def _on_meta(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
