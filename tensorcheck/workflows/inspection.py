"""Measures one checkpoint, and applies the rules and the policy to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorcheck import engine
from tensorcheck.devices.base import Device
from tensorcheck.records import CheckpointReport, FileReport, Finding, Measurement, NotChecked, Tensor, TensorReport
from tensorcheck.rules import holes, roles
from tensorcheck.rules.cast import Cast
from tensorcheck.rules.catalog import CHECKPOINT_CHECKS, TENSOR_CHECKS
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.subjects import Contents, Subject, Values
from tensorcheck.storage import Source
from tensorcheck.workflows.batch.pools import Threads
from tensorcheck.workflows.second_look import SecondLook


@dataclass
class Inspection:
    """Call `read` or `take` for each source of values, `record` for each file, and `conclude` at the end."""

    path: str | None
    tensors: Mapping[str, Tensor]
    policy: Policy
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cast = self.policy.cast and Cast(self.policy.cast)
        self.files: list[FileReport] = []
        self.selected: list[Tensor] = []
        self.statistics: dict[str, TensorReport] = {}
        self._fresh: dict[str, TensorReport] = {}  # read, and not yet recorded
        self._pending: list[Finding] = []

    def read(
        self, source: Source, tensors: Iterable[Tensor], device: Device, threads: int, advance: Callable[[int], None]
    ) -> None:
        measurements = engine.measure(source, tensors, device, threads, roles.is_token_table, advance)
        self.take(measurements, SecondLook(source, Threads(threads)), self.path)

    def take(self, measurements: Iterable[Measurement], values: Values, path: str | None) -> None:
        """Rules run as each tensor is finished, so that its row norms need not be kept."""
        with_runs = []
        for measured in measurements:
            tensor, found = measured.tensor, measured.statistics
            subject = Subject(tensor, found, measured, path, self.policy.settings(tensor.name), values, self.tensors)
            self._fresh[tensor.name] = found
            self._pending += [finding for check in TENSOR_CHECKS if (finding := check(subject))]
            if self.cast:
                self._pending += self.cast.check(subject)
            if found.zeros and holes.has_runs(measured):
                with_runs.append(subject)
        self._pending += holes.find(with_runs)

    def record(self, path: str | None, size: int, selected: Sequence[Tensor], cached: bool = False) -> None:
        """Takes in what was read since the last call, in the order of `selected`."""
        reports = tuple(self._fresh.get(tensor.name) or _unread(tensor) for tensor in selected)
        self.files.append(FileReport(path=path, bytes=size, tensors=reports, cached=cached))
        self.selected += selected
        self.statistics |= self._fresh
        if self._pending:
            places = {tensor.name: place for place, tensor in enumerate(selected)}
            self.findings += sorted(self._pending, key=lambda finding: places[finding.tensor or ""])
        self._fresh, self._pending = {}, []

    def discard(self, gap: NotChecked) -> None:
        """Forgets what was read of a file that then failed or changed."""
        self._fresh, self._pending = {}, []
        self.not_checked.append(gap)

    def conclude(
        self,
        homes: Mapping[str, str],
        is_whole: bool,
        config: Mapping[str, Any],
        reference: Mapping[str, Tensor] | None,
    ) -> CheckpointReport:
        policy = self.policy
        contents = Contents(
            self.path, self.tensors, homes, self.selected, self.statistics, is_whole, config, reference, policy
        )
        self.findings += (finding for check in CHECKPOINT_CHECKS for finding in check(contents))
        if self.cast and self.statistics:
            self.findings.insert(
                0, self.cast.summary(self.path, is_whole and len(self.statistics) == len(self.tensors))
            )
        if self.tensors and not is_whole and (policy.required or reference is not None):
            reason = "whether a tensor is missing, since only a part of the checkpoint is known"
            self.not_checked.append(NotChecked(path=self.path, reason=reason, blocking=False))
        findings, suppressed = policy.judge(self.findings)
        return CheckpointReport(
            path=self.path,
            files=tuple(self.files),
            findings=findings,
            not_checked=tuple(self.not_checked),
            strict=policy.strict,
            suppressed=suppressed,
        )


def _unread(tensor: Tensor) -> TensorReport:
    return TensorReport(name=tensor.name, dtype=tensor.dtype.name, shape=tensor.shape, count=tensor.count)
