"""The ways in which an adapter changes a weight. Each gives its step for some rows and columns of a matrix."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.loras import Lora

OF_EXPERTS = re.compile(r".*?\.([0-9]+)\..*experts(\.base_layer)*")
STORED = re.compile(r".*?\.([0-9]+)\..*\.experts\.(?:([0-9]+)\.)?(\w+)(\.weight)?")
PARAMETERS = {"gate_proj": "gate_up", "w1": "gate_up", "up_proj": "gate_up", "w3": "gate_up", "w2": "down_proj"}

Floats = NDArray[np.float32]
Read = Callable[[Tensor], Floats]  # all of a small tensor's values, in its shape
Step = Callable[[Floats, slice, slice], Floats]  # from the values so far, and their rows and columns
Parameter = list[list[Tensor]]  # for each expert, the matrices that lie one above the other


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

    def step(self, read: Read) -> Step:
        values = read(self.values).reshape(-1, 1) * self.scale
        return lambda before, rows, columns: values[rows]


@dataclass(frozen=True)
class TrainedRows:
    """Puts new rows in the place of those of some tokens."""

    values: Tensor
    tokens: Sequence[int]

    def step(self, read: Read) -> Step:
        values, tokens = read(self.values), np.array(self.tokens)

        def of_a_tile(before: Floats, rows: slice, columns: slice) -> Floats:
            step, within = np.zeros_like(before), (rows.start <= tokens) & (tokens < rows.stop)
            step[tokens[within] - rows.start] = values[within, columns] - before[tokens[within] - rows.start]
            return step

        return of_a_tile


Change = LowRank | Bias | TrainedRows


def tensors_of(change: Change) -> list[Tensor]:
    return [field for field in vars(change).values() if isinstance(field, Tensor)]


def changes_to_experts(
    loras: Sequence[Lora], base: Iterable[Tensor], scale_of: Callable[[Lora, int], float]
) -> Iterator[tuple[Tensor, LowRank]]:
    """Splits LoRAs on fused experts, whose two halves each hold the shares of all experts.

    A pair's name does not say which parameter it is for, nor which way round, so the shapes must. Raises LookupError
    if they do not. `scale_of` takes a pair and its rank.
    """
    parameters, fits, ways = _parameters(base), {}, set()
    for lora in loras:
        inputs, ranks, other_ranks, outputs = lora.sizes
        layer = parameters.get(OF_EXPERTS.findall(lora.target)[0][0], [])
        fitting = [own for own in layer if sorted(_shape(own[0])) == sorted((inputs, outputs))]
        if len(fitting) != 1 or not 0 < ranks == other_ranks or ranks % len(fitting[0]):
            raise LookupError(lora.target)
        fits[lora] = fitting[0]
        if inputs != outputs:
            ways.add(_shape(fitting[0][0]) == (inputs, outputs))
    if len(ways) != 1:
        raise LookupError(loras[0].target)
    for lora, parameter in fits.items():
        change = LowRank(lora.a, lora.b, scale_of(lora, lora.sizes[1] // len(parameter)), True in ways)
        for expert, matrices in enumerate(parameter):
            for place, matrix in enumerate(matrices):
                yield matrix, replace(change, expert=expert, experts=len(parameter), first_row=place * matrix.shape[-2])


def _parameters(base: Iterable[Tensor]) -> dict[str, list[Parameter]]:
    """Gives each layer's expert weights as transformers fuses them on loading, with each gate above its `up`."""
    found: dict[str, dict[str, dict[int, list[Tensor]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for tensor in sorted(base, key=lambda tensor: tensor.name):
        if (stored := STORED.fullmatch(tensor.name)) and len(tensor.shape) == (2 if stored[2] else 3):
            for expert in [int(stored[2])] if stored[2] else range(tensor.shape[0]):
                found[stored[1]][PARAMETERS.get(stored[3], stored[3])][expert].append(tensor)
    return {
        layer: [[experts[number] for number in range(len(experts))] for experts in own.values()]
        for layer, own in found.items()
    }


def _shape(matrices: list[Tensor]) -> tuple[int, int]:
    """Gives the shape of matrices that lie one above the other."""
    return sum(matrix.shape[-2] for matrix in matrices), matrices[0].shape[-1] if matrices else 0
