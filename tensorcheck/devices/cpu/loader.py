"""Loads kernels: from the cache without any compiler, or from Numba when they have to be compiled."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tensorcheck import system
from tensorcheck.devices.cpu import linker
from tensorcheck.devices.runtime import cache
from tensorcheck.devices.runtime.cache import Kernel, TypedKernel

_loaded: dict[TypedKernel, Any] = {}


def call(kernel: Kernel, *arguments: float) -> int:
    """Runs a kernel without the GIL. The types of the arguments, int or float, are part of its identity."""
    function: Callable[..., int] = _function(kernel, tuple(map(type, arguments)))
    return function(*arguments)


def address_of_kernel(kernel: Kernel, parameters: tuple[type, ...]) -> int:
    """For another kernel to call."""
    return int(_function(kernel, parameters).address)


def prepare(efforts: Mapping[TypedKernel, float], threads: int) -> None:
    """Compiles those that the cache lacks, side by side. Each has its effort, as a rough number of seconds."""
    if not system.LOADS_OBJECTS or threads < 2 or efforts.keys() <= _loaded.keys():
        return
    with cache.loading:
        missing = {key: efforts[key] for key in efforts if key not in _loaded and not cache.holds(_identity(*key))}
        if len(missing) > 1:
            from tensorcheck.devices.cpu.helpers import shared_out

            with shared_out(build_here, missing, min(threads, system.usable_cores())) as builds:
                for key, build in builds.items():
                    _loaded[key] = _load(*key, build)


def _function(kernel: Kernel, parameters: tuple[type, ...]) -> Any:
    key = kernel, parameters
    if key not in _loaded:
        with cache.loading:
            if key not in _loaded:
                _loaded[key] = _load(*key, functools.partial(build_here, *key))
    return _loaded[key]


def _load(kernel: Kernel, parameters: tuple[type, ...], build: Callable[[], bytes]) -> Any:
    if system.LOADS_OBJECTS:
        owner, address = linker.link(cache.fetch(_identity(kernel, parameters), build))
    else:
        cache.log.info("compiling kernels, which cannot be kept on this platform")
        with system.working_directory():
            from tensorcheck.devices.cpu.compiler import compile_kernel

            owner = compiled = compile_kernel(kernel.define(), parameters)
        address = compiled.address
    c_types = (ctypes.c_double if kind is float else ctypes.c_int64 for kind in parameters)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *c_types, use_errno=True)(address)
    function.owner, function.address = owner, address  # the code lives as long as its owner does
    return function


def build_here(kernel: Kernel, parameters: tuple[type, ...]) -> bytes:
    from tensorcheck.devices.cpu.compiler import object_code

    return object_code(kernel.define(), parameters)


def _identity(kernel: Kernel, parameters: tuple[type, ...]) -> str:
    return repr((kernel, parameters, _processor()))


@functools.cache
def _processor() -> str:
    """What tells this CPU from one that must not run its code. Where the system does not say, LLVM does."""
    description = system.cpu_description()
    if description:
        return description
    from tensorcheck.devices.cpu.compiler import target

    return repr(target())
