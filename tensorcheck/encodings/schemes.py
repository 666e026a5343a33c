"""Schemes, which recognise the sibling tensors of a quantised weight in any format, and fold them into one tensor."""

from collections.abc import Callable, Iterable, Mapping

from tensorcheck.records.tensors import Tensor

# From a checkpoint's tensors, a scheme gives each weight that it knows, with the stored tensor that holds its codes.
Scheme = Callable[[Mapping[str, Tensor]], Iterable[tuple[Tensor, Tensor]]]

SCHEMES: list[Scheme] = []


def fold(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the tensors by name, with each quantised weight in the place of its codes and its siblings."""
    tensors = dict(stored)
    for scheme in SCHEMES:
        for weight, codes in list(scheme(tensors)):
            parts = codes, *(weight.encoding.siblings if weight.encoding else ())
            for part in parts:
                tensors.pop(part.name, None)
            weight.is_readable = all(part.is_readable for part in parts)
            tensors[weight.name] = weight
    return tensors
