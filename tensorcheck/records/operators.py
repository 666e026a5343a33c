"""What `norm` and `unscale` find."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorcheck.records import JobReport
from tensorcheck.records.tensors import Tensor


@dataclass(frozen=True, slots=True)
class TensorNorm:
    """One tensor's norms, which `pieces()` gives in row-major order. `low` and `high` pass over NaN if they can."""

    tensor: Tensor
    shape: tuple[int, ...]
    low: float
    high: float
    pieces: Callable[[], Iterator[array]]  # type: ignore[type-arg]  # Python 3.11 cannot subscript it

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def norm(self) -> Any:
        """A float, or a NumPy array if it has a shape."""
        import numpy as np

        return np.concatenate([np.empty(0), *self.pieces()]).reshape(self.shape) if self.shape else self.high


@dataclass(frozen=True, slots=True, kw_only=True)
class NormReport(JobReport):
    p: float
    squared: bool
    axis: int | None
    tensors: tuple[TensorNorm, ...]
    total: float | None
    is_whole: bool  # whether every tensor that was asked for could be read

    @property
    def norms(self) -> dict[str, Any]:
        return {name: tensor.norm for name, tensor in by_unique_name(self.tensors).items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class UnscaleReport(JobReport):
    scale: float
    written: str | None
    unscaled: int
    copied: int
    overflowed: tuple[str, ...]


def by_unique_name(norms: Sequence[TensorNorm]) -> dict[str, TensorNorm]:
    """Puts the path before a name that several have, as the arrays of two files `grad.npy` do."""
    counts = Counter(norm.name for norm in norms)
    return {norm.name if counts[norm.name] == 1 else f"{norm.tensor.path}:{norm.name}": norm for norm in norms}
