"""A model of an Ascend-style accelerator, which finds overflow by a status register. docs/npu.md explains it."""

from tensorcheck.devices.npu.machine import NPUTensor, VirtualNPU
from tensorcheck.devices.npu.stream import Trace
from tensorcheck.records import TraceEvent

__all__ = ["NPUTensor", "Trace", "TraceEvent", "VirtualNPU"]
