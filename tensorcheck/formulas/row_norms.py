"""The L2 norm of a row in one pass, free of overflow and underflow."""

import math
from typing import NamedTuple

from tensorcheck.formulas.pnorm import square
from tensorcheck.formulas.statistics import HUGE, HUGE_UNIT, TINY, TINY_UNIT


def lift_square(x: float, _position: int, _context: float) -> float:
    """Enough for every dtype but F64: float64 holds any sum of their squares."""
    return square(x)


def root(squares: float) -> float:
    return math.sqrt(squares)


class RangedSquares(NamedTuple):
    """Blue's three sums of squares, each in a unit that suits its range of magnitudes."""

    tiny: float
    ordinary: float
    huge: float


def lift_ranged_square(x: float, _position: int, _context: float) -> RangedSquares:
    is_tiny, is_huge = abs(x) < TINY, abs(x) > HUGE
    scaled = x * (HUGE_UNIT if is_tiny else TINY_UNIT if is_huge else 1.0)
    term = square(scaled)
    return RangedSquares(term if is_tiny else 0.0, 0.0 if is_tiny | is_huge else term, term if is_huge else 0.0)


def merge_ranged_squares(a: RangedSquares, b: RangedSquares) -> RangedSquares:
    return RangedSquares(a.tiny + b.tiny, a.ordinary + b.ordinary, a.huge + b.huge)


def ranged_root(squares: RangedSquares) -> float:
    if squares.huge > 0:
        return math.sqrt(squares.huge + squares.ordinary * TINY_UNIT * TINY_UNIT) * HUGE_UNIT
    if squares.ordinary == 0:
        return math.sqrt(squares.tiny) * TINY_UNIT
    return math.sqrt(squares.ordinary + squares.tiny * TINY_UNIT * TINY_UNIT)
