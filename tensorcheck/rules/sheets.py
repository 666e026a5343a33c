"""How the rules pass over the many tensors of a large model that are plainly sound."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count, repeat
from operator import ge, le
from typing import Any

from tensorcheck.records import Measurement
from tensorcheck.records.columns import Columns
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import containing

Rows = Iterable[int]


@dataclass
class Sheet:
    """What was measured of some tensors of one dtype, a row for each. All are finite, and none has row norms."""

    tensors: Sequence[Tensor]
    found: Columns
    flat: Sequence[int]  # as in a `Measurement`
    zero_runs: Sequence[Sequence[int]]  # three columns of lengths: the leading, the trailing and the longest
    measurement: Callable[[int], tuple[Tensor, Measurement]]  # of a row

    @cached_property
    def names(self) -> list[str]:
        return list(self.found.column("name"))

    @cached_property
    def peak(self) -> float:
        return float(max(-min(self.found.column("min")), max(self.found.column("max"))))

    @property
    def is_of_integers(self) -> bool:
        return self.tensors[0].dtype.is_integer

    @property
    def all(self) -> Rows:
        return range(len(self.tensors))

    def reaching(self, magnitude: float) -> Rows:
        """Gives the rows that have a value of this magnitude or more."""
        if self.peak < magnitude:
            return ()
        lows, highs = self.found.column("min"), self.found.column("max")
        return *rows_where(map(le, lows, repeat(-magnitude))), *rows_where(map(ge, highs, repeat(magnitude)))

    def named(self, *words: str) -> Rows:
        return containing(self.names, *words)


def rows_where(flags: Iterable[Any]) -> Rows:
    return compress(count(), flags)


Measurements = Iterable[tuple[Tensor, Measurement]] | Sheet
