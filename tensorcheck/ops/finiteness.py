"""Tests for NaN and Inf. They take every dtype, and a `SelectedRows` through its value."""

from typing import Any

from tensorcheck.devices import Choice
from tensorcheck.dtypes import BOOL
from tensorcheck.formulas import Formula, finiteness
from tensorcheck.ops.calls import Argument, OperatorCall, SelectedRows


def isnan(x: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """Whether each value is NaN."""
    return _classify(finiteness.IS_NAN, x, device, threads)


def isinf(x: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """Whether each value is +Inf or -Inf."""
    return _classify(finiteness.IS_INF, x, device, threads)


def isfinite(x: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """Whether each value is neither NaN nor Inf."""
    return _classify(finiteness.IS_FINITE, x, device, threads)


def has_nan(x: Any, *, device: Choice | None = None, threads: int | None = None) -> bool:
    """Whether any value is NaN. It stops early, and makes no temporary array."""
    return _any(finiteness.ANY_NAN, x, device, threads)


def has_inf(x: Any, *, device: Choice | None = None, threads: int | None = None) -> bool:
    """Whether any value is +Inf or -Inf. It stops early, and makes no temporary array."""
    return _any(finiteness.ANY_INF, x, device, threads)


def all_finite(x: Any, *, device: Choice | None = None, threads: int | None = None) -> bool:
    """Whether no value is NaN or Inf. It stops early, and makes no temporary array."""
    return not _any(finiteness.ANY_NOT_FINITE, x, device, threads)


def _classify(test: Formula, x: Any, device: Choice | None, threads: int | None) -> Any:
    x = _values(x)
    result, out = x.elementwise_result(BOOL)
    with OperatorCall(device, threads, x) as calculator:
        calculator.classify(test, x.array, out)
    return x.library.finished(result)


def _any(test: Formula, x: Any, device: Choice | None, threads: int | None) -> bool:
    x = _values(x)
    with OperatorCall(device, threads, x) as calculator:
        return calculator.any(test, x.array)


def _values(x: Any) -> Argument:
    return Argument("x", x.value if isinstance(x, SelectedRows) else x)
