"""From a kernel's Python source to a GPU's machine code."""

import re
from collections.abc import Sequence

import click
import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda, types

from tensorcheck.devices.runtime.cache import ENTRY, Kernel
from tensorcheck.errors import DeviceError


def compile_ptx(kernel: Kernel, parameters: Sequence[type], capability: tuple[int, int]) -> str:
    """PTX whose entry point is named `ENTRY`."""
    signature = tuple(types.float64 if kind is float else types.int64 for kind in parameters)
    try:
        function = kernel.define()
        bounds = getattr(function, "launch_bounds", None)
        ptx, _ = cuda.compile_ptx(function, signature, cc=capability, launch_bounds=bounds)
    except Exception as error:  # numba-cuda, NVVM and the search for NVIDIA's libraries share no class of errors
        if isinstance(error, AttributeError) and error.name == "row_stack":
            problem = f"this numba-cuda does not work with NumPy {np.__version__}; run: pip install 'numpy<2.5'"
        else:
            cause = click.unstyle(str(error)).strip().partition("\n")[0]
            problem = f"numba-cuda cannot compile for this GPU: {cause}"
        raise DeviceError(problem) from error
    (entry,) = re.findall(r"\.entry (\S+)\(", ptx)
    return str(ptx).replace(entry, ENTRY)


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Makes machine code of PTX. A driver that is older than the compiler refuses the PTX, yet runs that code."""
    options = ProgramOptions(arch="sm_{}{}".format(*capability))
    return bytes(Program(ptx, "ptx", options).compile("cubin").code)
