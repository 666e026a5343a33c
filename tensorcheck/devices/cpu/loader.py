"""Loads kernels: from the cache without any compiler, or from Numba when they have to be compiled."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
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
    """Loads a kernel, and gives its address for another to call."""
    return int(_function(kernel, parameters).address)


def prepare(efforts: Mapping[TypedKernel, float], threads: int) -> None:
    """Compiles those that the cache lacks, side by side. Each has its effort, as a rough number of seconds."""
    if threads < 2 or efforts.keys() <= _loaded.keys():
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
    code = cache.fetch(_identity(kernel, parameters), build)
    owner, address = linker.link(code) if code else _compile_in_memory(kernel, parameters)
    c_types = (ctypes.c_double if kind is float else ctypes.c_int64 for kind in parameters)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *c_types, use_errno=True, use_last_error=True)(address)
    function.owner, function.address = owner, address  # the code lives as long as its owner does
    return function


def build_here(kernel: Kernel, parameters: tuple[type, ...]) -> bytes:
    """Compiles a kernel in this process. Gives no code if it would not load, and the cache keeps that answer too."""
    from tensorcheck.devices.cpu.compiler import object_code

    code = object_code(kernel.define(), parameters)
    with suppress(OSError):
        if system.IS_LINKING_TESTED or linker.can_link(code):
            return code
    return b""


def _compile_in_memory(kernel: Kernel, parameters: tuple[type, ...]) -> tuple[object, int]:
    cache.log.info("compiling kernels, which cannot be kept on this system")
    with system.working_directory():
        from tensorcheck.devices.cpu.compiler import compile_kernel

        compiled = compile_kernel(kernel.define(), parameters)
    return compiled, compiled.address


def _identity(kernel: Kernel, parameters: tuple[type, ...]) -> str:
    return repr((kernel, parameters, _processor()))


@functools.cache
def _processor() -> str:
    """What tells this CPU from one that must not run its code. Where the system does not say, LLVM does."""
    if description := system.cpu_description():
        return description
    import llvmlite.binding as llvm

    features = ""
    with suppress(RuntimeError):  # it cannot tell on an Apple processor, whose name says all
        features = llvm.get_host_cpu_features().flatten()
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {features}"
