"""The processors that run kernels. Each is imported when it is first used."""

from typing import TYPE_CHECKING, Any, TypeAlias, cast

from tensorcheck.devices.base import Device

if TYPE_CHECKING:
    from tensorcheck.devices.npu.device import Npu
    from tensorcheck.devices.npu.machine import VirtualNPU

    Choice: TypeAlias = str | VirtualNPU
else:
    Choice = Any  # so that `typing.get_type_hints` works without the NPU's import

NAMES = ("auto", "cpu", "cuda", "npu")


def select(choice: Choice, gpu: int | None = None, threads: int | None = None) -> Device:
    """The chosen device, for data that lies on the given GPU or else on the host.

    `auto` is where the data lies: the CPU has read a file before a GPU has started up and been sent it.
    """
    if choice == "cpu" or (choice == "auto" and gpu is None):
        from tensorcheck.devices.cpu.device import Cpu

        return Cpu()
    if choice in ("auto", "cuda"):
        from tensorcheck.devices.cuda.device import open_cuda

        return open_cuda(gpu or 0)
    from tensorcheck.devices.npu.device import Npu
    from tensorcheck.devices.npu.machine import VirtualNPU

    if choice != "npu" and not isinstance(choice, VirtualNPU):
        raise ValueError(f"unknown device {choice!r}; choose from {', '.join(NAMES)}")
    return Npu(choice if isinstance(choice, VirtualNPU) else VirtualNPU(threads=threads))


def select_for_workers(choice: Choice) -> Device:
    """The chosen device of each of a cluster's workers, which this machine need not have."""
    from tensorcheck.devices.cuda.device import Cuda

    return Cuda(0) if choice == "cuda" else select("cpu")


def as_npu(device: Device) -> "Npu | None":
    """The device itself if it is an NPU. Other devices do not pay for the NPU's import."""
    return cast("Npu", device) if device.name == "npu" else None
