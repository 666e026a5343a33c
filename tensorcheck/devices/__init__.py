"""The processors that run kernels. Each is imported when it is first used."""

from tensorcheck.devices.tasks import Device

NAMES = ("auto", "cpu", "cuda")


def select(name: str, gpu: int | None = None) -> Device:
    """The named device, for data that lies on the given GPU or else on the host.

    `auto` is where the data lies: the CPU has read a file before a GPU has started up and been sent it.
    """
    if name not in NAMES:
        raise ValueError(f"unknown device {name!r}; choose from {', '.join(NAMES)}")
    if name == "cpu" or (name == "auto" and gpu is None):
        from tensorcheck.devices.cpu.device import Cpu

        return Cpu()
    from tensorcheck.devices.cuda.device import open_cuda

    return open_cuda(gpu or 0)
