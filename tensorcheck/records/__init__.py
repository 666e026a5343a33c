"""The records that cross layers."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple, Self, TypeVar

from tensorcheck.errors import CheckFailedError
from tensorcheck.printing import Printable

Severity = Literal["error", "warning", "note"]
Verdict = Literal["pass", "fail", "incomplete"]
Norm = TypeVar("Norm", bound=float | None)


class Role(Enum):
    """What a checkpoint is for. What was named, and safetensors outside an archive, are taken for weights."""

    WEIGHTS = auto()
    COPY = auto()  # of weights that are there in a format with a better claim
    STATE = auto()  # of training
    DATA = auto()


class Scope(Enum):
    """The checkpoints to which a rule applies, by their roles."""

    ALL = frozenset(Role)
    TRAINING = ALL - {Role.DATA}
    MODELS = TRAINING - {Role.STATE}
    OWN_WEIGHTS = MODELS - {Role.COPY}


class Cause(Enum):
    """What other code must know of a finding, where its rule has several causes."""

    CUT_SHORT = auto()  # a file that is empty or ends early
    UNLISTED = auto()  # tensors that an index leaves out


class Breach(StrEnum):
    """The names of the rules that a file's format can break. They stand here since formats cannot import the rules."""

    NOT_SAFETENSORS = "not-safetensors"
    TRUNCATED = "truncated"
    TRAILING_BYTES = "trailing-bytes"
    BAD_HEADER = "bad-header"
    NO_TENSORS = "no-tensors"
    CHECKSUM_MISMATCH = "checksum-mismatch"
    UNSAFE_PICKLE = "unsafe-pickle"
    MISSING_SHARD = "missing-shard"
    EMPTY_TENSOR = "empty-tensor"
    MISSING_SIBLING = "missing-sibling"
    BAD_SCALE = "bad-scale"


class Flaw(NamedTuple):
    """A breach of a file's format, with the name of the rule that reports it and what differs from that rule."""

    rule: Breach
    problem: str
    tensor: str | None = None
    severity: Severity | None = None
    advice: str | None = None
    cause: Cause | None = None
    path: str | None = None  # if it lies in another file than the one that was read


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorReport:
    """One tensor's statistics, which cover its finite values. All are None if the values were not read."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    nan: int | None = None
    posinf: int | None = None
    neginf: int | None = None
    zeros: int | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    l1: float | None = None
    l2: float | None = None

    @property
    def not_finite(self) -> int:
        """How many values were found to be NaN or Inf."""
        return (self.nan or 0) + (self.posinf or 0) + (self.neginf or 0)


def whole_norm(nan: int | None, posinf: int | None, neginf: int | None, finite_norm: Norm) -> Norm | float:
    """Gives a norm with its NaN and Inf, without which a ruined tensor would look sound, or empty."""
    return math.nan if nan else math.inf if posinf or neginf else finite_norm


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """Something that is wrong, and where. `path` is None for an array in memory."""

    rule: str
    severity: Severity
    path: str | None
    tensor: str | None
    index: tuple[int, ...] | None
    problem: str
    advice: str
    cause: Cause | None = field(default=None, compare=False, repr=False)
    was_lowered: bool = field(default=False, compare=False, repr=False)  # by a policy, from a severity that fails

    @property
    def message(self) -> str:
        """What is wrong, followed by the likely cause and what to do."""
        return f"{self.problem}. {self.advice}"

    def excused(self, reason: str | None) -> Self:
        """The same as a note, if there is a reason why it is no fault here."""
        return replace(self, severity="note", advice=reason) if reason else self


@dataclass(frozen=True, slots=True, eq=False)
class Threshold:
    """A number in a rule, which a policy may change to any from `least` up."""

    name: str
    default: float
    meaning: str
    least: float = 0
    higher_is_stricter: bool = False


class Rule(NamedTuple):
    """`finds` and `advice` are all that the command and the docs say of it."""

    name: str
    severity: Severity
    finds: str
    advice: str  # the likely cause, and what to do
    thresholds: tuple[Threshold, ...] = ()
    scope: Scope = Scope.MODELS
    is_damage: bool = False  # whether what it finds went wrong in writing or copying, and says nothing of the training

    def finding(
        self,
        problem: str,
        path: str | None,
        tensor: str | None = None,
        index: tuple[int, ...] | None = None,
        *,
        severity: Severity | None = None,
        advice: str | None = None,
        cause: Cause | None = None,
    ) -> Finding:
        return Finding(
            rule=self.name,
            severity=severity or self.severity,
            path=path,
            tensor=tensor,
            index=index,
            problem=problem,
            advice=advice or self.advice,
            cause=cause,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Suppressed:
    """How many findings of a rule were left out for one reason."""

    rule: str
    reason: str
    count: int
    would_fail: bool = field(default=False, compare=False, repr=False)  # any of them


@dataclass(frozen=True, slots=True, kw_only=True)
class NotChecked:
    """Something that the verdict does not cover. `blocking` means that it was asked for, so the job is incomplete."""

    path: str | None
    reason: str
    blocking: bool
    rule: str | None = field(default=None, compare=False, repr=False)  # that could not decide


ONLY_HEADERS = NotChecked(path=None, reason="the values: only headers were read", blocking=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class FileReport:
    """One file, or (with `path` None) the arrays of one call."""

    path: str | None
    bytes: int
    tensors: Sequence[TensorReport]  # a tuple in what the API gives; within a job it may be `Columns`
    cached: bool = False  # its measurements are those of an earlier run
    decoded: tuple[TensorReport, ...] = ()  # the quantised weights whose codes it holds


class Index(NamedTuple):
    path: str
    listed: Mapping[str, str]  # by each file, its tensors' names as a JSON list, which takes a third of the memory
    total_size: int | None = None
    oddity: str | None = None  # of its encoding

    def names_in(self, path: str) -> list[str]:
        return list(json.loads(self.listed.get(path, "[]")))


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceEvent:
    """One operation on an NPU's stream. Its tensors are given by dtype and shape."""

    number: int
    operation: str
    inputs: tuple[str, ...]
    output: str
    label: str
    overflowed: bool
    set_flag: bool  # it overflowed while the register was clear
    host_wait: bool
    start: float  # seconds since the NPU was made
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class NpuReport:
    """What the status register said in a job. `looked_finite` are the tensors of which it alone knew."""

    mode: str
    register_set: tuple[str, ...]
    looked_finite: tuple[str, ...]
    left_to_cpu: tuple[str, ...]  # dtypes
    first_set: TraceEvent | None


class Assertable(ABC):
    """What has passed or not, and can be asserted."""

    __slots__ = ()

    @property
    @abstractmethod
    def passed(self) -> bool: ...

    def __bool__(self) -> bool:
        """Whether it passed, so that `assert scan(path)` can fail."""
        return self.passed

    def raise_on_failure(self) -> Self:
        """Raises CheckFailedError unless it has passed."""
        if not self.passed:
            raise CheckFailedError(str(self), self)
        return self


@dataclass(frozen=True, slots=True, kw_only=True)
class Report(Printable, Assertable):
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    strict: bool = False  # whether warnings fail
    suppressed: tuple[Suppressed, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The one place where a verdict is given. A checkpoint with an error has failed, whatever else is unknown.

        A job that was not done in full is incomplete even so, since there may be more faults than it reports.
        """
        is_incomplete = any(gap.blocking for gap in self.not_checked)
        has_failed = any(map(self.fails_on, self.findings))
        if is_incomplete and (isinstance(self, JobReport) or not has_failed):
            return "incomplete"
        return "fail" if has_failed else "pass"

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity == "error" or (self.strict and finding.severity == "warning")

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"


@dataclass(frozen=True, slots=True, kw_only=True)
class JobReport(Report):
    npu: NpuReport | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointReport(Report):
    """Files that are loaded together, or (with `path` None) the arrays of one call."""

    path: str | None
    files: tuple[FileReport, ...]
    compared: tuple[str, ...] = ()  # with its config, its tokenizer or its base

    @property
    def is_skipped(self) -> bool:
        """It did not fail, but none of its tensors was looked at."""
        return self.passed and not any(file.tensors for file in self.files)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanReport(JobReport):
    """It holds the files, findings and gaps of all its checkpoints, and the gaps that belong to none."""

    checkpoints: tuple[CheckpointReport, ...]
    files: tuple[FileReport, ...]
    values_read: bool
    policy: str | None  # the file


class DeviceInfo(NamedTuple):
    name: str
    available: bool
    description: str  # or why it is not available
