"""A formula as the operator kernels call it. A device supplies only the loops."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import number_at
from tensorcheck.devices.workspace import MAX_GIVEN, Variant
from tensorcheck.dtypes import DType
from tensorcheck.formulas.finiteness import either, is_not_finite

NOTHING_GIVEN = (0.0,) * MAX_GIVEN


class Terms(NamedTuple):
    """A formula's steps, for one variant.

    A map counts as a reduction too: of whether any rounded result is not finite. LLVM drops that if it is unused.
    """

    evaluate: Function  # (x, y, given): a map's result as a bit pattern, or a reduction's term
    term: Function  # of what `evaluate` returned
    merge: Function
    start: Any
    finish: Function  # (total, given)


@inline
def given_at(given: Any, slot: int) -> Any:
    """The numbers that a call was given, as they are for one result of the reduction."""
    a, b, c, d = given
    return number_at(a, slot), number_at(b, slot), number_at(c, slot), number_at(d, slot)


@inline
def one_given_at(number: Any, slot: int) -> Any:
    return number_at(number, slot), 0.0, 0.0, 0.0


@inline
def unchanged(x: Any) -> Any:
    return x


@cache
def as_float(dtype: DType) -> Function:
    return inline(lambda x: np.float64(x)) if dtype.is_integer else unchanged


@cache
def terms(variant: Variant) -> Terms:
    formula, operands = variant.formula, len(variant.operands)
    lift, finish = inline(formula.lift or unchanged), inline(formula.finish or unchanged)
    lift_given, finish_given = lift.__code__.co_argcount - operands, finish.__code__.co_argcount - 1
    first, second = as_float(variant.operands[0]), as_float(variant.operands[-1])
    encode = unchanged if formula.merge else codec.encoder(variant.result)

    @inline
    def evaluate(x: Any, y: Any, given: Any) -> Any:
        return encode(lift(*(first(x), second(y))[:operands] + given[:lift_given]))

    @inline
    def finish_total(total: float, given: Any) -> Any:
        return finish(*(total,) + given[:finish_given])  # noqa: RUF005 - Numba cannot unpack into a tuple

    if formula.merge:
        return Terms(evaluate, unchanged, inline(formula.merge), formula.start, finish_total)
    decode = codec.decoder(variant.result)
    return Terms(evaluate, inline(lambda bits: is_not_finite(decode(bits))), either, False, finish_total)
