"""What a rule is given, and the decorators by which it asks for that."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from tensorcheck.encodings.folding import QuantisedWeights, Use
from tensorcheck.records import Finding, Index, Measurement, NotChecked, Rule, Severity, TensorReport, Threshold
from tensorcheck.records.documents import Compared, Documents
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.sheets import Rows, Sheet

if TYPE_CHECKING:  # commands that apply no policy start sooner without it
    from tensorcheck.rules.policy import Policy, Settings

LARGEST = sys.float_info.max


# "typical": the RMS of a typical block. "fill": the offset, the length and the byte of the longest run of one byte
# other than 0. "fractions": how many values are not whole, and the position of the first.
Question = Literal["typical", "fill", "fractions"]


class Matches(NamedTuple):
    """How many values, and the position of the first."""

    number: int
    first: int


class Values(Protocol):
    """Reads a tensor again. A rule asks only once the measurement has shown it something."""

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches: ...

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        """Measures each span of positions by itself. They come in rising order, and start on whole bytes."""

    def ask(self, tensor: Tensor, question: Question) -> Sequence[float]: ...


@dataclass(slots=True)
class TensorContext:
    """A tensor whose values have been read."""

    tensor: Tensor
    found: TensorReport
    measured: Measurement
    path: str | None
    settings: "Settings"
    values: Values
    siblings: Mapping[str, Tensor]  # all of the checkpoint's tensors
    use: Use | None = None  # if it is a part of a quantised weight

    @property
    def is_codes(self) -> bool:
        """Whether its numbers mean nothing until they are decoded."""
        return self.use is not None and self.use.role == "codes"

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(-(self.found.min or 0), self.found.max or 0)

    def limit(self, threshold: Threshold) -> float:
        return self.settings.limits.get(threshold, threshold.default)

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
class CheckpointContext:
    """A checkpoint, after its values have been read."""

    path: str | None
    tensors: Mapping[str, Tensor]
    selected: Sequence[Tensor]
    statistics: Mapping[str, TensorReport]  # of those that were read
    is_whole: bool  # whether `tensors` is all that the checkpoint has
    documents: Documents
    reference: Mapping[str, Tensor] | None  # the selected tensors of what it should be like
    policy: "Policy"
    is_of_one_rank: bool = False  # so that its tensors are pieces, under the names of a wrapper
    folding: QuantisedWeights = field(default_factory=QuantisedWeights)
    base: Mapping[str, Tensor] | None = None  # the model for which it should be an adapter

    @cached_property
    def loras(self) -> list[Tensor]:
        """The halves of LoRA pairs among its tensors."""
        return roles.loras(self.tensors.values())

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:
        """Its tensors, with each quantised weight as one."""
        return self.folding.applied_to(self.tensors) if self.folding.weights else self.tensors

    def finding(self, rule: Rule, problem: str, name: str | None = None, severity: Severity | None = None) -> Finding:
        path = self.tensors[name].path if name is not None and name in self.tensors else self.path
        return rule.finding(problem, path, name, severity=severity)


class Shards(NamedTuple):
    """A checkpoint's files, as their headers describe them."""

    listed_in: Index | None
    held: Mapping[str, Sequence[Tensor]]  # by each file that has any
    is_whole: bool


class Trend(NamedTuple):
    """A weight's finite norms: at the first save that had it, at the latest where it had not blown up, and now."""

    tensor: Tensor
    path: str | None
    first: float
    before: float
    now: float


class Save(NamedTuple):
    """One step of a run, beside those before it."""

    path: str
    trends: Sequence[Trend]
    shapes: Mapping[str, tuple[int, ...]]  # of its weights
    earlier_shapes: Mapping[str, tuple[int, ...]]  # at the latest save that passed, or none if this one did not
    policy: "Policy"


class Watcher:
    """A check that remembers the tensors that it has seen. Each checkpoint gets a new one."""

    def __init__(self, policy: "Policy") -> None:
        pass

    @staticmethod
    def is_on(policy: "Policy") -> bool:
        return True

    def skim(self, sheet: Sheet) -> Rows:
        """Gives the rows that it must `see`."""
        return sheet.all

    def see(self, subject: TensorContext) -> Iterable[Finding]:
        return ()

    def end_file(self) -> Iterable[Finding]:
        """It is called even if the file could not be read to its end."""
        return ()

    def end_checkpoint(self, contents: CheckpointContext) -> Iterable[Finding]:
        return ()


Check = TypeVar("Check")


class Checks(list[Check]):
    """A decorator that lists the functions which it is put on."""

    def __call__(self, check: Check) -> Check:
        self.append(check)
        return check


TensorCheck = Callable[[TensorContext], Finding | None]
Screen = Callable[[Sheet, "Settings"], Rows]


class TensorChecks(Checks[TensorCheck]):
    """There may be a million tensors, so a check should say `among` which rows of a sheet it can find anything."""

    def __init__(self) -> None:
        self.screens: dict[TensorCheck, Screen] = {}

    def among(self, screen: Screen) -> Callable[[TensorCheck], TensorCheck]:
        def register(check: TensorCheck) -> TensorCheck:
            self.screens[check] = screen
            return self(check)

        return register

    def suspects(self, sheet: Sheet, settings: "Settings") -> Rows:
        for check in self:
            yield from self.screens[check](sheet, settings) if check in self.screens else sheet.all


def no_sheet(sheet: Sheet, settings: "Settings") -> Rows:
    """The screen of a check for what no sheet holds."""
    return ()


each_tensor = TensorChecks()
each_codes = Checks[TensorCheck]()  # in place of those, for the codes of a quantised weight
each_checkpoint = Checks[Callable[[CheckpointContext], Iterable[Finding | Compared | NotChecked]]]()
each_loading = Checks[
    Callable[[Shards], Iterable[Finding]]
]()  # by any command, so these stand in `shards`, which all import
each_save = Checks[Callable[[Save], Iterable[Finding]]]()
watchers = Checks[type[Watcher]]()
