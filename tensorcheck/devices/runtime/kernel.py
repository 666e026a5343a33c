"""The name of a kernel, which is enough to find it in the cache without importing its source."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    factory: str  # "module:function", below `tensorcheck.devices`
    options: tuple[Hashable, ...]  # the factory's arguments; their repr is part of the cache key

    def define(self) -> Callable[..., Any]:
        import pkgutil

        function: Callable[..., Any] = pkgutil.resolve_name(f"tensorcheck.devices.{self.factory}")(*self.options)
        return function


Signed = tuple[Kernel, tuple[type, ...]]  # a kernel with the types of its parameters
