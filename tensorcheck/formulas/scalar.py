"""Scalar operations that devices replace with forms that vectorise. These definitions say what they mean."""

from typing import Any, TypeVar

Number = TypeVar("Number", bound=Any)


def smaller(a: Number, b: Number) -> Number:
    """Neither may be NaN."""
    return a if a < b else b


def larger(a: Number, b: Number) -> Number:
    """Neither may be NaN."""
    return a if a > b else b
