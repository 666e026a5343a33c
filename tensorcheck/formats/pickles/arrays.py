"""NumPy's arrays, whose bytes lie inside the pickle."""

import math
import re
from collections.abc import Iterable
from typing import Any

from tensorcheck.dtypes import DType, dtype_named
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.standins import Payload, StandIn
from tensorcheck.formats.pickles.views import UnreadableError, big_endian, sizes, view
from tensorcheck.records.tensors import Extent, Tensor, row_major

MAKERS = frozenset(
    f"numpy.{core}.{function}"
    for core in ("core", "_core")
    for function in ("multiarray._reconstruct", "numeric._frombuffer")
)
SCALAR_MAKERS = frozenset(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core"))
KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
NOT_NUMBERS = "SUMmO"  # strings, dates and objects


def is_array(node: StandIn) -> bool:
    """Whether it is an array, and not one of objects, which is a container."""
    return node.maker in MAKERS and node.arguments is not None and not _holds_objects(node)


def objects_in(node: StandIn) -> Iterable[tuple[int | str, Any]]:
    """Numbers the items of an array of objects. That of an array without axes, as a saved dict is, has no number."""
    if node.maker not in MAKERS or not _holds_objects(node):
        return ()
    has_axes = not any(type(field) is tuple and not field for field in node.state)
    return enumerate(node.state[-1]) if has_axes else (("", item) for item in node.state[-1])


def scalar_in(node: Any) -> Any:
    """Gives the Python value of a NumPy number or string, and anything else as it is."""
    match node:
        case StandIn(maker=maker, arguments=(StandIn(arguments=(str() as code, *_)) as kind, bytes() as data)):
            if maker in SCALAR_MAKERS and re.fullmatch(r"b1|[iu][1248]|f[248]|[SU][1-9]\d{0,3}", code):
                import numpy as np

                dtype = np.dtype(code).newbyteorder(">" if _is_big_endian(kind) else "<")
                if len(data) == dtype.itemsize:
                    return _text(data, kind) if dtype.kind == "U" else np.frombuffer(data, dtype).item()
    return node


def _text(data: bytes, kind: StandIn) -> str:
    return data.decode("utf-32-be" if _is_big_endian(kind) else "utf-32-le", "replace")


def _is_big_endian(kind: StandIn) -> bool:
    return type(kind.state) is tuple and kind.state[1:2] == (">",)


def _holds_objects(node: StandIn) -> bool:
    return type(node.state) is tuple and len(node.state) > 0 and type(node.state[-1]) is list


def tensor_of(name: str, node: StandIn, file: FilePart) -> Tensor | None:
    """Gives an array as a tensor, or None if it holds no numbers. Raises ValueError if it is damaged."""
    match node.arguments, node.state:
        case _, ((_, shape, kind, is_fortran, data) | (shape, kind, is_fortran, data)):
            axes = None
        case (data, kind, shape, order, *rest), None:
            is_fortran, axes = order == "F", rest[0] if rest else None
        case _:
            raise ValueError("is not described as NumPy describes an array")
    dtype = _dtype(kind)
    if not dtype:
        return None
    shape = sizes(shape)
    steps = row_major(shape[::-1])[::-1] if is_fortran else row_major(shape)
    if axes is not None:
        axes = sizes(axes)
        if sorted(axes) != list(range(len(shape))):
            raise ValueError("has an order of axes that is not a permutation")
        shape, steps = tuple(shape[axis] for axis in axes), [steps[axis] for axis in axes]
    size = dtype.size(math.prod(shape))
    tensor = view(name, dtype, _place(data if size else b"", size, file), size, 0, shape, steps)
    return big_endian(tensor) if _is_big_endian(kind) else tensor


def _dtype(kind: Any) -> DType | None:
    match kind:
        case StandIn(arguments=(str() as code, *_)) if code[:1] in NOT_NUMBERS:
            return None
        case StandIn(arguments=(str() as code, *_)):
            number = re.fullmatch(r"([fiuc])(\d\d?)", code)
            name = "bool" if code == "b1" else f"{KINDS[number[1]]}{8 * int(number[2])}" if number else "compound"
        case StandIn(arguments=(StandIn(maker=maker), *_)):  # one of ml_dtypes
            name = maker.rpartition(".")[2]
        case _:
            raise UnreadableError("values of an unknown dtype")
    dtype = dtype_named(name)
    if not dtype or dtype.is_sub_byte:
        raise UnreadableError(f"{name} values")
    return dtype


def _place(data: Any, size: int, file: FilePart) -> Extent:
    match data:
        case Payload(part, "bytes as text") if not part.held and size <= part.size <= 2 * size:
            return Extent(part.member(size, "text"), 0)
        case Payload(part, "bytes as text") if part.held:
            found = part.unpacked("text")
        case Payload(part, "bytes"):
            found = part
        case bytes():
            found = file.holding(data)
        case str():  # as Python 2 wrote it
            found = file.holding(data.encode("latin-1"))
        case _:
            found = None
    if not found or found.size != size:
        raise ValueError(f"does not have the {size:,} bytes that its shape takes")
    return found.extent()
