"""Each operator on arrays whose arguments have been checked, and whose results have been given room."""

from typing import TYPE_CHECKING, TypeAlias

from tensorcheck.calculators.direct import DirectCalculator
from tensorcheck.devices.base import Device

if TYPE_CHECKING:
    from tensorcheck.calculators.npu import NpuCalculator

Calculator: TypeAlias = "DirectCalculator | NpuCalculator"


def calculator_for(device: Device, threads: int = 1) -> Calculator:
    if npu := device.npu:
        from tensorcheck.calculators.npu import NpuCalculator

        return NpuCalculator(npu, threads)
    return DirectCalculator(device.workspace(threads))
