"""Scans files, folders or arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorcheck import devices
from tensorcheck.devices.cores import thread_count
from tensorcheck.devices.tasks import Device
from tensorcheck.errors import ReadError
from tensorcheck.formats import saves
from tensorcheck.formats.shards import stem_of
from tensorcheck.records import Checkpoint, CheckpointReport, NotChecked, NpuReport, ScanReport, Tensor
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.sources import Array, Memory
from tensorcheck.words import matches
from tensorcheck.workflows import policy_file
from tensorcheck.workflows.checkpoints import find_checkpoints
from tensorcheck.workflows.headers import Headers, Member
from tensorcheck.workflows.inspection import Inspection
from tensorcheck.workflows.reference import Reference
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.survey import read_config

Path = str | os.PathLike[str]


def scan(
    target: Path | Iterable[Path] | Mapping[str, Any],
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    header_only: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: str | Iterable[str] = (),
    cast: str | None = None,
    like: Path | None = None,
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ScanReport:
    """Reads every value of a file, a folder, several of them, or a mapping from names to arrays.

    A damaged file is a finding, and a path that cannot be read makes the report incomplete; neither raises.
    `config` is a policy file, over which `strict`, `ignore`, `cast` and `like` win. `progress(done, total)` is called
    with counts of bytes. Raises PolicyError if the policy cannot be used, and DeviceError if the device is absent or
    fails.
    """
    if not isinstance(cast, str | None):
        raise TypeError(f"cast must be the name of a dtype, such as 'F16', not {cast!r}")
    config, like = (None if path is None else os.fsdecode(path) for path in (config, like))
    policy = policy_file.load(config, strict, [ignore] if isinstance(ignore, str) else ignore, cast, like)
    job = Scanner(Selection(include, exclude), policy, header_only, device, threads, progress)
    if isinstance(target, Mapping):
        return job.report([job.scan_arrays(target)] if target else [], [])
    checkpoints, gaps = find_checkpoints(paths := _paths(target))
    checkpoints += job.reference.absent_parts(paths, checkpoints) if job.reference else ()
    return job.report(list(job.scan_checkpoints(checkpoints)), gaps)


def _paths(target: Path | Iterable[Path]) -> list[str]:
    try:
        return [os.fsdecode(path) for path in ([target] if isinstance(target, str | os.PathLike) else target)]
    except TypeError:
        kind = type(target).__name__
        raise TypeError(f"expected a path, several paths or a mapping from names to arrays, not {kind}") from None


class Scanner:
    def __init__(
        self,
        selection: Selection,
        policy: Policy,
        header_only: bool,
        choice: devices.Choice,
        threads: int | None,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.selection, self.policy, self.header_only, self.progress = selection, policy, header_only, progress
        self.reference = None if policy.like is None else Reference(policy.like, selection)
        self.choice, self.device = choice, devices.select(choice, None, threads)  # for data on the host
        self.threads, self.done, self.total = thread_count(threads), 0, 0

    def npu_report(self) -> NpuReport | None:
        return self.device.npu.report() if self.device.npu else None

    def scan_checkpoints(self, checkpoints: list[Checkpoint]) -> Iterator[CheckpointReport]:
        sizes = [sum(map(_size, checkpoint.files)) for checkpoint in checkpoints]
        self.total = sum(sizes)
        for checkpoint, size in zip(checkpoints, sizes, strict=True):
            done_after = self.done + size
            headers = Headers(checkpoint, self.selection)
            inspection = Inspection(
                checkpoint.path,
                headers.tensors,
                self.policy,
                self.threads,
                self.advance,
                headers.findings,
                headers.not_checked,
            )
            for member in headers.members:
                self.scan_file(member, inspection)
            config = _config(checkpoint, inspection) if headers.is_whole else {}
            yield inspection.conclude(headers.homes, headers.is_whole, config, self.model_for(checkpoint, inspection))
            self.advance(done_after - self.done)

    def scan_file(self, member: Member, inspection: Inspection) -> None:
        if not self.header_only:
            try:
                with member.reopened() as file:
                    inspection.read(file, member.tensors, self.device, member.path)
            except ReadError as error:
                inspection.discard(NotChecked(path=member.path, reason=str(error), blocking=True))
                return
        inspection.record(member.path, member.size, member.selected)
        if unread := len(member.selected) - len(member.tensors):
            reason = (
                f"the values of {unread:,} of {len(member.selected):,} tensors, whose bytes are missing or misplaced"
            )
            inspection.not_checked.append(NotChecked(path=member.path, reason=reason, blocking=False))

    def scan_arrays(self, given: Mapping[str, Any]) -> CheckpointReport:
        arrays: dict[str, Array] = {}
        known: dict[str, Tensor] = {}
        for name, x in given.items():
            is_taken = self.selection.takes(str(name))
            with suppress(*[TypeError] * (not is_taken)):  # what is left out need not be an array
                array = _named_array(name, x)
                known[name] = Tensor(name, array.dtype, array.shape, array.address)
                arrays |= {name: array} if is_taken else {}
        tensors = {name: known[name] for name in arrays}
        self.total = sum(tensor.size for tensor in tensors.values())
        inspection = Inspection(None, known, self.policy, self.threads, self.advance)
        in_place: dict[int | None, list[Tensor]] = {}
        for name, array in () if self.header_only else arrays.items():
            readable = (device := self.device_for(array.gpu)).adopt(array)
            if readable is array and array.is_dense:
                in_place.setdefault(array.gpu, []).append(tensors[name])
            elif readable.is_dense:
                copy = Tensor(name, array.dtype, array.shape, readable.address)
                inspection.read(Memory(readable.gpu, readable), [copy], device, None)
            else:
                inspection.read(readable, [Tensor(name, array.dtype, array.shape, 0)], device, None)
        for gpu, group in in_place.items():  # together, so that small arrays share tasks
            inspection.read(Memory(gpu, arrays), group, self.device_for(gpu), None)
        inspection.record(None, self.total, list(tensors.values()))
        return inspection.conclude({}, True, {}, self.model_for(None, inspection))

    def device_for(self, gpu: int | None) -> Device:
        return self.device if gpu is None or self.device.npu else devices.select(self.choice, gpu)

    def model_for(self, checkpoint: Checkpoint | None, inspection: Inspection) -> Mapping[str, Tensor] | None:
        if not self.reference or not inspection.tensors:
            return None
        if isinstance(model := self.reference.model_for(checkpoint), NotChecked):
            inspection.not_checked.append(model)
            return None
        return model

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, self.total)

    def report(self, checkpoints: list[CheckpointReport], gaps: list[NotChecked]) -> ScanReport:
        files = tuple(file for checkpoint in checkpoints for file in checkpoint.files)
        gaps = [*(gap for checkpoint in checkpoints for gap in checkpoint.not_checked), *gaps, *self.selection.gaps()]
        if all(checkpoint.is_skipped for checkpoint in checkpoints) and not any(gap.blocking for gap in gaps):
            reason = "no tensor could be checked" if checkpoints else "nothing to check was given"
            gaps.append(NotChecked(path=None, reason=reason, blocking=True))
        if self.header_only:
            gaps.append(NotChecked(path=None, reason="the values: only headers were read", blocking=False))
        for glob in (glob for scope in self.policy.scopes for glob in scope.globs):
            if not any(matches(tensor.name, glob) for file in files for tensor in file.tensors):
                reason = f"its settings for '{glob}', which matches no tensor"
                gaps.append(NotChecked(path=self.policy.path, reason=reason, blocking=False))
        return ScanReport(
            checkpoints=tuple(checkpoints),
            files=files,
            findings=tuple(finding for checkpoint in checkpoints for finding in checkpoint.findings),
            not_checked=(*gaps, *(self.reference.gaps() if self.reference else ())),
            strict=self.policy.strict,
            suppressed=add_up(item for checkpoint in checkpoints for item in checkpoint.suppressed),
            values_read=not self.header_only,
            policy=self.policy.path,
            npu=self.npu_report(),
        )


def _config(checkpoint: Checkpoint, inspection: Inspection) -> Mapping[str, Any]:
    """The config.json beside it, unless this is an adapter or some other companion of the model."""
    folder, name = os.path.split(checkpoint.files[0])
    if not saves.DESCRIBED_BY_CONFIG.fullmatch(stem_of(name)) or not os.path.lexists(
        path := os.path.join(folder, saves.CONFIG)
    ):
        return {}
    if isinstance(config := read_config(path), NotChecked):
        inspection.not_checked.append(config)
        return {}
    return config


def _named_array(name: str, x: Any) -> Array:
    from tensorcheck.devices.libraries import as_array

    if not isinstance(name, str):
        raise TypeError(f"the names of arrays must be strings, not {name!r}")
    try:
        return as_array(x)
    except TypeError as error:
        raise TypeError(f"cannot scan {name!r}: {error}") from error


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0  # opening it will say why
