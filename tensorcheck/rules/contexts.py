"""What a rule is given, and the decorators by which it asks for that."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.weights import QuantisedWeights, Use
from tensorcheck.formulas.statistics import peak_between
from tensorcheck.records import Finding, Index, NotChecked, Rule, Severity, TensorReport, Threshold
from tensorcheck.records.documents import Compared, Documents, Kind
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.statistics import Matches, Measurement, Rows, StatisticsTable, ValueReader
from tensorcheck.words import counted, number

if TYPE_CHECKING:  # commands that apply no policy start sooner without it
    from tensorcheck.records.comparisons import Prefixes
    from tensorcheck.rules.policy import Policy, Settings

LARGEST = sys.float_info.max


@dataclass(slots=True, eq=False, repr=False)
class TensorContext:
    """A tensor whose values have been read."""

    file: "FileContext"
    tensor: Tensor
    found: TensorReport
    measured: Measurement
    settings: "Settings"
    use: Use | None  # if it is a part of a quantised weight

    @property
    def is_codes(self) -> bool:
        """Whether its numbers mean nothing until they are decoded."""
        return self.use is not None and self.use.is_codes

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return peak_between(self.found.min or 0, self.found.max or 0)

    def limit(self, threshold: Threshold) -> float:
        return self.settings.limit(threshold)

    def between(self, low: float, high: float) -> Matches:
        return self.file.values.find(self.tensor, low, high, False)

    def magnitudes(self, low: float) -> Matches:
        return self.file.values.find(self.tensor, low, LARGEST, True)

    def finding(self, rule: Rule, problem: str, advice: str | None = None) -> Finding:
        return rule.finding(problem, self.file.path, self.tensor.name, advice=advice)

    def located(self, rule: Rule, what: str, where: Matches, more: str = "") -> Finding:
        """`what` names the offending values, and `more` follows their place."""
        index = self.tensor.index(where.first)
        if index and where.number == 1:
            what += f", at {list(index)}"
        elif index:
            what += f" in {self.found.count:,} values, the first at {list(index)}"
        return rule.finding(what + more, self.file.path, self.tensor.name, index)

    def over_the_limit(self, rule: Rule, limit: float) -> Finding:
        """Gives the finding for the magnitudes above a limit, of which there must be some."""
        where = self.magnitudes(math.nextafter(limit, math.inf))
        what = f"{counted(where.number, 'magnitude')} over {limit:g}"
        return self.located(rule, what, where, f"; the largest is {number(self.peak)}")


@dataclass(slots=True, eq=False, repr=False)
class FileContext:
    """A file whose values have been read, or the arrays of one call."""

    path: str | None
    table: StatisticsTable
    values: ValueReader
    policy: "Policy"
    siblings: Mapping[str, Tensor]  # all of the checkpoint's tensors
    uses: Mapping[str, Use]  # of those that are parts of quantised weights
    tokens: int | None  # how many ids the model's tokenizer has

    def tensor(self, row: int) -> TensorContext:
        tensor, measured = self.table.tensors[row], self.table.measurement(row)
        settings, use = self.policy.settings(tensor.name), self.use_of(tensor)
        return TensorContext(self, tensor, measured.statistics, measured, settings, use)

    def rows_by_settings(self) -> list[tuple["Settings", Container[int]]]:
        """Groups the rows by the policy's scopes that cover them."""
        if not self.policy.scopes:
            return [(self.policy.everywhere, range(len(self.table)))]
        names, groups = self.table.names, defaultdict(set)
        for row, covering in enumerate(zip(*(map(scope.covers, names) for scope in self.policy.scopes), strict=True)):
            groups[tuple(map(bool, covering))].add(row)
        return [(self.policy.settings(names[min(rows)]), rows) for rows in groups.values()]

    def use_of(self, tensor: Tensor) -> Use | None:
        """Says what part of a quantised weight a tensor is. A decoded weight is none, though named like its codes."""
        return None if isinstance(tensor.encoding, Matrix) else self.uses.get(tensor.name)


class Reference(NamedTuple):
    """How a checkpoint's selected tensors pair with those of the model that it should be like."""

    pairs: Sequence[tuple[Tensor, Tensor]]  # the reference's first
    missing: Sequence[Tensor]
    extra: Sequence[Tensor]
    prefixes: "Sequence[Prefixes]"  # in spite of which names were paired
    tensors: Sequence[Tensor]  # all of the reference's
    documents: Documents
    wanted: Sequence[Kind]  # the documents that the checkpoint should have too


class Base(NamedTuple):
    """The model for which a checkpoint should be an adapter."""

    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]


@dataclass(kw_only=True, eq=False, repr=False)
class CheckpointContext:
    """A checkpoint, after its values have been read."""

    path: str | None
    tensors: Mapping[str, Tensor]
    selected: Sequence[Tensor]
    files: Sequence[FileContext]  # whose values were read
    findings: Sequence[Finding]  # about its files and tensors
    is_whole: bool  # whether `tensors` is all that the checkpoint has
    documents: Documents
    reference: Reference | None
    policy: "Policy"
    is_of_one_rank: bool  # so that its tensors are pieces, under the names of a wrapper
    quantised: QuantisedWeights
    base: Base | None

    def statistics(self, name: str) -> TensorReport | None:
        """Gives the statistics of a stored tensor, if it was read."""
        table, row = self._rows.get(name, (None, 0))
        return table[row] if table else None

    @cached_property
    def _rows(self) -> dict[str, tuple[StatisticsTable, int]]:
        """Each name's table and row. A weight's codes come after it, so they keep a name that both have."""
        return {name: (file.table, row) for file in self.files for row, name in enumerate(file.table.names)}

    @cached_property
    def loras(self) -> list[Tensor]:
        """The halves of LoRA pairs among its tensors."""
        return roles.loras(self.tensors.values())

    @cached_property
    def weights(self) -> Mapping[str, Tensor]:
        """Its tensors, with each quantised weight as one."""
        return self.quantised.applied_to(self.tensors) if self.quantised.weights else self.tensors

    @cached_property
    def embedding(self) -> Tensor | None:
        """The embedding with the most rows, if this is a whole model."""
        return None if self.is_of_one_rank else roles.embedding_among(list(self.weights.values()))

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


Check = TypeVar("Check")


class Checks(list[Check]):
    """A decorator that lists the functions which it is put on."""

    def __call__(self, check: Check) -> Check:
        self.append(check)
        return check


TensorCheck = Callable[[TensorContext], Finding | None]
Screen = Callable[[FileContext, "Settings"], Rows]


class TensorChecks(Checks[TensorCheck]):
    """Lists the checks of single tensors. Each is made only of the rows that its screen picks from whole columns."""

    def __init__(self) -> None:
        self.screens: dict[TensorCheck, Screen] = {}

    def among(self, screen: Screen) -> Callable[[TensorCheck], TensorCheck]:
        def register(check: TensorCheck) -> TensorCheck:
            self.screens[check] = screen
            return self(check)

        return register

    def due(self, file: FileContext) -> dict[int, list[TensorCheck]]:
        """Gives the checks that are to be made of each row, in their order."""
        due = defaultdict(list)
        for settings, rows in file.rows_by_settings():
            for check in self:
                for row in set(self.screens[check](file, settings)):
                    if row in rows:
                        due[row].append(check)
        return due


each_tensor = TensorChecks()
each_codes = TensorChecks()  # in place of those, for the codes of a quantised weight
each_file = Checks[Callable[[FileContext], Iterable[Finding]]]()
each_checkpoint = Checks[Callable[[CheckpointContext], Iterable[Finding | Compared | NotChecked]]]()
each_save = Checks[Callable[[Save], Iterable[Finding]]]()
