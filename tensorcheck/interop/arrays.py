"""Array libraries: reading their arrays in place, and making results of the same kind. None is imported from here."""

import sys
from functools import cache
from typing import Any

import numpy as np

from tensorcheck.interop.foreign import Foreign
from tensorcheck.interop.known import CuPy, NumPy, Torch
from tensorcheck.interop.library import Library
from tensorcheck.storage.arrays import Array


@cache
def library_of(kind: type) -> Library:
    if issubclass(kind, np.ndarray | np.generic):
        return NumPy()
    for name, array_class, library in (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        if (module := sys.modules.get(name)) and issubclass(kind, getattr(module, array_class)):
            return library(module)
    return Foreign()


def as_array(x: Any) -> Array:
    """For a caller that waits for its own work. Raises TypeError, with the reason, for anything that cannot be read."""
    library = library_of(type(x))  # type: ignore[arg-type]
    array = library.view(x)
    if array.gpu is not None:
        library.lend(array.gpu)
    return array
