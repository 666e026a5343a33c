"""From a kernel's Python source to machine code that loads without Numba."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, config, types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from tensorcheck.devices.jit import Function
from tensorcheck.errors import DeviceError

ENTRY = "kernel"
LIBC = {"pow", "sqrt"}  # all that a kernel may call


def target() -> tuple[str, str]:
    """The CPU name and features that Numba compiles for: the host's, unless its settings name others."""
    _triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return name, features


def compile_kernel(function: Function, parameters: Sequence[type]) -> Any:
    """A C function of 64-bit integers and doubles, which returns an integer."""
    if config.DISABLE_JIT:
        raise DeviceError("cannot compile kernels while NUMBA_DISABLE_JIT is set")
    if config.OPT == 0:
        raise DeviceError("cannot compile kernels while NUMBA_OPT is 0")
    signature = types.int64(*(types.float64 if kind is float else types.int64 for kind in parameters))
    # Inlined into its C wrapper, a kernel that cannot raise leaves the wrapper's calls of Numba's runtime dead.
    # Of the fast-math flags, "nnan" and "ninf" would delete the very checks that matter here.
    return cfunc(signature, error_model="numpy", forceinline=True, fastmath={"contract"}, _nrt=False)(function)


class _IrLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Stops at the optimised IR. Numba would go on to machine code, for the kernel and all that it inlines."""

    def _finalize_specific(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _IrCodegen(JITCPUCodegen):  # type: ignore[misc]
    _library_class = _IrLibrary

    def _add_module(self, module: Any) -> None:
        pass

    def set_env(self, name: str, environment: Any) -> None:
        pass


@cache
def _ir_codegen() -> _IrCodegen:
    return _IrCodegen("tensorcheck")


@contextmanager
def _without_machine_code() -> Iterator[None]:
    """Numba's lock keeps the calling program's own compiles out meanwhile."""
    with global_compiler_lock:
        context = cpu_target.target_context
        context.refresh()  # the first call builds Numba's runtime, which must be able to run
        usual, context._internal_codegen = context._internal_codegen, _ir_codegen()
        try:
            yield
        finally:
            context._internal_codegen = usual


def standalone_module(function: Function, parameters: Sequence[type]) -> Any:
    """The kernel under the name `ENTRY`, without the separate copies of the functions that it inlined."""
    with _without_machine_code():
        kernel = compile_kernel(function, parameters)
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.get_function(kernel.native_name).name = ENTRY
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options()))
    return module


def machine() -> Any:
    name, features = target()
    layout = {"reloc": "static", "codemodel": "large"}  # which the linker relies on
    return llvm.Target.from_default_triple().create_target_machine(name, features, opt=3, jit=True, **layout)


def object_code(function: Function, parameters: Sequence[type]) -> bytes:
    module = standalone_module(function, parameters)
    needed = {value.name for value in (*module.functions, *module.global_variables) if value.is_declaration}
    missing = {name for name in needed - LIBC if not name.startswith("llvm.")}
    assert not missing, f"the bare loader would crash on {missing}"
    return bytes(machine().emit_object(module))
