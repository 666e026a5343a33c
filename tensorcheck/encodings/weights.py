"""What the schemes make of a checkpoint's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple, cast

from tensorcheck.dtypes import BOOL, DType
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Tensor


class Use(NamedTuple):
    """What a stored tensor is to a quantised weight."""

    weight: Tensor
    role: str
    dtype: DType  # as which the decoder takes it

    @property
    def is_codes(self) -> bool:
        return self.role == "codes"


@dataclass(eq=False, repr=False)
class QuantisedWeights:
    """A checkpoint's quantised weights, each folded from its stored tensors into one."""

    weights: dict[str, Tensor] = field(default_factory=dict)  # by the names of their codes
    uses: dict[str, Use] = field(default_factory=dict)  # of all that those are made of
    undecoded: dict[str, str | None] = field(default_factory=dict)  # codes, with the cause unless a flaw gives it
    unknown: set[str] = field(default_factory=set)  # settings that are not understood, for which none is decoded
    of_activations: set[str] = field(default_factory=set)  # scales, which are no part of a weight
    flaws: list[Flaw] = field(default_factory=list)

    def add(self, weight: Tensor) -> None:
        matrix = matrix_of(weight)
        self.weights[matrix.stored["codes"].name] = weight
        for role, tensor in matrix.stored.items():
            dtype = matrix.parts[role].tensor.dtype if role in matrix.parts else tensor.dtype
            self.uses[tensor.name] = Use(weight, role, dtype)

    def take_in(self, other: "QuantisedWeights", place: str) -> None:
        """Adds another's, with `place` in front of each name."""
        weights = {weight: replace(weight, name=place + weight.name) for weight in other.weights.values()}
        self.weights |= {place + name: weights[weight] for name, weight in other.weights.items()}
        self.uses |= {place + name: use._replace(weight=weights[use.weight]) for name, use in other.uses.items()}
        self.undecoded |= {place + name: cause for name, cause in other.undecoded.items()}
        self.unknown |= other.unknown
        self.of_activations |= {place + name for name in other.of_activations}

    def applied_to(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives the tensors by name, with each weight in the place of its codes and its siblings."""
        if not self.uses:
            return dict(stored)
        kept = (
            self.weights.get(name, t) for name, t in stored.items() if name in self.weights or name not in self.uses
        )
        return {tensor.name: tensor for tensor in kept}


def matrix_of(weight: Tensor) -> Matrix:
    return cast(Matrix, weight.encoding)


def may_be_codes(tensor: Tensor) -> bool:
    """Whether it is a matrix of small numbers or packed words, or a column, as bitsandbytes disguises its bytes."""
    shape, dtype = tensor.shape, tensor.dtype
    if len(shape) < 2 or dtype is BOOL:
        return False
    return dtype.bits <= 8 or (dtype.is_integer and dtype.bits <= 32) or (len(shape) == 2 and shape[1] == 1)


def may_hold_parts(tensors: Mapping[str, Tensor]) -> bool:
    """Whether any tensor could be part of a quantised weight. If none could, no scheme need be tried."""
    one_of_each = dict(zip(map(attrgetter("dtype.name", "shape"), tensors.values()), tensors.values(), strict=True))
    has_scales = any(map(str.endswith, tensors, repeat(("weight_scale", "weight_scale_inv", ".scales", ".scale"))))
    return has_scales or any(map(may_be_codes, one_of_each.values()))
