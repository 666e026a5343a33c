"""Kernel code that the CPU and CUDA share. Importing it imports Numba, so it is loaded only to compile."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from numba.extending import register_jitable

from tensorcheck.formulas import drift, elementary, finiteness, histogram, kl, pnorm, softmax, statistics

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

INLINED = {"forceinline": True, "no_cfunc_wrapper": True}  # unused wrappers would take a sixth of a compile
_inlined: set[Function] = set()


def inline(function: F) -> F:
    """Makes a Python function callable from any device's kernels, into which it is inlined."""
    if function not in _inlined:
        _inlined.add(function)
        register_jitable(**INLINED)(function)
    return function


# A formula can call another only if that one's module is listed here.
for module in (drift, elementary, finiteness, histogram, kl, pnorm, softmax, statistics):
    for _, formula in inspect.getmembers(module, inspect.isfunction):
        if formula.__module__ == module.__name__:
            inline(formula)
