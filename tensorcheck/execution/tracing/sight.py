"""Tells whether a model may have run where no call of its modules is seen, as in a graph."""

from collections.abc import Sequence
from typing import Any


class Sight:
    """Is told of the model's calls, and of the graphs that run outside them."""

    def __init__(self) -> None:
        self.has_ever_seen_a_call = self._has_seen_a_call = self._has_seen_a_graph = False
        self._unseen: str | None = None

    def note_call(self) -> None:
        self.has_ever_seen_a_call = self._has_seen_a_call = True

    def note_direct_forward(self) -> None:
        """What it makes after its children's calls crosses no boundary."""
        self._unseen = "a `forward` that was called directly"

    def note_cuda_graph(self) -> None:
        """Nothing tells what it holds."""
        self._unseen = "the replay of a CUDA graph"

    def note_compiled_graph(self, inputs: Sequence[Any], all_weights: Sequence[Any]) -> None:
        """One that takes the model's weights runs the model, unless it is an optimizer's and takes their gradients."""
        taken = set(map(id, inputs))
        weights = [x for x in all_weights if id(x) in taken]
        if not weights:
            self._has_seen_a_graph = True
        elif not all(x.is_leaf and id(x.grad) in taken for x in weights):
            self._unseen = "a compiled function that takes the model's weights"

    def take_unseen(self) -> str | None:
        """Names what may have run the model out of sight since it was last asked.

        A graph may hold the weights as constants, so any is suspected if the model was not called at all.
        """
        unseen = self._unseen
        if self._has_seen_a_graph and not self._has_seen_a_call:
            unseen = unseen or "a compiled function, and nothing else has run since the last check"
        self._unseen, self._has_seen_a_call, self._has_seen_a_graph = None, False, False
        return unseen
