"""Runs a reference, and gives each of its layers' inputs to the model's layer too."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tensorcheck.commands.probe.blocks import Arguments, Runnable, outer_names, restoring_random_state
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.tracing.readings import floats_in
from tensorcheck.records.probing import Layer
from tensorcheck.rules.probing import ComparedLayer

LEAST_VOCABULARY = 256
LEAST_CHANGE = 1e-3  # as a share of its output, that a block is taken to add


class LayerComparison:
    """Compares a model with its reference, layer by layer. `base` is the reference without its adapter, if any."""

    def __init__(self, model: Runnable, reference: Runnable, base: Runnable | None) -> None:
        self.model, self.reference, self.base = model, reference, base
        self._layers: dict[str, ComparedLayer] = {}
        self._weights, self._own_weights = (_weights_of(side.module) for side in (reference, model))

    def run(self, arguments: Arguments) -> tuple[Any, list[ComparedLayer]]:
        """Gives the reference's output, and the layers in their order. After those come the weights outside them."""
        self._layers.clear()
        output = self.reference.run(arguments, self._compare)
        rest = [name for name in self._weights if self._layers.keys().isdisjoint(["", *outer_names(name)])]
        others = []
        for name in rest:
            error, rounding = self._weight_error([name])
            others.append(ComparedLayer(Layer(name=name, kind="", weight_error=error), False, rounding))
            self._release()
        return output, [*self._layers.values(), *others]

    def _compare(self, name: str, call: Callable[..., Any], module: Any, given: Arguments) -> Any:
        is_block, inputs = name in self.reference.blocks, floats_in(given, [])
        before = inputs[0].clone() if is_block and inputs else None  # it may work in place
        own, of_base = (first_float(side and self._run_alike(side, name, given)) for side in (self.model, self.base))
        output = call(module, *given.args, **given.kwargs)
        if (wanted := first_float(output)) is not None:
            error = relative_error(own, wanted, before)
            earlier = self._layers.get(name)
            if not earlier or not error <= (earlier.layer.added_error or 0.0):
                names = [own for own in self._weights if not name or own.startswith(f"{name}.")]
                moved, rounding = self._weight_error(names)
                vector_error, _ = self._weight_error(own for own in names if self._weights[own].ndim == 1)
                layer = Layer(name=name, kind=type(module).__name__, added_error=error, weight_error=moved)
                effect = relative_error(of_base, wanted, before) if self.base else 0.0
                if 0 < effect < math.inf and math.isfinite(error):
                    layer = replace(layer, merged=_share_along(own - of_base, wanted - of_base))
                self._layers[name] = ComparedLayer(layer, is_block, rounding, vector_error, effect)
        self._release()
        return output

    def _run_alike(self, side: Runnable, name: str, given: Arguments) -> Any:
        """Gives None if that side has no such layer, or it cannot take these inputs."""
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, tuple(given))
        try:
            with restoring_random_state(side.store.device):
                return side.module.get_submodule(name)(*args, **kwargs)
        except (TensorcheckError, torch.OutOfMemoryError):
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError, IndexError):
            return None

    def _weight_error(self, names: Iterable[str]) -> tuple[float, float]:
        """Gives the largest error among some weights, and the largest that the storage of either side explains."""
        errors, roundings = [0.0], [0.0]
        for name in names:
            own = self._own_weights.get(name)
            errors.append(math.inf if own is None else _error_of_weight(own.detach(), self._weights[name].detach()))
            roundings += (side.store.rounding.get(name, 0.0) for side in (self.model, self.reference))
        return max(errors), max(roundings)

    def _release(self) -> None:
        for side in filter(None, (self.model, self.reference, self.base)):
            side.store.release()


def _error_of_weight(own: Any, wanted: Any) -> float:
    """Gives the relative error. It is infinite if the shapes differ, or if only `own` has a NaN in some place."""
    if own.ndim and wanted.ndim and own.shape[1:] == wanted.shape[1:]:  # one may have added tokens
        own, wanted = own[: len(wanted)], wanted[: len(own)]
    if own.shape != wanted.shape:
        return math.inf
    own = own.to(wanted)
    distance: float = torch.dist(own, wanted).item()
    if math.isnan(distance):  # as it also is if both are masks of -Inf
        return math.inf if (own.isnan() & ~wanted.isnan()).any() else 0.0
    return distance and distance / (float(torch.linalg.vector_norm(wanted)) or distance)


def relative_error(own: Any, wanted: Any, before: Any = None) -> float:
    """Gives the error as a share of an output, or of its change from `before`.

    It is the mean over the tokens, or else the few with huge activations would decide.
    """
    if own is None or own.shape[:-1] != wanted.shape[:-1] or own.ndim != wanted.ndim:
        return math.inf
    width, wider = sorted(x.shape[-1] if x.ndim else 1 for x in (own, wanted))
    if width < wider and (width < LEAST_VOCABULARY or wider > 2 * width):  # only a vocabulary may have added tokens
        return math.inf
    own, wanted = (_rows(x)[..., :width] if x.ndim < 4 else _rows(x) for x in (own, wanted))
    if own.shape != wanted.shape:
        return math.inf
    own = own.to(wanted.device)
    errors = (own - wanted).norm(dim=-1)
    if not errors.isfinite().all():  # as where both have masked a place
        is_masked = (own == wanted) & wanted.isinf()
        own, wanted = own.masked_fill(is_masked, 0), wanted.masked_fill(is_masked, 0)
        errors = (own - wanted).norm(dim=-1)
    sizes = wanted.norm(dim=-1)
    if before is not None and before.numel() and _rows(before).shape == wanted.shape:
        sizes = torch.maximum((wanted - _rows(before)).norm(dim=-1), LEAST_CHANGE * sizes)
    sizes = torch.maximum(sizes, sizes.median() / 10)
    return float(torch.where(errors == 0, 0, errors / torch.where(sizes == 0, errors, sizes)).mean())


def _rows(x: Any) -> Any:
    """Gives a row for each token, or for each picture."""
    return (x.flatten(1) if x.ndim > 3 else x.reshape(-1, x.shape[-1] if x.ndim else 1)).float()


def _share_along(x: Any, direction: Any) -> float:
    """Gives how much of the direction x has, as the median over the tokens."""
    x, direction = _rows(x), _rows(direction)
    squares = direction.square().sum(-1)
    return float(((x * direction).sum(-1) / squares)[squares > 0].median())


def floats_of(output: Any) -> list[Any]:
    return [x for x in floats_in((output,), []) if x.numel() and not x.is_complex()]


def first_float(output: Any) -> Any:
    return next(iter(floats_of(output)), None)


def _weights_of(module: Any) -> dict[str, Any]:
    """Gives the floats of its state dict, which leaves out what is computed from the config."""
    state = module.state_dict(keep_vars=True)
    return {name: x for name, x in state.items() if torch.is_tensor(x) and x.is_floating_point()}
