"""What `diff`, `kl`, `timeline` and `show` find."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorcheck.records import Finding, JobReport, TensorReport, Verdict
from tensorcheck.records.documents import Change, Kind
from tensorcheck.records.tensors import Tensor

KlInput = Literal["logits", "logprobs", "probs", "histogram"]
Renames = Sequence[tuple[str, str]]  # each replaces its first text by its second, in the names of the first side


class Prefixes(NamedTuple):
    """How many names were paired although one side's start with `a` where the other's start with `b`."""

    a: str
    b: str
    pairs: int


@dataclass(frozen=True, slots=True)
class Allowance:
    """How far a tensor may move. Every bound that is given must hold, and with none it may not move at all."""

    rtol: float | None = None
    atol: float | None = None
    max_rel_l2: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorDiff:
    a: Tensor
    b: Tensor
    changed: int
    beyond: int  # rtol and atol
    max_abs: float
    index: tuple[int, ...] | None
    rel_l2: float
    cosine: float | None
    allowed: bool
    is_damaged_alike: bool = False  # both sides have NaN in one place, or an Inf that is no mask's

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def is_quantised(self) -> bool:
        a, b = self.a, self.b
        return bool((a.encoding and a.encoding.name) or (b.encoding and b.encoding.name))

    @property
    def was_zero(self) -> bool:
        """Whether A's is all zero and B's is not, so that `rel_l2` is infinite although every value is finite."""
        return self.rel_l2 == math.inf and self.cosine is None

    @property
    def snr_db(self) -> float:
        return decibels(self.rel_l2)


class GroupDiff(NamedTuple):
    """How far the weights of a layer or of a kind have moved, as one vector."""

    name: str
    tensors: int
    rel_l2: float
    bits_per_weight: float
    was_zero: bool = False

    @property
    def snr_db(self) -> float:
        return decibels(self.rel_l2)


class Merge(NamedTuple):
    """What became of an adapter's change to one weight."""

    name: str
    outcome: Literal["merged", "not merged", "merged twice", "wrong"]
    factor: float  # how many times the change the weight has moved along it
    lost: float  # the distance from an exact merge, as a share of the change
    is_along: bool = True  # whether it has moved along the change, so that `factor` is the strength of the merge


def decibels(rel_l2: float) -> float:
    """The ratio of signal to noise."""
    return -20 * math.log10(rel_l2) if rel_l2 else math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class DiffReport(JobReport):
    a: str
    b: str
    allowance: Allowance
    tensors: tuple[TensorDiff, ...]  # the worst first
    rel_l2: float | None  # of all pairs of floats as one vector, if there are any
    cosine: float | None
    reshaped: tuple[tuple[Tensor, Tensor], ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    prefixes: tuple[Prefixes, ...]
    skipped: tuple[str, ...] = ()  # what is not decoded, or not understood
    decoded: tuple[TensorDiff, ...] = ()  # weights whose stored tensors are among `tensors`
    by_layer: tuple[GroupDiff, ...] = ()  # in the model's order; only of the quantised weights, if there are any
    by_kind: tuple[GroupDiff, ...] = ()  # of quantised weights, the worst first
    documents: tuple[Kind, ...] = ()  # that both sides have, and that were compared
    changes: tuple[Change, ...] = ()  # of settings and tokens
    adapter: str | None = None  # with one, `tensors` compares B with an exact merge
    merges: tuple[Merge, ...] = ()
    lost: float | None = None  # of all merges as one vector


class WorstRow(NamedTuple):
    tensor: str
    row: int
    place: tuple[int, ...]
    kl: float


@dataclass(frozen=True, slots=True, kw_only=True)
class KlSummary:
    """The statistics of one tensor's rows, or (with `name` None) of all rows."""

    name: str | None
    rows: int
    skipped: int
    mean: float
    stderr: float | None
    max: float
    percentiles: Mapping[str, float]
    top1_agreement: float | None
    top_prob_rms: float | None
    worst: tuple[WorstRow, ...]


class Histogram(NamedTuple):
    edges: Sequence[float]
    counts: Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class KlReport(JobReport):
    reference: str
    other: str
    input: KlInput
    max_mean: float | None
    tensors: tuple[KlSummary, ...]
    total: KlSummary | None
    distribution: Histogram  # of the rows that are finite and not 0, on a logarithmic scale
    prefixes: tuple[Prefixes, ...]
    bins: int | None
    pseudocount: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """All that was saved at one step of a run."""

    path: str
    step: int | None
    verdict: Verdict
    l2: float | None
    findings: tuple[Finding, ...]
    loss: float | None = None  # this and the next two are the latest that were logged up to its step
    grad_norm: float | None = None
    learning_rate: float | None = None
    caveat: str | None = None  # why it is not safe to resume from, although it passed

    @property
    def resumable(self) -> bool:
        return self.verdict == "pass" and self.caveat is None


@dataclass(frozen=True, slots=True, kw_only=True)
class LossSource:
    """The series by which a run's loss was judged."""

    name: str
    paths: tuple[str, ...]  # of the logs that hold it
    unit: str  # "step" or "epoch"
    last: int  # the latest one that it has


@dataclass(frozen=True, slots=True, kw_only=True)
class TimelineReport(JobReport):
    run: str
    steps: tuple[Step, ...]
    last_good: Step | None  # the latest that is safe to resume from
    first_bad: Step | None
    went_first: Mapping[str, Sequence[float | None]]  # each such tensor's norm at every step
    went_first_in: Step | None  # the save in which they failed
    loss_source: LossSource | None
    policy: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class FileHeader:
    path: str
    bytes: int
    metadata: Mapping[str, str]
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class TreeReport(JobReport):
    path: str
    files: tuple[FileHeader, ...]
    kind: str = ""  # what it is, in a few words


class BadValues(NamedTuple):
    """How many values are NaN, Inf or too large, and the index and the kind of the first ones in row-major order."""

    total: int
    listed: Sequence[tuple[tuple[int, ...], str]]


class DamageMap(NamedTuple):
    """A tensor as a matrix, in which a letter stands for a cell of `height` rows and `width` columns."""

    lines: Sequence[str]
    height: int
    width: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CloseUp(JobReport):
    path: str
    tensor: Tensor
    statistics: TensorReport | None
    histogram: Histogram | None
    damage: DamageMap | None
    bad: BadValues | None = None
