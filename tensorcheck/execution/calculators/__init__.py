"""Each operator on arrays whose arguments have been checked, and whose results have been given room."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

from tensorcheck.devices import as_npu
from tensorcheck.devices.base import Device
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.calculators.direct import DirectCalculator
from tensorcheck.records.tensors import Tensor

if TYPE_CHECKING:
    from tensorcheck.execution.calculators.npu import NpuCalculator

Calculator: TypeAlias = "DirectCalculator | NpuCalculator"


def calculator_for(device: Device, threads: int = 1) -> Calculator:
    if npu := as_npu(device):
        from tensorcheck.execution.calculators.npu import NpuCalculator

        return NpuCalculator(npu, threads)
    return DirectCalculator(device.workspace(threads))


def refuse_what_it_lacks(device: Device, tensors: Iterable[Tensor], hint: str) -> None:
    """Raises before any work is done if the device cannot take one of the dtypes, which only an NPU may not."""
    if as_npu(device):
        from tensorcheck.execution.calculators.npu import require

        try:
            for tensor in tensors:
                require(tensor.dtype, tensor.name)
        except TypeError as error:
            raise TensorcheckError(f"{error}; {hint}") from None
