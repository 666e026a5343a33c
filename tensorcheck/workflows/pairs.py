"""The tensors of two checkpoints, side by side."""

from collections.abc import Sequence

from tensorcheck.records import NotChecked
from tensorcheck.words import listed
from tensorcheck.workflows.matching import match
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.weights import Entry, Weights


class Pairs:
    """A selection takes a pair by either of its names. `readable` are the pairs whose bytes are all there."""

    def __init__(self, a: Weights, b: Weights, selection: Selection, renames: Sequence[tuple[str, str]]) -> None:
        matching = match(a.entries, b.entries, renames)
        self.findings = list(dict.fromkeys((*a.findings, *b.findings)))
        self.not_checked = list(dict.fromkeys((*a.not_checked, *b.not_checked)))
        self.prefixes = matching.prefixes
        self.readable: list[tuple[Entry, Entry]] = [
            (a.entries[x], b.entries[y])
            for x, y in matching.pairs.items()
            if selection.takes(x, y) and x not in a.unreadable and y not in b.unreadable
        ]
        has_both = bool(a.entries and b.entries)  # or else the findings say why not
        self.only_in_a = tuple(name for name in matching.only_in_a if has_both and selection.takes(name))
        self.only_in_b = tuple(name for name in matching.only_in_b if has_both and selection.takes(name))
        self.not_checked += selection.gaps()
        if unsure := list(filter(selection.covers, matching.ambiguous)):
            reason = f"{listed(unsure)}: more than one prefix would pair such names; choose with --rename"
            self.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))
