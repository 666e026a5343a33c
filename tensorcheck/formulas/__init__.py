"""The mathematics, stated once as scalar functions that run in Python and compile for every device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple


class Fold(NamedTuple):
    """A reduction whose values may be taken in any order.

    `lift(x, position, context)` is the state of one value, `merge(a, b)` joins two states, and `start` is the state
    of no values.
    """

    start: Any
    lift: Callable[..., Any]
    merge: Callable[..., Any]


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """An operator: a map, or with `merge` a reduction to one number.

    `lift` takes one value of each operand, and `finish` takes the merged total. After those, each takes as many of the
    numbers that the call was given as it has parameters for. Floats arrive as float32 if that holds them exactly, and
    everything else as float64. Either function may be None, which changes nothing.
    """

    name: str  # unique: it is the key of the compiled code
    lift: Callable[..., Any] | None
    merge: Callable[..., Any] | None = None
    start: float = 0.0
    finish: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return self.name

    def given(self, operands: int) -> int:
        """How many numbers a call must give it."""
        steps = (self.lift, operands), (self.finish, 1)
        return max((step.__code__.co_argcount - values for step, values in steps if step), default=0)

    @cached_property
    def joining(self) -> "Formula":
        """The reduction that joins this one's unfinished totals."""
        return replace(self, name=f"{self.name}, joined", lift=None) if self.lift else self


COPY = Formula("copy", None)
