"""The plain loop of a formula, in a form that LLVM vectorises."""

from functools import cache
from typing import Any, cast

from numba import njit

from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.codec import reader
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold


@cache
def in_any_order(merge: Function) -> Function:
    """Lets LLVM regroup a merge across vector lanes. No other arithmetic gets that freedom."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, njit(merge, fastmath={"reassoc", "contract"}, **options))


def loop(dtype: DType, fold: Fold) -> Function:
    read, start, lift, merge = reader(dtype), fold.start, fold.lift, in_any_order(fold.merge)

    @inline
    def run(address: int, first: int, count: int, context: Any) -> Any:
        state = start
        for i in range(count):
            state = merge(state, lift(read(address, i), first + i, context))
        return state

    return run
