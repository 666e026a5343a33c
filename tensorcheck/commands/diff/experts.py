"""A LoRA on fused experts, whose two halves each hold the shares of all experts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tensorcheck.commands.diff.changes import LowRank
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.loras import Lora

OF_EXPERTS = re.compile(r".*?\.([0-9]+)\..*experts(\.base_layer)*")
STORED = re.compile(r".*?\.([0-9]+)\..*\.experts\.(?:([0-9]+)\.)?(\w+)(\.weight)?")
PARAMETERS = {"gate_proj": "gate_up", "w1": "gate_up", "up_proj": "gate_up", "w3": "gate_up", "w2": "down_proj"}

Parameter = list[list[Tensor]]  # for each expert, the matrices that lie one above the other


def changes_to_experts(
    loras: Sequence[Lora], base: Iterable[Tensor], scale_of: Callable[[Lora, int], float]
) -> Iterator[tuple[Tensor, LowRank]]:
    """`scale_of` takes a pair and its rank. Raises LookupError for a pair that fits no parameter.

    A pair's name does not say which parameter it is for, nor which way round, so the shapes must.
    """
    parameters, fits, ways = _parameters(base), {}, set()
    for lora in loras:
        inputs, ranks, other_ranks, outputs = lora.sizes
        layer = parameters[OF_EXPERTS.findall(lora.target)[0][0]]
        fitting = [own for own in layer.values() if sorted(_shape(own[0])) == sorted((inputs, outputs))]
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


def _parameters(base: Iterable[Tensor]) -> dict[str, dict[str, Parameter]]:
    """By layer and name. transformers fuses on loading what a file may keep apart, with each gate above its `up`."""
    found: dict[str, dict[str, dict[int, list[Tensor]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for tensor in sorted(base, key=lambda tensor: tensor.name):
        if (stored := STORED.fullmatch(tensor.name)) and len(tensor.shape) == (2 if stored[2] else 3):
            for expert in [int(stored[2])] if stored[2] else range(tensor.shape[0]):
                found[stored[1]][PARAMETERS.get(stored[3], stored[3])][expert].append(tensor)
    parameters: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for layer, own in found.items():
        parameters[layer] = {name: [experts[n] for n in range(len(experts))] for name, experts in own.items()}
    return parameters


def _shape(matrices: list[Tensor]) -> tuple[int, int]:
    return sum(matrix.shape[-2] for matrix in matrices), matrices[0].shape[-1] if matrices else 0
