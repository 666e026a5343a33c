"""Scans arrays where they lie."""

from collections.abc import Mapping
from typing import Any

from tensorcheck import devices
from tensorcheck.devices.base import Device
from tensorcheck.interop.arrays import as_array
from tensorcheck.records import CheckpointReport, Tensor
from tensorcheck.storage import Array, Memory, Source
from tensorcheck.workflows.inspection import Inspection
from tensorcheck.workflows.scanner import Scanner


def scan_arrays(scanner: Scanner, given: Mapping[str, Any]) -> CheckpointReport:
    arrays: dict[str, Array] = {}
    known: dict[str, Tensor] = {}
    for name, x in given.items():
        is_taken = scanner.selection.takes(str(name))
        try:
            array = _named_array(name, x)
        except TypeError:
            if is_taken:
                raise
            continue  # what is left out need not be an array
        known[name] = Tensor(name, array.dtype, array.shape, array.address)
        if is_taken:
            arrays[name] = array
    scanner.total = sum(known[name].size for name in arrays)
    inspection = Inspection(None, known, scanner.policy)
    if not scanner.header_only:
        _read(scanner, inspection, arrays)
    inspection.record(None, scanner.total, [known[name] for name in arrays])
    return inspection.conclude({}, True, {}, scanner.model_for(None, inspection))


def _read(scanner: Scanner, inspection: Inspection, arrays: Mapping[str, Array]) -> None:
    def device_for(gpu: int | None) -> Device:
        return scanner.device if gpu is None or scanner.device.npu else devices.select(scanner.choice, gpu)

    def read(source: Source, tensors: list[Tensor], device: Device) -> None:
        inspection.read(source, tensors, device, scanner.threads, scanner.advance)

    in_place: dict[int | None, list[Tensor]] = {}
    for name, array in arrays.items():
        readable = (device := device_for(array.gpu)).adopt(array)
        if readable is array and array.is_dense:
            in_place.setdefault(array.gpu, []).append(inspection.tensors[name])
        elif readable.is_dense:
            read(Memory(readable.gpu, readable), [Tensor(name, array.dtype, array.shape, readable.address)], device)
        else:
            read(readable, [Tensor(name, array.dtype, array.shape, 0)], device)
    for gpu, group in in_place.items():  # together, so that small arrays share tasks
        read(Memory(gpu, arrays), group, device_for(gpu))


def _named_array(name: str, x: Any) -> Array:
    if not isinstance(name, str):
        raise TypeError(f"the names of arrays must be strings, not {name!r}")
    try:
        return as_array(x)
    except TypeError as error:
        raise TypeError(f"cannot scan {name!r}: {error}") from error
