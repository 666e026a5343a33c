"""What a rule is given: one tensor, or one checkpoint."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tensorcheck.records import Finding, Measurement, Rule, Severity, Tensor, TensorReport, Threshold
from tensorcheck.rules.policy import Policy, Settings

LARGEST = sys.float_info.max


class Matches(NamedTuple):
    """How many values, and the position of the first."""

    number: int
    first: int


class Values(Protocol):
    """Reads a tensor again. A rule asks only once the measurement has shown it something."""

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches: ...

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        """Each span of positions as a tensor of its own. They come in rising order, and start on whole bytes."""


@dataclass(slots=True)
class Subject:
    """A tensor whose values have been read."""

    tensor: Tensor
    found: TensorReport
    measured: Measurement
    path: str | None
    settings: Settings
    values: Values
    siblings: Mapping[str, Tensor]  # all of the checkpoint's tensors

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(-(self.found.min or 0), self.found.max or 0)

    def limit(self, threshold: Threshold) -> float:
        return self.settings.limit(threshold)

    def between(self, low: float, high: float) -> Matches:
        return self.values.find(self.tensor, low, high, False)

    def magnitudes(self, low: float, high: float = LARGEST) -> Matches:
        return self.values.find(self.tensor, low, high, True)

    def beyond(self, limit: float) -> Matches:
        return self.magnitudes(math.nextafter(limit, math.inf))

    def finding(self, rule: Rule, problem: str, severity: Severity | None = None, advice: str | None = None) -> Finding:
        return rule.finding(problem, self.path, self.tensor.name, severity=severity, advice=advice)

    def located(
        self,
        rule: Rule,
        what: str,
        where: Matches,
        more: str = "",
        severity: Severity | None = None,
        advice: str | None = None,
    ) -> Finding:
        """`what` names the offending values, and `more` follows their place."""
        index = self.tensor.index(where.first)
        if index and where.number == 1:
            what += f", at {list(index)}"
        elif index:
            what += f" in {self.found.count:,} values, the first at {list(index)}"
        return rule.finding(what + more, self.path, self.tensor.name, index, severity=severity, advice=advice)


@dataclass(frozen=True)
class Contents:
    """A checkpoint, after its values have been read."""

    path: str | None
    tensors: Mapping[str, Tensor]
    homes: Mapping[str, str]  # the file of each tensor
    selected: Sequence[Tensor]
    statistics: Mapping[str, TensorReport]  # of those that were read
    is_whole: bool  # whether `tensors` is all that the checkpoint has
    config: Mapping[str, Any]  # the config.json that describes it
    reference: Mapping[str, Tensor] | None  # the selected tensors of what it should be like
    policy: Policy

    def finding(self, rule: Rule, problem: str, name: str | None = None, severity: Severity | None = None) -> Finding:
        return rule.finding(
            problem, self.path if name is None else self.homes.get(name, self.path), name, severity=severity
        )


TensorCheck = Callable[[Subject], Finding | None]
CheckpointCheck = Callable[[Contents], Iterable[Finding]]

TENSOR_CHECKS: list[TensorCheck] = []
CHECKPOINT_CHECKS: list[CheckpointCheck] = []


def each_tensor(check: TensorCheck) -> TensorCheck:
    """There may be 100,000 tensors, so such a check looks at a number before it looks at a name."""
    TENSOR_CHECKS.append(check)
    return check


def each_checkpoint(check: CheckpointCheck) -> CheckpointCheck:
    CHECKPOINT_CHECKS.append(check)
    return check
