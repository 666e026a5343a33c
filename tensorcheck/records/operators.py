"""What `norm` and `unscale` find."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorcheck.records import JobReport
from tensorcheck.records.tensors import Tensor


@dataclass(frozen=True, slots=True)
class TensorNorm:
    """`values()` gives the norms in row-major order, a few at a time. `low` and `high` pass over NaN if they can."""

    tensor: Tensor
    shape: tuple[int, ...]
    low: float
    high: float
    values: Callable[[], Iterator["array[float]"]]


@dataclass(frozen=True, slots=True, kw_only=True)
class NormReport(JobReport):
    p: float
    squared: bool
    axis: int | None
    tensors: tuple[TensorNorm, ...]
    total: float | None
    is_whole: bool  # whether every tensor that was asked for could be read


@dataclass(frozen=True, slots=True, kw_only=True)
class UnscaleReport(JobReport):
    scale: float
    written: str | None
    unscaled: int
    copied: int
    overflowed: tuple[str, ...]
