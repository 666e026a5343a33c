"""From a kernel's Python source to machine code that loads without Numba."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import cfunc, config, types

from tensorcheck.devices.jit import Function
from tensorcheck.devices.runtime.cache import ENTRY
from tensorcheck.errors import DeviceError

LIBC = {"pow", "sqrt"}  # all that a kernel may call by name


@cache
def target() -> tuple[str, str]:
    """The CPU name and features that Numba compiles for: the host's, unless its settings name others."""
    name = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    if config.CPU_FEATURES is not None:
        return name, config.CPU_FEATURES
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on this system
        return name, ""
    if not config.ENABLE_AVX:
        features.update({feature: False for feature in features if feature.startswith("avx")})
    return name, features.flatten()


def compile_kernel(function: Function, parameters: Sequence[type]) -> Any:
    """A C function of 64-bit integers and doubles, which returns an integer."""
    if config.DISABLE_JIT:
        raise DeviceError("cannot compile kernels while NUMBA_DISABLE_JIT is set")
    if config.OPT == 0:
        raise DeviceError("cannot compile kernels while NUMBA_OPT is 0")
    signature = types.int64(*(types.float64 if kind is float else types.int64 for kind in parameters))
    # Inlined into its C wrapper, a kernel that cannot raise leaves the wrapper's calls of Numba's runtime dead.
    # Of the fast-math flags, "nnan" and "ninf" would delete the very checks that matter here.
    return cfunc(signature, error_model="numpy", forceinline=True, fastmath={"contract"})(function)


def standalone_module(function: Function, parameters: Sequence[type]) -> Any:
    """The kernel under the name `ENTRY`, without the separate copies of the functions that it inlined."""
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
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = target()
    layout = {"reloc": "static", "codemodel": "large"}  # which the linker relies on
    return llvm.Target.from_triple(triple()).create_target_machine(name, features, opt=3, jit=True, **layout)


def triple() -> str:
    """The target to compile for. On Windows, LLVM would write COFF, which neither of our linkers takes."""
    own = str(llvm.get_process_triple())
    return f"{own}-elf" if llvm.get_object_format(own) == "COFF" else own


def object_code(function: Function, parameters: Sequence[type]) -> bytes:
    module = standalone_module(function, parameters)
    needed = {value.name for value in (*module.functions, *module.global_variables) if value.is_declaration}
    missing = {name for name in needed - LIBC if not name.startswith("llvm.")}
    assert not missing, f"the bare loader would crash on {missing}"
    emitter = machine()
    module.triple, module.data_layout = emitter.triple, str(emitter.target_data)
    return bytes(emitter.emit_object(module))
