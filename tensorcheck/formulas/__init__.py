"""The mathematics, stated once as scalar functions that run in Python and compile for every device."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Fold(NamedTuple):
    """A reduction whose values may be taken in any order.

    `lift(x, position, context)` is the state of one value, `merge(a, b)` joins two states, and `start` is the state
    of no values.
    """

    start: Any
    lift: Callable[..., Any]
    merge: Callable[..., Any]
