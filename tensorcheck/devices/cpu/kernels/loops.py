"""The plain loop of a formula, in a form that LLVM vectorises."""

from typing import Any

from tensorcheck.devices.cpu.kernels.intrinsics import vectorised
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.codec import reader
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold

LANES = 16  # float32 values in the widest register

in_lanes = vectorised(LANES)


def loop(dtype: DType, fold: Fold) -> Function:
    read, (start, lift, merge) = reader(dtype), fold

    @inline
    def add_value(state: Any, i: int, where: tuple[int, int, Any]) -> Any:
        address, first, context = where
        return merge(state, lift(read(address, i), first + i, context))

    @inline
    def run(address: int, first: int, count: int, context: Any) -> Any:
        return in_lanes(add_value, start, count, (address, first, context))

    return run
