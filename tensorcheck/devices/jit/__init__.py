"""Kernel code that the CPU and CUDA share. Importing it imports Numba, so it is loaded only to compile."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from numba.extending import register_jitable

from tensorcheck.formulas import norms, statistics

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


def inline(function: F) -> F:
    """Makes a Python function callable from any device's kernels, into which it is inlined."""
    register_jitable(forceinline=True)(function)
    return function


for module in (norms, statistics):
    for _, formula in inspect.getmembers(module, inspect.isfunction):
        if formula.__module__ == module.__name__:
            inline(formula)
