"""Array libraries: reading their arrays in place, and making results of the same kind. None is imported from here."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorcheck.interop.foreign import Foreign
from tensorcheck.interop.known import CuPy, NumPy, Torch
from tensorcheck.interop.library import Library, Places
from tensorcheck.storage.arrays import Array


@cache
def library_of(kind: type) -> Library:
    if issubclass(kind, np.ndarray | np.generic):
        return NumPy()
    for name, array_class, library in (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        module = sys.modules.get(name)
        if module and issubclass(kind, getattr(module, array_class)):
            return library(module)
    return Foreign()


def as_array(x: Any) -> Array:
    """Describes x for a caller that waits for its own work. Raises TypeError, with the reason, if it cannot."""
    library = library_of(type(x))  # type: ignore[arg-type]
    array = library.view(x)
    if array.gpu is not None:
        library.lend(array.gpu)
    return array


def is_array(x: Any) -> bool:
    if type(library_of(type(x))) is not Foreign:  # type: ignore[arg-type]
        return True
    return not isinstance(x, type) and (hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__"))


def parts_of(x: Any) -> dict[str, Any]:
    """Gives the plain arrays in which x holds its values here, by what their names add to its own."""
    return library_of(type(x)).parts(x)  # type: ignore[arg-type]


def is_a_piece(x: Any) -> bool:
    """Whether other ranks hold the rest of it."""
    return library_of(type(x)).is_a_piece(x)  # type: ignore[arg-type]


def places_of(xs: Sequence[Any]) -> Places | None:
    """Says where many arrays now lie, or gives None if they must be looked at one by one."""
    libraries = list(map(library_of, set(map(type, xs))))
    return libraries[0].places(xs) if len(set(map(type, libraries))) == 1 else None
