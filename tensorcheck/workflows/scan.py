"""Scans files, folders or arrays."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorcheck import devices, engine
from tensorcheck.devices.cores import thread_count
from tensorcheck.devices.tasks import Device
from tensorcheck.errors import ReadError
from tensorcheck.formats.safetensors import read_layout
from tensorcheck.records import FileReport, Finding, NotChecked, ScanReport, Tensor, TensorReport
from tensorcheck.rules import finiteness, roles, structure
from tensorcheck.sources import Array, Memory, Source
from tensorcheck.sources.files import open_file
from tensorcheck.sources.folders import find_files
from tensorcheck.workflows.selection import Selection

Path = str | os.PathLike[str]


def scan(
    target: Path | Iterable[Path] | Mapping[str, Any],
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    header_only: bool = False,
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ScanReport:
    """Reads every value of a file, a folder, several of them, or a mapping from names to arrays.

    A damaged file is a finding, and a path that cannot be read makes the report incomplete; neither raises.
    `progress(done, total)` is called with counts of bytes. Raises DeviceError if the device is absent or fails.
    """
    chosen = devices.select(device, None, threads)
    job = _Scan(Selection(include, exclude), header_only, device, chosen, thread_count(threads), progress)
    if isinstance(target, Mapping):
        job.scan_arrays(target)
    else:
        job.scan_paths(_paths(target))
    if not job.files and not job.not_checked:
        job.not_checked.append(NotChecked(path=None, reason="nothing to check was given", blocking=True))
    if header_only:
        job.not_checked.append(NotChecked(path=None, reason="the values: only headers were read", blocking=False))
    return ScanReport(
        files=tuple(job.files),
        findings=tuple(job.findings),
        not_checked=(*job.not_checked, *job.selection.gaps()),
        values_read=not header_only,
        npu=chosen.npu.report() if chosen.npu else None,
    )


def _paths(target: Path | Iterable[Path]) -> list[str]:
    try:
        return [os.fsdecode(path) for path in ([target] if isinstance(target, str | os.PathLike) else target)]
    except TypeError:
        kind = type(target).__name__
        raise TypeError(f"expected a path, several paths or a mapping from names to arrays, not {kind}") from None


@dataclass
class _Scan:
    selection: Selection
    header_only: bool
    choice: devices.Choice
    device: Device  # for data on the host
    threads: int
    progress: Callable[[int, int], None] | None
    files: list[FileReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    done: int = 0
    total: int = 0

    def scan_paths(self, paths: list[str]) -> None:
        found = find_files(paths)
        sizes = [_size(path) if isinstance(path, str) else 0 for path in found]
        self.total = sum(sizes)
        for path, size in zip(found, sizes, strict=True):
            done_after = self.done + size
            try:
                if isinstance(path, NotChecked):
                    self.not_checked.append(path)
                else:
                    self.scan_file(path)
            except ReadError as error:
                self.not_checked.append(NotChecked(path=str(path), reason=str(error), blocking=True))
            self.advance(done_after - self.done)

    def scan_file(self, path: str) -> None:
        with open_file(path) as file:
            layout = read_layout(file.read, file.size)
            tensors = [tensor for tensor in layout.tensors if self.selection.takes(tensor.name)]
            readable = [tensor for tensor in tensors if tensor.name not in layout.unreadable]
            results = self.measure(file, readable, self.device, path)
        self.findings += [structure.report(flaw, path) for flaw in layout.flaws]
        self.record(path, file.size, tensors, results)
        if unread := len(tensors) - len(readable):
            reason = f"the values of {unread:,} of {len(tensors):,} tensors, whose bytes are missing or misplaced"
            self.not_checked.append(NotChecked(path=path, reason=reason, blocking=False))

    def scan_arrays(self, given: Mapping[str, Any]) -> None:
        arrays = {name: _named_array(name, x) for name, x in given.items() if self.selection.takes(str(name))}
        tensors = {name: Tensor(name, array.dtype, array.shape, array.address) for name, array in arrays.items()}
        self.total = sum(tensor.size for tensor in tensors.values())
        results: _Results = {}
        in_place: dict[int | None, list[Tensor]] = {}
        for name, array in arrays.items():
            device = self.device_for(array.gpu)
            readable = array if self.header_only else device.adopt(array)
            if readable is array and array.is_dense:
                in_place.setdefault(array.gpu, []).append(tensors[name])
            elif readable.is_dense:
                copy = Tensor(name, array.dtype, array.shape, readable.address)
                results |= self.measure(Memory(readable.gpu, readable), [copy], device, None)
            else:
                results |= self.measure(readable, [Tensor(name, array.dtype, array.shape, 0)], device, None)
        for gpu, group in in_place.items():  # together, so that small arrays share tasks
            results |= self.measure(Memory(gpu, arrays), group, self.device_for(gpu), None)
        if given:
            self.record(None, self.total, list(tensors.values()), results)

    def device_for(self, gpu: int | None) -> Device:
        return self.device if gpu is None or self.device.npu else devices.select(self.choice, gpu)

    def measure(self, source: Source, tensors: list[Tensor], device: Device, path: str | None) -> "_Results":
        """Rules run as each tensor is finished, so that its row norms need not be kept."""
        if self.header_only:
            return {}
        return {
            measured.tensor.name: (measured.statistics, tuple(finiteness.check(measured, path)))
            for measured in engine.measure(source, tensors, device, self.threads, roles.is_token_table, self.advance)
        }

    def record(self, path: str | None, size: int, tensors: list[Tensor], results: "_Results") -> None:
        reports = []
        for tensor in tensors:
            report, findings = results.get(tensor.name) or (_unread(tensor), ())
            reports.append(report)
            self.findings += findings
        self.files.append(FileReport(path=path, bytes=size, tensors=tuple(reports)))

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, self.total)


_Results = dict[str, tuple[TensorReport, tuple[Finding, ...]]]


def _named_array(name: str, x: Any) -> Array:
    from tensorcheck.devices.libraries import as_array

    if not isinstance(name, str):
        raise TypeError(f"the names of arrays must be strings, not {name!r}")
    try:
        return as_array(x)
    except TypeError as error:
        raise TypeError(f"cannot scan {name!r}: {error}") from error


def _unread(tensor: Tensor) -> TensorReport:
    return TensorReport(name=tensor.name, dtype=tensor.dtype.name, shape=tensor.shape, count=tensor.count)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0  # opening it will say why
