"""Dynamic loss scaling."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensorcheck.devices import Choice
from tensorcheck.formulas.finiteness import checked_scale
from tensorcheck.interop.arrays import library_of
from tensorcheck.ops.calls import Argument, OperatorCall, SelectedRows, real

FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to Inf


def check_finite_and_unscale(
    xs: Iterable[Any], scale: float, *, device: Choice | None = None, threads: int | None = None
) -> tuple[list[Any], bool]:
    """Each array times 1 / scale, as a new one of its dtype, and whether any input or result is not finite."""
    if hasattr(xs, "shape") or isinstance(xs, Mapping | str) or not isinstance(xs, Iterable):
        raise TypeError(f"xs must be a list of arrays, not {type(xs).__name__}")
    scale, results, found = checked_scale(real("scale", scale)), list(xs), False
    kinds = set(map(type, results))
    flat = library_of(*kinds).flat_arrays(results) if len(kinds) == 1 else None
    if flat:
        with OperatorCall(device, threads, Argument("xs[0]", results[0])) as calculator:
            return flat.results, any(calculator.unscale(flat.arrays, flat.outs, scale))
    places: dict[int | None, dict[int, Argument]] = defaultdict(dict)
    for i, x in enumerate(results):
        argument = Argument(f"xs[{i}]", x.value if isinstance(x, SelectedRows) else x, floats_only=True)
        places[argument.array.gpu][i] = argument
    for arguments in places.values() or [{}]:
        outputs = [x.elementwise_result() for x in arguments.values()]
        with OperatorCall(device, threads, *arguments.values()) as calculator:
            found |= any(calculator.unscale([x.array for x in arguments.values()], [out for _, out in outputs], scale))
        for (i, x), (result, _) in zip(arguments.items(), outputs, strict=True):
            result = x.library.finished(result)
            results[i] = replace(results[i], value=result) if isinstance(results[i], SelectedRows) else result
    return results, found


def update_loss_scaling(
    found_inf: bool,
    scale: float,
    good_steps: int,
    bad_steps: int,
    *,
    incr_every: int,
    decr_every: int,
    incr_ratio: float,
    decr_ratio: float,
) -> tuple[float, int, int]:
    """The next (scale, good_steps, bad_steps).

    After `decr_every` hits in a row the scale shrinks, but not below 1. After `incr_every` clean steps in a row it
    grows, unless it would overflow float32.
    """
    scale = checked_scale(real("scale", scale))
    good_steps, bad_steps = _count("good_steps", good_steps, 0), _count("bad_steps", bad_steps, 0)
    incr_every, decr_every = _count("incr_every", incr_every, 1), _count("decr_every", decr_every, 1)
    incr_ratio, decr_ratio = real("incr_ratio", incr_ratio), real("decr_ratio", decr_ratio)
    if not 1 <= incr_ratio < math.inf:
        raise ValueError(f"incr_ratio must be finite and at least 1, not {incr_ratio}")
    if not 0 < decr_ratio <= 1:
        raise ValueError(f"decr_ratio must be above 0 and at most 1, not {decr_ratio}")
    if found_inf:
        return (max(scale * decr_ratio, 1.0), 0, 0) if bad_steps + 1 >= decr_every else (scale, 0, bad_steps + 1)
    if good_steps + 1 < incr_every:
        return scale, good_steps + 1, 0
    return scale * incr_ratio if scale * incr_ratio < FLOAT32_OVERFLOW else scale, 0, 0


def _count(name: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count
