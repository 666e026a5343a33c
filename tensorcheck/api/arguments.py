"""What the functions take."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorcheck.paths import as_typed

Path = str | os.PathLike[str]
Globs = str | Iterable[str]


def paths_or_object(target: Any) -> tuple[list[str] | None, Any]:
    """Gives the paths that a target names, or else None and the live object. An iterator is used up."""
    if isinstance(target, str | os.PathLike):
        return [as_typed(target)], None
    is_numbers = hasattr(target, "__dlpack__") and getattr(getattr(target, "dtype", None), "kind", "f") not in "OSUT"
    is_whole = is_numbers or any(hasattr(target, name) for name in ("__cuda_array_interface__", "state_dict"))
    if is_whole or isinstance(target, Mapping) or not isinstance(target, Iterable):
        if target is None or type(target) in (bool, int, float):
            raise TypeError(f"expected a path, several paths, or an object that holds arrays, not {target!r}")
        return None, target
    items = list(target)
    paths = [item for item in items if isinstance(item, str | bytes | os.PathLike)]
    if len(paths) == len(items):
        return list(map(as_typed, paths)), None
    if paths or isinstance(target, bytes):
        raise TypeError("expected a path, several paths, or an object that holds arrays, and not a mixture of them")
    return None, target if isinstance(target, list | tuple) else items


def optional_path(path: Path | None) -> str | None:
    return None if path is None else as_typed(path)


def globs(given: Globs) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def bound(name: str, value: float | None, *, may_be_inf: bool = False) -> float | None:
    if value is not None and not (0 <= value < math.inf or (may_be_inf and value == math.inf)):
        raise ValueError(f"{name} must be a finite number from 0 up, not {value}")
    return None if value is None else float(value)
