"""What has been measured already: under another name of the same file, or by an earlier run."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorcheck.errors import ReadError
from tensorcheck.records import Measurement, Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import Matches, Values
from tensorcheck.workflows.headers import Member

if TYPE_CHECKING:
    from tensorcheck.workflows.batch.cache import Cache

Question = tuple[Tensor, float, float, bool]  # the arguments of `Values.find`


@dataclass
class Known:
    """Of one edition of a file. Nothing is gathered unless it `is_wanted` later."""

    is_wanted: bool = False
    label: tuple[str, str] | None = None
    measurements: dict[Tensor, Measurement] = field(default_factory=dict)
    with_rows: set[Tensor] = field(default_factory=set)  # whose row norms were asked for
    matches: dict[Question, Matches] = field(default_factory=dict)
    is_cached: bool = False
    has_news: bool = False
    failure: ReadError | None = None

    def covers(self, tensors: Iterable[Tensor]) -> bool:
        return all(t in self.measurements and (t in self.with_rows or not roles.is_token_table(t)) for t in tensors)

    def learn(self, measurements: Iterator[Measurement]) -> Iterator[Measurement]:
        return map(self._note, measurements) if self.is_wanted else measurements

    def _note(self, measured: Measurement) -> Measurement:
        self.measurements[measured.tensor], self.has_news = measured, True
        if roles.is_token_table(measured.tensor):
            self.with_rows.add(measured.tensor)
        return measured

    def recall(self, member: Member) -> Iterator[Measurement]:
        if self.failure:
            raise self.failure
        yield from map(self.measurements.__getitem__, member.tensors)


@dataclass
class Remembered:
    """A second look, whose answers are kept."""

    values: Values
    known: Known

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        if (question := (tensor, low, high, either_sign)) not in self.known.matches:
            self.known.matches[question], self.known.has_news = self.values.find(*question), True
        return self.known.matches[question]

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        return self.values.measure(tensor, spans)


class Knowledge:
    def __init__(self, cache: "Cache | None") -> None:
        self.cache = cache
        self.visits: Counter[Hashable] = Counter()  # still to come, to files that have several names
        self.shared: dict[Hashable, Known] = {}

    def of(self, member: Member) -> tuple[Known, bool]:
        """What is known of the file by the time its turn comes, and whether it has to be read."""
        identity = member.edition.identity
        if known := self.shared.pop(identity, None):
            is_needed = False
        else:
            known = Known()
            if self.cache and member.tensors and (label := member.edition.label()):
                known = self.cache.load(label) or known
                known.is_wanted, known.label, known.is_cached = True, label, known.covers(member.tensors)
            is_needed = not known.is_cached
        if (visits := self.visits.pop(identity, 0) - 1) > 0:
            self.visits[identity], self.shared[identity], known.is_wanted = visits, known, True
        return known, is_needed

    def keep(self, known: Known) -> None:
        """Call it once the file has been verified."""
        if self.cache and known.label and known.has_news:
            self.cache.store(known.label, known)
            known.has_news = False
