"""How work is laid out on a GPU. The host and the kernels both go by these."""

from typing import NamedTuple

from tensorcheck.dtypes import DType
from tensorcheck.formulas.statistics import MAX_BLOCK_BYTES

WARP, WARP_BITS = 32, 5
BLOCK_THREADS = 128
SEARCH_VALUES = 8192  # that one warp tests
PAIR_PIECE = 1 << 16  # pairs that one warp compares
DECODED_VALUES = 256  # that one thread decodes, which is a whole number of any decoder's units
MERGE_FAN_IN = 256  # summaries that one warp merges


class Run(NamedTuple):
    """`length` items at `address`, which consecutive warps share out, from warp number `first_warp` on."""

    address: int
    first: int  # the position of the first value in its tensor
    length: int
    first_warp: int


RUN_BYTES = 8 * len(Run._fields)


def warp_values(dtype: DType) -> int:
    """How many values one warp summarises."""
    return MAX_BLOCK_BYTES // max(dtype.size(1), 1)
