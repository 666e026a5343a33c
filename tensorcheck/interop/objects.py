"""Finds the arrays in live objects: modules, optimizers and nested containers. No library is imported from here."""

import dataclasses
import datetime
import enum
import math
import os
from argparse import Namespace
from collections.abc import Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import chain, count, islice, zip_longest
from types import BuiltinFunctionType, FunctionType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from tensorcheck.interop.arrays import is_array

LONE = "tensor"  # the name of an array that is given by itself
MAX_DEPTH = 100
SETTINGS = (
    *(NoneType, int, float, complex, str, bytes, range, os.PathLike, enum.Enum),
    *(datetime.date, datetime.timedelta, np.dtype, type, FunctionType, BuiltinFunctionType),
)
TORCH_SETTINGS = "dtype", "device", "layout", "qscheme", "memory_format"
REGISTRIES = "_parameters", "_buffers", "_modules"  # of a torch module

Children = Iterable[tuple[Any, Any]]


class NamedArrays:
    """The arrays of an object, named by their keys joined with dots, as in a file to which it was saved.

    An object of an unknown kind is among them too, so that it is refused by name and never passed over.
    With `names_parameters`, an optimizer's state is named after its parameters, and not after their numbers.
    """

    def __init__(self, target: Any, names_parameters: bool = True) -> None:
        self.arrays: dict[str, Any] = {}
        self.is_lone, self.names_parameters = is_array(target), names_parameters
        self._optimizers: list[tuple[str, Any]] = []
        self._views: list[Collection[Any]] = []  # live ones, of every container on the way
        self._can_tell = True  # whether a change would show in those
        self._visit(LONE if self.is_lone else "", target, ())
        names = {id(x): name for name, x in reversed(self.arrays.items())}
        before = len(self.arrays)
        for name, optimizer in self._optimizers:
            self._of_optimizer(name, optimizer, names)
        self.of_optimizers = set(islice(self.arrays, before, None))  # names
        if not self.arrays and isinstance(target, Mapping):  # then a list of numbers was meant as an array
            self.arrays = {str(key): x for key, x in target.items() if _is_numbers(x)}
        self._held = list(chain(*self._views))  # so that no other object can take one of their ids
        self._ids = list(map(id, self._held))

    @property
    def is_current(self) -> bool:
        """Whether the object still holds the same arrays, as an optimizer does not after its first step."""
        return self._can_tell and list(map(id, chain(*self._views))) == self._ids

    def _visit(self, name: str, x: Any, above: tuple[int, ...]) -> None:
        if isinstance(x, float) and math.isnan(x):
            self._add(name, np.float64(x))
        elif is_array(x):
            self._add(name, x)
        elif _is_setting(x) or id(x) in above:
            return
        elif len(above) > MAX_DEPTH:
            raise ValueError(f"the object is nested more than {MAX_DEPTH} levels deep")
        elif hasattr(x, "param_groups") and isinstance(getattr(x, "state", None), Mapping):
            self._optimizers.append((name, x))
        elif (children := self._children(x)) is None:
            self._add(name or type(x).__name__, x)
        else:
            above += (id(x),)
            for key, child in children:
                self._visit(_joined(name, key), child, above)

    def _add(self, name: str, x: Any) -> None:
        """Adds an array, with a number if its name is taken, as the keys `a.b`, and `b` within `a`, give one name."""
        if name in self.arrays:
            name = next(f"{name}#{number}" for number in count(2) if f"{name}#{number}" not in self.arrays)
        self.arrays[name] = x

    def _children(self, x: Any) -> Children | None:
        if isinstance(x, Mapping):
            self._views.append(x.values())
            return ((number if is_array(key) else key, child) for number, (key, child) in enumerate(x.items()))
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            return zip(x._fields, x, strict=True)
        if isinstance(x, list | tuple | set | frozenset | Iterator | ItemsView | KeysView | ValuesView):
            items = x if isinstance(x, list | set) else list(x)
            self._views.append(items)
            return items if all(map(_is_named, items)) else enumerate(items)
        if hasattr(x, "named_modules"):
            return self._of_module(x).items()
        if callable(getattr(x, "state_dict", None)):
            self._can_tell = False
            return self._children(x.state_dict())
        if dataclasses.is_dataclass(x):
            self._can_tell = False
            return ((field.name, getattr(x, field.name)) for field in dataclasses.fields(x))
        return self._children(vars(x)) if isinstance(x, Namespace | SimpleNamespace) else None

    def _of_module(self, module: Any) -> Mapping[str, Any]:
        state: Mapping[str, Any] = self._tensors_of(module)
        registries = [getattr(part, registry) for part in module.modules() for registry in REGISTRIES]
        views = [registry.values() for registry in registries if isinstance(registry, dict)]
        self._views += views
        self._can_tell &= set(map(id, state.values())) <= set(map(id, chain(*views)))  # or else a hook made copies
        return state

    def _tensors_of(self, module: Any) -> Any:
        return module.state_dict(keep_vars=True)

    def _of_optimizer(self, name: str, optimizer: Any, names: Mapping[int, str]) -> None:
        known = {id(parameter): own for own, parameter in self._parameters(optimizer, names)}
        self._views.append(optimizer.state.values())
        for number, (key, state) in enumerate(optimizer.state.items(), len(known)):
            self._visit(_joined(name, ("state", known.get(id(key), number if is_array(key) else key))), state, ())

    def _parameters(self, optimizer: Any, names: Mapping[int, str]) -> Iterator[tuple[str, Any]]:
        """Names each as the optimizer was told to, or as it is named elsewhere in the object, or by its number."""
        attributes, numbers = getattr(optimizer, "__dict__", {}), count()
        self._views += attributes.values(), optimizer.param_groups
        self._can_tell &= "state" in attributes  # a wrapper may be given another state
        for group in optimizer.param_groups:
            for parameter, told in zip_longest(group["params"], group.get("param_names", ())):
                number = str(next(numbers))
                yield (told or names.get(id(parameter), number)) if self.names_parameters else number, parameter


class NamedParameters(NamedArrays):
    """Takes the parameters of modules and optimizers, in place of their state."""

    def _tensors_of(self, module: Any) -> Any:
        return dict(module.named_parameters())

    def _of_optimizer(self, name: str, optimizer: Any, names: Mapping[int, str]) -> None:
        for own, parameter in self._parameters(optimizer, names):
            if id(parameter) not in names:
                self._add(_joined(name, own), parameter)


def _is_setting(x: Any) -> bool:
    return isinstance(x, SETTINGS) or (type(x).__module__ == "torch" and type(x).__name__ in TORCH_SETTINGS)


def _is_named(item: Any) -> bool:
    """Whether it is a name and what it names, as `named_parameters()` gives."""
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str)


def _is_numbers(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and isinstance(x[0], float)


def _joined(name: str, key: Any) -> str:
    spelled = ".".join(map(str, key)) if type(key) is tuple else str(key)
    return f"{name}.{spelled}" if name else spelled
