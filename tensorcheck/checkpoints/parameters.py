"""Finds the weight to which an optimizer's state belongs. An optimizer only numbers its parameters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.formats.base import Parameter
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.words import natural

MAX_CANDIDATES = 4
_LAYER = re.compile(r".*?\.\d+\.")

Shape = tuple[int, ...]


class StateOwners:
    """Matches states with weights by their places among those of one shape, as optimizers keep the model's order."""

    def __init__(self, state: Checkpoint, model: Checkpoint) -> None:
        self.shapes: dict[str, Shape] = {}
        for tensor in state.tensors.values():
            prefix, _, kind = tensor.name.rpartition(".")
            if kind in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                self.shapes[prefix] = tensor.shape
        self.counts = Counter[Shape | None]()
        self.places: dict[str, tuple[Parameter, int, list[Parameter]]] = {}  # among its group's of the same shape
        for group in (group for file in state.files for group in file.header.optimised):
            by_shape = defaultdict[Shape | None, list[Parameter]](list)
            for parameter in group:
                shape = self.shapes.get(parameter.prefix)
                alike = by_shape[shape]
                self.places[parameter.prefix] = parameter, len(alike), alike
                alike.append(parameter)
                self.counts[shape] += 1
        self.layers = cache(lambda shape: _layers(self.weights[shape]))
        self.is_in_order = all(file.format.is_pickled for file in model.files)  # safetensors sorts its names
        self.weights: dict[Shape, list[str]] = defaultdict(list)
        for tensor in _distinct(model.tensors.values()) if model.is_whole else ():
            if roles.is_learned(tensor) and not roles.is_statistic(tensor) and not roles.is_named_a_mask(tensor):
                self.weights[tensor.shape].append(tensor.name)

    def of(self, name: str) -> str:
        """Says which weight it belongs to, or which few it may belong to. It is empty if that cannot be told."""
        if not (place := self.places.get(name.rpartition(".")[0])):
            return ""
        parameter, number, alike = place
        if parameter.name:
            return parameter.name
        if (shape := self.shapes.get(parameter.prefix)) is None:
            return ""
        names, proviso = self.weights[shape], ""
        if len(names) < self.counts[shape]:
            return ""  # these are not the weights that it was given
        if len(names) == len(alike) > 1:
            names = [names[number]] if self.is_in_order else self.layers(shape)[number]
            proviso = ", if it was given the weights in the model's order"
        return " or ".join(names) + proviso if len(names) <= MAX_CANDIDATES else ""


def _distinct(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """Keeps tied weights only under their first name, since they are one parameter."""
    firsts: dict[object, Tensor] = {}
    for tensor in tensors:
        firsts.setdefault((tensor.shape, tensor.extents), tensor)
    return firsts.values()


def _layers(names: list[str]) -> list[list[str]]:
    """Gives the names that each place may have. The order of a stack's layers is known, and that within one is not."""
    layers = defaultdict(list)
    for name in names:
        layers[found[0] if (found := _LAYER.match(name)) else ""].append(name)
    if "" in layers or len({layer.rstrip(".0123456789") for layer in layers}) > 1:
        return [names] * len(names)
    return [layers[layer] for layer in sorted(layers, key=natural) for _ in layers[layer]]
