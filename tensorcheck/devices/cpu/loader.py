"""Loads kernels: from the cache through llvmlite alone, or from Numba when they have to be compiled."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from tensorcheck.devices import cache
from tensorcheck.devices.kernel import Kernel

# Elsewhere the bare loader is untested, so each process compiles and calls Numba's own copy.
LOADS_OBJECTS = sys.platform == "linux" and os.uname().machine == "x86_64"

_lock = threading.Lock()
_loaded: dict[tuple[Kernel, tuple[type, ...]], Callable[..., int]] = {}


def call(kernel: Kernel, *arguments: float) -> int:
    """Runs a kernel without the GIL. The types of the arguments, int or float, are part of its identity."""
    key = kernel, tuple(map(type, arguments))
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(*key)
    return _loaded[key](*arguments)


def _load(kernel: Kernel, parameters: tuple[type, ...]) -> Callable[..., int]:
    if LOADS_OBJECTS:
        host = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        owner = _link(cache.fetch(repr((kernel, parameters, host)), lambda: _build(kernel, parameters)))
        address = owner.get_function_address("kernel")
    else:
        from tensorcheck.devices.cpu.compiler import compile_kernel

        owner = compile_kernel(kernel.define(), parameters)
        address = owner.address
    c_types = (ctypes.c_double if kind is float else ctypes.c_int64 for kind in parameters)
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *c_types, use_errno=True)(address)
    function.owner = owner  # the code lives as long as this does
    return function  # type: ignore[no-any-return]


def _build(kernel: Kernel, parameters: tuple[type, ...]) -> bytes:
    from tensorcheck.devices.cpu.compiler import compile_kernel, object_code

    return object_code(compile_kernel(kernel.define(), parameters))


def _link(code: bytes) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
