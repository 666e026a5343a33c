"""An NPU at work for a job. It keeps what the register said of each tensor."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tensorcheck.devices.base import Device, Origin, Partials, Task
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.cpu.threads import in_background
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.npu.machine import NPUTensor, VirtualNPU, load, wait_for
from tensorcheck.devices.npu.primitives import FLOATS
from tensorcheck.devices.workspace import Coded
from tensorcheck.dtypes import DType
from tensorcheck.errors import DeviceError
from tensorcheck.formulas.finiteness import ANY_NOT_FINITE
from tensorcheck.records import NpuReport
from tensorcheck.storage.arrays import Array


class Npu(Device):
    name = "npu"

    def __init__(self, machine: VirtualNPU) -> None:
        self.machine, self.host = machine, Cpu()
        self.flagged: dict[str, bool] = {}  # and whether all of the tensor's results looked finite
        self.lacked: set[str] = set()

    def task_bytes(self, array: Array | None = None) -> int:
        return self.host.task_bytes(array)

    def workers(self, threads: int) -> int:
        """One register cannot watch two tensors at once."""
        return 0

    def gives_crcs(self) -> bool:
        return self.host.gives_crcs()

    def adopt(self, array: Array) -> Array:
        return self.host.adopt(array)

    def workspace(self, threads: int) -> CpuWorkspace:
        """The host's, which carries values to and from the device."""
        return self.host.workspace(threads)

    def summarise(self, task: Task) -> Partials:
        """The register says whether each segment is finite. The CPU supplies the statistics, and the place."""
        if task.dtype not in FLOATS or isinstance(task.source, Coded):
            self.lacked.add("quantised weights" if isinstance(task.source, Coded) else task.dtype.name)
            return self.host.summarise(task)
        with in_background(self.host.summarise, task) as summarising:
            verdicts = [
                self._ask(name, task.source, segment.offset, task.dtype, segment.length)
                for name, segment in zip(task.names, task.segments, strict=True)
            ]
        partials = summarising.result()
        for name, was_set, (summary, *_) in zip(task.names, verdicts, partials, strict=True):
            if was_set == summary.is_finite:
                raise DeviceError(f"the NPU's register and the CPU disagree on whether {name} is finite")
        return partials

    def touch(self, x: Array) -> None:
        if x.dtype in FLOATS:
            self._ask(x.name, x, 0, x.dtype, x.count)
        else:
            self.lacked.add(x.dtype.name)

    def _ask(self, name: str | None, source: Origin, offset: int, dtype: DType, count: int) -> bool:
        """Whether multiplying the values by 1 sets the register."""
        with self.watching(name) as status:
            x = load(self.machine, source, offset, dtype, (count,))
            touched = self.machine.run("Muls", x, value=1)
        return self.was_set(name, status, touched)

    @contextmanager
    def watching(self, name: str | None) -> Iterator[NPUTensor]:
        """A status tensor that will say whether the work inside the `with` block sets the register."""
        with self.machine.label(name) if name else nullcontext():
            status = self.machine.run("NPUClearFloatStatus", self.machine.run("NPUAllocFloatStatus"))
            yield status
            self.machine.run("NPUGetFloatStatus", status)

    def was_set(self, name: str | None, status: NPUTensor, result: NPUTensor | Array) -> bool:
        if sum(array("f", bytes(wait_for(status).owner))) < 1:
            return False
        if name is not None:
            values = wait_for(result) if isinstance(result, NPUTensor) else result
            self.flagged[name] = self.flagged.get(name, True) and not self.workspace(1).search(ANY_NOT_FINITE, values)
        return True

    def report(self) -> NpuReport:
        trace = self.machine.trace
        return NpuReport(
            mode=self.machine.mode,
            register_set=tuple(self.flagged),
            looked_finite=tuple(name for name, looked_finite in self.flagged.items() if looked_finite),
            left_to_cpu=tuple(sorted(self.lacked)),
            first_set=trace.first_set,
        )
