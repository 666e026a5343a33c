"""The kernels that a scan is made of. They compile apart, so a job builds only those it needs, and on several cores."""

from functools import cache
from typing import NamedTuple

from tensorcheck.devices.base import KernelSpec
from tensorcheck.devices.cpu.workspace import decoding_kernel
from tensorcheck.devices.runtime.kernel import Kernel, Signed
from tensorcheck.dtypes import F64, I64, U64, DType

STEP_PARAMETERS: tuple[type, ...] = (int,) * 4
SCAN_PARAMETERS: tuple[type, ...] = (int,) * 9
SCAN_EFFORT, STEP_EFFORTS = 1.0, {"summarise": 2.3, "row_norms": 0.3, "unpack": 0.3, "decode": 0.4}  # seconds


class Steps(NamedTuple):
    """The addresses of the functions that the scan kernel calls, or 0 for those that it does without."""

    read: int
    summarise: int
    row_norms: int = 0
    unpack: int = 0
    decode: int = 0  # makes the values a block at a time, from the inputs at the segment's offset
    crc: int = 0  # each read passes through these two while it is still in the cache
    see: int = 0


@cache
def scan_kernel(dtype: DType) -> Kernel:
    return Kernel("cpu.kernels.scan:kernel", (U64 if dtype is U64 else I64 if dtype.is_integer else F64,))


@cache
def step_kernels(need: KernelSpec) -> dict[str, Kernel]:
    """By their fields in `Steps`."""
    kernels = {"summarise": Kernel("cpu.kernels.blocks:summary", (need.dtype,))}
    if need.has_rows:
        kernels["row_norms"] = Kernel("cpu.kernels.blocks:row_norms", (need.dtype,))
    if need.dtype.is_sub_byte:
        kernels["unpack"] = Kernel("cpu.kernels.blocks:unpack", (need.dtype,))
    if need.decoder:
        kernels["decode"] = decoding_kernel(need.decoder)
    return kernels


@cache
def efforts(need: KernelSpec) -> dict[Signed, float]:
    """Gives all of the kernels, with the rough time that each takes to compile."""
    steps = {(kernel, STEP_PARAMETERS): STEP_EFFORTS[step] for step, kernel in step_kernels(need).items()}
    return {(scan_kernel(need.dtype), SCAN_PARAMETERS): SCAN_EFFORT, **steps}
