"""The tensors of two checkpoints, side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.match import Matching, match
from tensorcheck.checkpoints.select import Selection
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.urls import public
from tensorcheck.words import counted, listed

Pair = tuple[Tensor, Tensor]
Side = str | Combined  # a path, or a live object


def name_of(side: Side) -> str:
    return public(side) if isinstance(side, str) else str(side.path)


def load_side(given: Side) -> Combined:
    """Loads a model for comparing, with each quantised weight as one tensor."""
    side = load_model(given) if isinstance(given, str) else given
    return side.but(tensors=side.quantised.applied_to(side.tensors))


class Alignment(NamedTuple):
    """Two checkpoints whose tensors can be paired by name. Each side's `spare` tensors are not weights."""

    a: Checkpoint
    b: Checkpoint
    matching: Matching
    spare_a: set[str]
    spare_b: set[str]


def align(a: Checkpoint, b: Checkpoint, renames: Sequence[tuple[str, str]] = ()) -> Alignment:
    """Needs only their headers. Each must list a quantised weight as one tensor."""
    a, b = _unfolded_as_the_other(a, b), _unfolded_as_the_other(b, a)
    a, b = _with_the_conversion_undone(a, b)
    b, a = _with_the_conversion_undone(b, a)
    spare_a, spare_b = _spare(a, b), _spare(b, a)
    matching = match([x for x in a.tensors if x not in spare_a], [y for y in b.tensors if y not in spare_b], renames)
    return Alignment(a, b, matching, spare_a, spare_b)


def is_undecoded(a: Checkpoint, x: str, b: Checkpoint, y: str) -> bool:
    """Whether one of two tensors holds codes that cannot be compared with the other."""
    has_codes = x in a.quantised.undecoded or y in b.quantised.undecoded
    return has_codes and a.tensors[x].type_name != b.tensors[y].type_name


class Pairs:
    """A selection takes a pair by either of its names. `readable` are the pairs whose bytes are all there.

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
        self._take(align(a, b, renames), selection)

    def _take(self, alignment: Alignment, selection: Selection) -> None:
        a, b, matching, spare_a, spare_b = alignment
        self.findings = list(dict.fromkeys((*a.findings, *b.findings)))
        self.not_checked = list(dict.fromkeys((*a.not_checked, *b.not_checked)))
        self.prefixes = matching.prefixes
        self.readable: list[Pair] = []
        self.decoded: list[Pair] = []
        has_both = bool(a.tensors and b.tensors)  # or else the findings say why not
        self.only_in_a = tuple(name for name in matching.only_in_a if has_both and selection.takes(name))
        self.only_in_b = tuple(name for name in matching.only_in_b if has_both and selection.takes(name))
        self.skipped = [name for name in self.only_in_a if name in a.quantised.undecoded]
        self.skipped += (name for name in self.only_in_b if name in b.quantised.undecoded)
        for x, y in matching.pairs.items():
            if is_undecoded(a, x, b, y):
                self.skipped += [x] if selection.takes(x, y) else []
            else:
                self._add(a.tensors[x], b.tensors[y], selection)
        self.not_checked += selection.gaps()
        for side, spare in (a, spare_a), (b, spare_b):
            if spare:
                reason = f"{counted(len(spare), 'tensor')} that the other side lacks, and that are not weights"
                reason += f", such as {min(spare)}"
                self.not_checked.append(NotChecked(path=side.path, reason=reason, blocking=False))
        if unsure := list(filter(selection.covers, matching.ambiguous)):
            reason = f"{listed(unsure)}: more than one prefix would pair such names; choose with --rename"
            self.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))
        if self.skipped:
            reason = f"{listed(self.skipped)}: codes that are not decoded cannot be compared with weights"
            self.not_checked.append(NotChecked(path=None, reason=reason, blocking=True))

    @cached_property
    def comparable(self) -> list[Pair]:
        """Those that are readable, and have one shape."""
        return [(x, y) for x, y in self.readable if x.shape == y.shape and x.dtype.is_complex == y.dtype.is_complex]

    @property
    def reshaped(self) -> list[Pair]:
        return [(x, y) for x, y in self.readable if x.shape != y.shape or x.dtype.is_complex != y.dtype.is_complex]

    def _add(self, x: Tensor, y: Tensor, selection: Selection) -> None:
        if not x.encoding:
            if selection.takes(x.name, y.name) and x.is_readable and y.is_readable:
                self.readable.append((x, y))
            return
        is_alike = self.keeps_stored and _are_stored_alike(x, y)
        pairs = list(zip(_stored(x), _stored(y), strict=True)) if is_alike else [(x, y)]
        taken = [(a, b) for a, b in pairs if selection.takes(a.name, b.name, x.name, y.name)]
        self.readable += ((a, b) for a, b in taken if a.is_readable and b.is_readable)
        if is_alike and taken == pairs and x.is_readable and y.is_readable:
            self.decoded.append((x, y))


def _with_the_conversion_undone(side: Checkpoint, other: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    if not side.is_gguf or not other.tensors or other.is_gguf:
        return side, other
    from tensorcheck.checkpoints.conversion import undo

    return undo(side, other)


def _spare(side: Checkpoint, other: Checkpoint) -> set[str]:
    is_calibrated = bool(side.quantised.weights) and not other.quantised.of_activations
    return side.spare_state(other.tensors.values()) | (side.quantised.of_activations if is_calibrated else set())


def _stored(weight: Tensor) -> Iterator[Tensor]:
    """Gives the tensors that a weight is made of, under the place that its own name has."""
    place = weight.name[: weight.name.rfind("/") + 1]
    for tensor in weight.encoding.stored.values() if isinstance(weight.encoding, Matrix) else ():
        yield tensor if tensor.name.startswith(place) else replace(tensor, name=place + tensor.name)


def _are_stored_alike(x: Tensor, y: Tensor) -> bool:
    a, b = x.encoding, y.encoding
    return isinstance(a, Matrix) and isinstance(b, Matrix) and a.storage == b.storage


def _unfolded_as_the_other(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    """The other may hold the same codes and be unable to decode them, as for want of a config."""
    weights = side.quantised.weights
    undecoded = [
        weights[name] for name in weights if name in other.quantised.undecoded and weights[name].name in side.tensors
    ]
    if not undecoded:
        return side
    names = {weight.name for weight in undecoded}
    kept = {name: tensor for name, tensor in side.tensors.items() if name not in names}
    return side.but(tensors=kept | {tensor.name: tensor for weight in undecoded for tensor in _stored(weight)})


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
