"""The tensors of two checkpoints, side by side."""

from collections.abc import Sequence

from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.match import match
from tensorcheck.checkpoints.select import Selection
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import counted, listed

Pair = tuple[Tensor, Tensor]


def load_side(path: str) -> Combined:
    """Loads a model for comparing, with each quantised weight as one tensor."""
    side = load_model(path)
    side.tensors = side.parts[0][1].folding.applied_to(side.tensors)
    return side


class Pairs:
    """A selection takes a pair by either of its names. `readable` are the pairs whose bytes are all there."""

    def __init__(self, a: Combined, b: Combined, selection: Selection, renames: Sequence[tuple[str, str]]) -> None:
        if not renames and not (a.names_tensors and b.names_tensors) and len(a.parts) == len(b.parts) == 1:
            pair_lone_tensors(a, b, selection)
        spare_a, spare_b = a.spare_state(b.tensors.values()), b.spare_state(a.tensors.values())
        matching = match(
            [x for x in a.tensors if x not in spare_a], [y for y in b.tensors if y not in spare_b], renames
        )
        self.findings = list(dict.fromkeys((*a.findings, *b.findings)))
        self.not_checked = list(dict.fromkeys((*a.not_checked, *b.not_checked)))
        self.prefixes = matching.prefixes
        taken = ((a.tensors[x], b.tensors[y]) for x, y in matching.pairs.items() if selection.takes(x, y))
        self.readable: list[Pair] = [(x, y) for x, y in taken if x.is_readable and y.is_readable]
        has_both = bool(a.tensors and b.tensors)  # or else the findings say why not
        self.only_in_a = tuple(name for name in matching.only_in_a if has_both and selection.takes(name))
        self.only_in_b = tuple(name for name in matching.only_in_b if has_both and selection.takes(name))
        self.not_checked += selection.gaps()
        for side, spare in (a, spare_a), (b, spare_b):
            if spare:
                reason = f"{counted(len(spare), 'tensor')} of training state or constants, which the other side lacks"
                self.not_checked.append(NotChecked(path=side.path, reason=reason, blocking=False))
        if unsure := list(filter(selection.covers, matching.ambiguous)):
            reason = f"{listed(unsure)}: more than one prefix would pair such names; choose with --rename"
            self.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))


def pair_lone_tensors(a: Combined, b: Combined, selection: Selection) -> None:
    """Lists one tensor on each side under a common name. A .npy file has no name to offer, so it needs no remark."""
    xs, ys = (list(s.tensors if len(s.tensors) == 1 else filter(selection.covers, s.tensors)) for s in (a, b))
    if len(xs) == len(ys) == 1 and xs[0] not in b.tensors and ys[0] not in a.tensors:
        side, old, new = (b, ys[0], xs[0]) if selection.covers(xs[0]) else (a, xs[0], ys[0])
        side.tensors[new] = side.tensors.pop(old)
        if a.names_tensors and b.names_tensors:
            reason = f"the names: {xs[0]} was paired with {ys[0]}, since each side has no other"
            side.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))
