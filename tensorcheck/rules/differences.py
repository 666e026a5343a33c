"""What the comparisons of two models' settings and tokenizers have in common."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensorcheck.records.documents import Change
from tensorcheck.words import spelled

Names = tuple[str, str]  # what a message calls the two models


def both_sides(change: Change, names: Names) -> str:
    return f"{change.name} is {spelled(change.a)} in {names[0]}, and {spelled(change.b)} in {names[1]}"


def differing_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[str]:
    """Gives the keys whose values differ, but not `x.y` once it has given `x`. An absent value is None."""
    given = set()
    for key in {**a, **b}:
        if not are_equal(a.get(key), b.get(key)):
            if key.rpartition(".")[0] not in given and key.partition(".")[0] not in given:
                yield key
            given.add(key)


def are_equal(x: Any, y: Any) -> bool:
    """Compares two settings, and floats only to the 32 bits that GGUF keeps."""
    if isinstance(x, list) and isinstance(y, list):
        return len(x) == len(y) and all(map(are_equal, x, y))
    if isinstance(x, float) or isinstance(y, float):
        return repr(x) == repr(y) or (_is_real(x) and _is_real(y) and math.isclose(x, y, rel_tol=1e-6))
    return bool(x == y)


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300)
