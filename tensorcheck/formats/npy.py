"""NumPy's .npy format, in which logits are often saved."""

import io
import math
from tokenize import TokenError

from tensorcheck.dtypes import dtype_named
from tensorcheck.records import Tensor

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 14


def read_header(start: bytes | bytearray, size: int, name: str) -> tuple[Tensor, bool]:
    """The array, and whether its values are little-endian and in row-major order. Raises ValueError."""
    from numpy.lib import format as npy

    file = io.BytesIO(start)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, kind = read(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, TokenError) as error:
        raise ValueError(f"its .npy header is damaged: {error}") from None
    if not (dtype := dtype_named(kind.name)):
        hint = "; .npy has no name for BF16 or FP8, so save those as safetensors" * (kind.kind == "V")
        raise ValueError(f"its values are {kind.name}, and not numbers{hint}")
    if min(shape, default=0) < 0 or size != file.tell() + dtype.size(math.prod(shape)):
        raise ValueError(f"it has {size - file.tell():,} bytes of data, which is not {dtype.name} {list(shape)}")
    return Tensor(name, dtype, shape, file.tell()), not is_fortran and kind.byteorder != ">"
