"""Arranges a model's tensors in stacks of layers, by their names alone. Every tensor gets exactly one cell.

A model that is too large for the limits shares cells, rows or stacks among its tensors, and loses none.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tensorcheck.reports.html.markup import LEVELS, Level
from tensorcheck.words import counted, natural

MAX_STACKS, MAX_COLUMNS = 16, 128
MAX_ROWS, MAX_ROWS_IN_ALL = 64, 320
MAX_VARIANTS = 4  # of a kind that has a number of its own, as T5's `layer.0.layer_norm` has; more share a row
MAX_LOOSE_ROWS, MAX_LOOSE_COLUMNS = 32, 64
LEAST_RUN = 16  # of the tensors outside the layers that share a row
LEAST_LONE_LAYER = 8  # tensors; fewer, as in `classifier.1`, make no stack of one layer
UNREAD = "not read"

_END = r"[0-9]{1,6}(?=[./]|\Z)"
_UNIT = r"(?:layer|block|stage)s?_?"
# A layer's numbers: one as in `h.3`, `layers_3` or `res2.0`, and any that subdivide it, as in `stages.1.blocks.0`.
_LAYER = re.compile(
    rf"(?:(?<![^./])|{_UNIT}|[a-z](?=[0-9]+\.{_END})){_END}"
    rf"(?:[./](?:[a-z]{{0,9}}{_UNIT}|(?:blocks|layers|resnets|attentions)[./])?{_END})*"
)
_NUMBER = re.compile(r"[0-9]+")
_INNER_NUMBER = re.compile(r"(?<![^./_\[])[0-9]+(?![^./\]])")

Item = TypeVar("Item")
Layer = tuple[int, ...]


class Mark(NamedTuple):
    """A tensor on a map. Its value is a figure, or the reason why it has none."""

    name: str
    value: float | str
    level: Level = ""
    remark: str = ""
    is_a_matrix: bool = False


class MapRow(NamedTuple):
    label: str
    cells: Sequence[Sequence[Mark]]


class MapBlock(NamedTuple):
    title: str
    layers: Sequence[str]  # the first of each column; none if the columns are not layers
    rows: Sequence[MapRow]


def badness(mark: Mark) -> tuple[int, bool, bool, float]:
    """Ranks the tensors that share a cell."""
    level, value = LEVELS.index(mark.level), mark.value
    if isinstance(value, str):
        return level, False, value == UNREAD, -1
    return level, not math.isfinite(value), False, math.inf if math.isnan(value) else value


def arrange(marks: Iterable[Mark]) -> list[MapBlock]:
    members: dict[str, list[tuple[Layer, str, Mark]]] = defaultdict(list)
    loose: list[Mark] = []
    for mark in marks:
        if found := _LAYER.search(mark.name):
            title = mark.name[: found.start()] + _NUMBER.sub("*", found[0])
            layer = tuple(map(int, _NUMBER.findall(found[0])))
            members[title].append((layer, mark.name[found.end() + 1 :], mark))
        else:
            loose.append(mark)
    stacked = (
        title
        for title, own in members.items()
        if len(own) >= LEAST_LONE_LAYER or len({layer for layer, _, _ in own}) > 1
    )
    titles = sorted(stacked, key=lambda title: -len(members[title]))[:MAX_STACKS]
    titles.sort(key=lambda title: ("decoder" in title and "encoder" not in title, natural(title)))
    stacks = [_stack(title, members.pop(title), min(MAX_ROWS, MAX_ROWS_IN_ALL // len(titles))) for title in titles]
    loose += (mark for own in members.values() for _, _, mark in own)
    return [*stacks, _loose("other tensors" if stacks else "tensors", loose)] if loose else stacks


def _stack(title: str, members: Sequence[tuple[Layer, str, Mark]], max_rows: int) -> MapBlock:
    columns = _runs(sorted({layer for layer, _, _ in members}), MAX_COLUMNS)
    column_of = {layer: column for column, layers in enumerate(columns) for layer in layers}
    labels = _labels({kind for _, kind, _ in members})
    kinds: dict[str, list[tuple[int, Mark]]] = defaultdict(list)
    for layer, kind, mark in members:
        kinds[labels[kind]].append((column_of[layer], mark))
    rows = []
    for label, own in _capped(kinds, max_rows):
        cells: list[list[Mark]] = [[] for _ in columns]
        for column, mark in own:
            cells[column].append(mark)
        rows.append(MapRow(label, cells))
    return MapBlock(title, [".".join(map(str, layers[0])) for layers in columns], rows)


def _labels(kinds: Iterable[str]) -> dict[str, str]:
    """Gives each kind's row. Experts share one, and so do other kinds that come in many numbers."""
    families: dict[str, list[str]] = defaultdict(list)
    for kind in kinds:
        families[_INNER_NUMBER.sub("*", kind)].append(kind)
    return {
        kind: family if len(variants) > MAX_VARIANTS or "expert" in family else kind
        for family, variants in families.items()
        for kind in variants
    }


def _capped(kinds: Mapping[str, list[tuple[int, Mark]]], max_rows: int) -> list[tuple[str, list[tuple[int, Mark]]]]:
    """Limits the rows. The worst kinds keep theirs, and the rest share the last."""
    if len(kinds) <= max_rows:
        return [(label, kinds[label]) for label in sorted(kinds, key=natural)]
    ranked = sorted(kinds, key=lambda label: max(badness(mark) for _, mark in kinds[label]), reverse=True)
    kept, rest = sorted(ranked[: max_rows - 1], key=natural), ranked[max_rows - 1 :]
    shared = [member for label in rest for member in kinds[label]]
    return [*((label, kinds[label]) for label in kept), (counted(len(rest), "other kind"), shared)]


def _loose(title: str, marks: Sequence[Mark]) -> MapBlock:
    """Arranges the tensors outside any layer. A few have a row each, and many run across the rows by name."""
    count = len(marks) if len(marks) <= MAX_ROWS else min(len(marks) // LEAST_RUN, MAX_LOOSE_ROWS)
    rows = [
        MapRow(run[0].name + (f" and the next {len(run) - 1:,}" if len(run) > 1 else ""), _runs(run, MAX_LOOSE_COLUMNS))
        for run in _runs(sorted(marks, key=lambda mark: natural(mark.name)), count)
    ]
    return MapBlock(title, (), rows)


def _runs(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Cuts the items into no more than `most` runs of one length, but for the last."""
    length = math.ceil(len(items) / most)
    return [items[start : start + length] for start in range(0, len(items), length)]
