"""Tells optax's state from the weights, in a tree of which Flax or Orbax has kept only the keys."""

import re
from collections.abc import Sequence

from tensorcheck.records.tensors import Purpose, Tensor

STATE = "opt_state"
FIRST_MOMENT = re.compile(r"((?:.*\.)?\d+\.)mu(\..+)")  # of Adam in a chain, beside which the second is called `nu`


def mark_state(tensors: Sequence[Tensor], tree_name: str = "") -> None:
    names = {tensor.name for tensor in tensors}
    moments = set[str]()
    for first in filter(None, map(FIRST_MOMENT.fullmatch, names)):
        second = f"{first[1]}nu{first[2]}"
        if second in names:
            moments |= {first[0], second}
    for tensor in tensors:
        if tensor.name in moments or STATE in (tree_name, *tensor.name.split(".")):
            tensor.purpose = Purpose.OPTIMIZER
