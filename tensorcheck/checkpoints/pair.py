"""The tensors of two checkpoints, side by side."""

from collections.abc import Sequence
from functools import cached_property

from tensorcheck.checkpoints.align import align, skipped_gaps, stored_tensors
from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.select import Selection
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.views import DerivedTensor
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.urls import public
from tensorcheck.words import listed

Pair = tuple[Tensor, Tensor]
Side = str | Combined  # a path, or a live object


def name_of(side: Side) -> str:
    return public(side) if isinstance(side, str) else str(side.path)


def load_side(given: Side) -> Combined:
    """Loads a model for comparing, with each quantised weight as one tensor."""
    side = load_model(given) if isinstance(given, str) else given
    return side.but(tensors=side.quantised.applied_to(side.tensors))


class Pairs:
    """The selected tensors of two checkpoints, in pairs. A selection takes a pair by either of its names.

    `readable` are the pairs whose bytes are all there.
    If it `keeps_stored`, weights that both sides store alike are there as their stored tensors, and in `decoded`.
    """

    def __init__(
        self,
        a: Combined,
        b: Combined,
        selection: Selection,
        renames: Sequence[tuple[str, str]],
        keeps_stored: bool = False,
    ) -> None:
        self.keeps_stored = keeps_stored
        if not renames and not (a.names_tensors and b.names_tensors) and len(a.parts) == len(b.parts) == 1:
            a, b = pair_lone_tensors(a, b, selection)
        first, second, matching, skipped, gaps = align(a, b, renames)
        self.findings = list(dict.fromkeys((*first.findings, *second.findings)))
        self.not_checked = list(dict.fromkeys((*first.not_checked, *second.not_checked)))
        self.prefixes = matching.prefixes
        self.readable: list[Pair] = []
        self.decoded: list[Pair] = []
        has_both = bool(first.tensors and second.tensors)  # or else the findings say why not
        self.only_in_a = tuple(name for name in matching.only_in_a if has_both and selection.takes(name))
        self.only_in_b = tuple(name for name in matching.only_in_b if has_both and selection.takes(name))
        self.skipped = {name: cause for name, cause in skipped.items() if selection.takes(name)}
        for x, y in matching.pairs.items():
            self._add(first.tensors[x], second.tensors[y], selection)
        self.not_checked += (*selection.gaps(), *gaps, *skipped_gaps(self.skipped, None))
        if unsure := list(filter(selection.covers, matching.ambiguous)):
            reason = f"{listed(unsure)}: more than one prefix would pair such names; choose with --rename"
            self.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))

    @cached_property
    def comparable(self) -> list[Pair]:
        """Those that are readable, and have one shape."""
        return [(x, y) for x, y in self.readable if x.shape == y.shape and x.dtype.is_complex == y.dtype.is_complex]

    @property
    def reshaped(self) -> list[Pair]:
        return [(x, y) for x, y in self.readable if x.shape != y.shape or x.dtype.is_complex != y.dtype.is_complex]

    def _add(self, x: Tensor, y: Tensor, selection: Selection) -> None:
        if not x.encoding and not y.encoding:
            if selection.takes(x.name, y.name) and x.is_readable and y.is_readable:
                self.readable.append((x, y))
            return
        names = [x.name, y.name, *(side.derived.origin.name for side in (x, y) if isinstance(side, DerivedTensor))]
        is_alike = self.keeps_stored and _are_stored_alike(x, y)
        pairs = list(zip(stored_tensors(x), stored_tensors(y), strict=True)) if is_alike else [(x, y)]
        taken = [(a, b) for a, b in pairs if selection.takes(a.name, b.name, *names)]
        self.readable += ((a, b) for a, b in taken if a.is_readable and b.is_readable)
        if is_alike and taken == pairs and x.is_readable and y.is_readable:
            self.decoded.append((x, y))


def _are_stored_alike(x: Tensor, y: Tensor) -> bool:
    a, b = x.encoding, y.encoding
    return isinstance(a, Matrix) and isinstance(b, Matrix) and a.storage == b.storage


def pair_lone_tensors(a: Combined, b: Combined, selection: Selection) -> tuple[Combined, Combined]:
    """Lists one tensor on each side under a common name. A .npy file has no name to offer, so it needs no remark."""
    xs, ys = (list(s.tensors if len(s.tensors) == 1 else filter(selection.covers, s.tensors)) for s in (a, b))
    if not len(xs) == len(ys) == 1 or xs[0] in b.tensors or ys[0] in a.tensors:
        return a, b
    reason = f"the names: {xs[0]} was paired with {ys[0]}, since each side has no other"
    gaps = [NotChecked(path=None, reason=reason, blocking=False)] if a.names_tensors and b.names_tensors else []

    def renamed(side: Combined, old: str, new: str) -> Combined:
        tensors = {new if name == old else name: tensor for name, tensor in side.tensors.items()}
        return side.but(tensors=tensors, not_checked=(*side.not_checked, *gaps))

    return (a, renamed(b, ys[0], xs[0])) if selection.covers(xs[0]) else (renamed(a, xs[0], ys[0]), b)
