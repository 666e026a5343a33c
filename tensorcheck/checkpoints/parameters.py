"""Finds the weight to which an optimizer's state belongs. An optimizer only numbers its parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.formats.base import Parameter
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.words import natural

MAX_CANDIDATES = 4
_LAYER = re.compile(r".*?\.\d+\.")

Shape = tuple[int, ...]


class Parameters:
    """Optimizers are usually given a model's weights in its order. So among those of one shape, the places agree."""

    def __init__(self, state: Checkpoint, model: Checkpoint) -> None:
        self.groups = [group for file in state.files for group in file.header.optimised]
        self.places = {parameter.prefix: (parameter, group) for group in self.groups for parameter in group}
        self.shapes: dict[str, Shape] = {}
        for tensor in state.tensors.values():
            prefix, _, kind = tensor.name.rpartition(".")
            if kind in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                self.shapes[prefix] = tensor.shape
        self.is_in_order = all(file.format.is_pickled for file in model.files)  # safetensors sorts its names
        self.weights: dict[Shape, list[str]] = defaultdict(list)
        for tensor in _distinct(model.tensors.values()) if model.is_whole else ():
            if roles.is_learned(tensor) and not roles.is_statistic(tensor) and not roles.is_named_a_mask(tensor):
                self.weights[tensor.shape].append(tensor.name)

    def of(self, name: str) -> str:
        """Says which weight it belongs to, or which few it may belong to. It is empty if that cannot be told."""
        if not (place := self.places.get(name.rpartition(".")[0])):
            return ""
        parameter, group = place
        if parameter.name:
            return parameter.name
        if (shape := self.shapes.get(parameter.prefix)) is None:
            return ""
        names, alike = self.weights[shape], self._alike(group, shape)
        if len(names) < sum(len(self._alike(other, shape)) for other in self.groups):
            return ""  # these are not the weights that it was given
        proviso = ""
        if len(names) == len(alike) > 1:
            number = alike.index(parameter)
            names = [names[number]] if self.is_in_order else _in_the_layer(names, number)
            proviso = ", if it was given the weights in the model's order"
        return " or ".join(names) + proviso if len(names) <= MAX_CANDIDATES else ""

    def _alike(self, group: Sequence[Parameter], shape: Shape) -> list[Parameter]:
        return [parameter for parameter in group if self.shapes.get(parameter.prefix) == shape]


def _distinct(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """Tied weights are one parameter, under their first name."""
    firsts: dict[object, Tensor] = {}
    for tensor in tensors:
        firsts.setdefault((tensor.shape, tensor.extents), tensor)
    return firsts.values()


def _in_the_layer(names: list[str], number: int) -> list[str]:
    """The order of the layers of one stack is known, and the order within a layer is not."""
    layers = {name: found[0] if (found := _LAYER.match(name)) else "" for name in names}
    if "" in layers.values() or len({layer.rstrip(".0123456789") for layer in layers.values()}) > 1:
        return names
    layer = sorted(layers.values(), key=natural)[number]
    return [name for name in names if layers[name] == layer]
