"""The record of what crossed between modules, in the order in which it ran."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from tensorcheck.devices.meters import LAYOUT, Floats, Summaries, are_finite
from tensorcheck.dtypes import DType
from tensorcheck.formulas.statistics import Summary, peak_between


class Site(NamedTuple):
    """A module of the traced model, or one of its weights."""

    name: str
    kind: str  # which a weight does not have
    parent: "Site | None"  # which is None for the world outside the model
    is_block: bool = False  # one of a list of like modules, such as a transformer's layers


@dataclass(slots=True, eq=False)
class Call:
    """One run of a module."""

    site: Site
    caller: "Call | None" = None


@dataclass(slots=True, eq=False)
class Reading:
    """One tensor as it was when it first crossed."""

    name: str  # of the module that made it
    dtype: DType
    shape: Sequence[int]
    count: int
    order: list[int] | None  # of its axes in memory, unless that is row-major


class Way(IntEnum):
    """How values cross from the call that made them to the one that takes them."""

    INPUT = auto()  # to a child
    OUTPUT = auto()  # to the caller
    GRADIENT = auto()  # back to the call that had made a value
    WHOLE_GRADIENT = auto()  # of a call's output, summed over all its uses
    WEIGHT_GRADIENT = auto()  # to a parameter, which stands as a call of its own


# The way, the maker, the taker and what crossed. A step has thousands, and a record takes longer to make.
Crossing: TypeAlias = tuple[Way, Call, Call, Sequence[Reading]]


@dataclass
class Log:
    crossings: list[Crossing] = field(default_factory=list)
    deliveries: list[Callable[[], list[Summaries]]] = field(default_factory=list)
    scaler: Any = None  # that scaled a loss meanwhile

    @property
    def calls(self) -> int:
        return list(map(itemgetter(0), self.crossings)).count(Way.INPUT)

    @cached_property
    def _delivered(self) -> Summaries:
        parts = [part for delivered in self.deliveries for part in delivered()]
        return Summaries([x for part in parts for x in part.arrays], b"".join(part.data for part in parts))

    @property
    def is_finite(self) -> bool:
        """Waits for the devices. It makes no record, since it is asked at each step."""
        return are_finite(self._delivered.data)

    @cached_property
    def _summaries(self) -> dict[Floats, Summary]:
        arrays, data = self._delivered
        return dict(zip(arrays, LAYOUT.unpack_many(data), strict=True)) if data else {}

    def measured(self, readings: Iterable[Reading]) -> list[tuple[Reading, Summary]]:
        """Gives those that have values, with their summaries."""
        return [(reading, self._summaries[reading]) for reading in readings if reading in self._summaries]


def peak_of(summary: Summary) -> float:
    """Gives the largest finite magnitude."""
    return max(peak_between(summary.census.low, summary.census.high), 0.0)


def is_a_mask(reading: Reading, summary: Summary) -> bool:
    """Whether it holds a fill that leaves places out, and is not the size of anything.

    That is -Inf or a large negative number among zeros, or about the dtype's lowest number among any others.
    """
    census = summary.census
    if census.nan or census.posinf:
        return False
    if census.high == 0 and census.zeros:
        has_a_large_fill = census.low <= -1e4 and (not census.neginf or has_one_magnitude(summary))
        if has_a_large_fill or (census.neginf and census.low == 0):
            return True
    return census.low <= -0.99 * reading.dtype.largest and census.high < 0.01 * reading.dtype.largest


def has_one_magnitude(summary: Summary) -> bool:
    """Whether all its finite values but the zeros are of one size."""
    moments, peak = summary.moments, peak_of(summary)
    return math.isclose(moments.absolute * moments.unit, peak * (moments.finite - summary.census.zeros), rel_tol=1e-4)
