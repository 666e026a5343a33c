"""The ways in which an adapter changes a weight. Each gives its step for some rows and columns of a matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorcheck.records.tensors import Tensor

Floats = NDArray[np.float32]
Read = Callable[[Tensor], Floats]  # all of a small tensor's values, in its shape
Step = Callable[[Floats, slice, slice], Floats]  # from the values so far, and their rows and columns


@dataclass(frozen=True)
class LowRank:
    """Adds `scale` times `b` times `a`. DoRA then brings each row's norm to its `magnitudes`."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool = False
    magnitudes: Tensor | None = None
    expert: int = 0  # whose share of both halves it takes
    experts: int = 1
    first_row: int = 0  # of the product, if the weight is stored in several tensors

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.a, self.b, *filter(None, [self.magnitudes])

    def step(self, read: Read) -> Step:
        rank = self.a.shape[0] // self.experts
        a = read(self.a).reshape(self.experts, rank, -1)[self.expert]
        b = read(self.b).reshape(-1, rank, self.experts)[:, :, self.expert] * self.scale
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        magnitudes = read(self.magnitudes).ravel() if self.magnitudes else None

        def of_a_tile(before: Floats, rows: slice, columns: slice) -> Floats:
            step: Floats = left[self.first_row :][rows] @ right[:, columns]
            if magnitudes is not None:
                step = (before + step) * (magnitudes[rows] / np.linalg.norm(before + step, axis=1))[:, None] - before
            return step

        return of_a_tile


@dataclass(frozen=True)
class Bias:
    values: Tensor
    scale: float

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values]

    def step(self, read: Read) -> Step:
        values = read(self.values).reshape(-1, 1) * self.scale
        return lambda before, rows, columns: values[rows]


@dataclass(frozen=True)
class TrainedRows:
    """Puts new rows in the place of those of some tokens."""

    values: Tensor
    tokens: Sequence[int]

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.values]

    def step(self, read: Read) -> Step:
        values, tokens = read(self.values), np.array(self.tokens)

        def of_a_tile(before: Floats, rows: slice, columns: slice) -> Floats:
            step, within = np.zeros_like(before), (rows.start <= tokens) & (tokens < rows.stop)
            step[tokens[within] - rows.start] = values[within, columns] - before[tokens[within] - rows.start]
            return step

        return of_a_tile


Change = LowRank | Bias | TrainedRows
