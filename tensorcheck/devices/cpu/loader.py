"""Loads kernels: from the cache without any compiler, or from Numba when they have to be compiled."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any, cast

from tensorcheck.devices.cpu import linker
from tensorcheck.devices.runtime import cache
from tensorcheck.devices.runtime.kernel import Kernel

MACHINE, CPU_INFO = os.uname().machine, "/proc/cpuinfo"
# The fields that tell one CPU from another. The first lists its instruction sets.
CPU_FIELDS = {"x86_64": ("flags", "vendor_id", "cpu family", "model"), "aarch64": ("Features", "CPU ")}
# Elsewhere linking is untested, so each process compiles and calls Numba's own copy.
LOADS_OBJECTS = sys.platform == "linux" and MACHINE in CPU_FIELDS

_loaded: dict[tuple[Kernel, tuple[type, ...]], Callable[..., int]] = {}


def call(kernel: Kernel, *arguments: float) -> int:
    """Runs a kernel without the GIL. The types of the arguments, int or float, are part of its identity."""
    return _function(kernel, tuple(map(type, arguments)))(*arguments)


def address_of_kernel(kernel: Kernel, parameters: tuple[type, ...]) -> int:
    """For another kernel to call."""
    return ctypes.cast(cast(Any, _function(kernel, parameters)), ctypes.c_void_p).value or 0


def _function(kernel: Kernel, parameters: tuple[type, ...]) -> Callable[..., int]:
    if (key := (kernel, parameters)) not in _loaded:
        with cache.loading:
            if key not in _loaded:
                _loaded[key] = _load(*key)
    return _loaded[key]


def _load(kernel: Kernel, parameters: tuple[type, ...]) -> Callable[..., int]:
    if LOADS_OBJECTS:
        code = cache.fetch(repr((kernel, parameters, _processor())), lambda: _build(kernel, parameters))
        owner, address = (linker.link if MACHINE == "x86_64" else linker.link_by_llvm)(code, "kernel")
    else:
        cache.log.info("compiling kernels, which cannot be kept on this platform")
        with cache.working_directory():
            from tensorcheck.devices.cpu.compiler import compile_kernel

            owner = compiled = compile_kernel(kernel.define(), parameters)
        address = compiled.address
    c_types = (ctypes.c_double if kind is float else ctypes.c_int64 for kind in parameters)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *c_types, use_errno=True)(address)
    function.owner = owner  # the code lives as long as this does
    return function  # type: ignore[no-any-return]


def _build(kernel: Kernel, parameters: tuple[type, ...]) -> bytes:
    from tensorcheck.devices.cpu.compiler import compile_kernel, object_code

    return object_code(compile_kernel(kernel.define(), parameters))


@functools.cache
def _processor() -> str:
    """What tells this CPU from one that must not run its code. An emulator may show another machine's fields."""
    fields = CPU_FIELDS[MACHINE]
    with suppress(OSError), open(CPU_INFO, errors="replace") as file:
        lines = [line for line in takewhile(str.strip, file) if line.startswith(fields)]
        if any(line.startswith(fields[0]) for line in lines):
            return "".join(lines)
    from tensorcheck.devices.cpu.compiler import target

    return repr(target())
