"""Tells from all the paths of a run which of their numbers is the step. One that never changes is seldom it."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from tensorcheck.checkpoints.names.saves import SAVE_FOLDER
from tensorcheck.checkpoints.names.steps import Name, Number, Unit, parse


class Position(NamedTuple):
    """Sorts saves by their names."""

    epochs: tuple[float, ...]  # only if steps start afresh in each
    step: float
    rest: tuple[float, ...] = ()  # further numbers that change


class Place(NamedTuple):
    """`path` ends with the name that holds the step."""

    path: str
    position: Position
    unit: Unit
    tag: str
    is_sure: bool = True  # unless its name can be read in ways that give different orders


class _Level(NamedTuple):
    """The way to a file or folder that has a number in its name."""

    path: str
    name: Name

    @property
    def unit(self) -> Unit:
        return min(number.unit for number in self.name.numbers)


def places_of(paths: Iterable[str]) -> dict[str, Place]:
    """Places each path that has a step. Each leads from the run's folder to a file, or ends with a slash."""
    return _Series({path: _levels(path) for path in paths}).places()


def _levels(path: str) -> list[_Level]:
    names, levels = path.split("/"), []
    for depth, name in enumerate(names, 1):
        if (parsed := parse(name, depth < len(names))).numbers:
            levels.append(_Level("/".join(names[:depth]), parsed))
        if SAVE_FOLDER.fullmatch(name):  # DeepSpeed's `global_step100` lies in a Trainer's save
            break
    return levels


class _Series:
    def __init__(self, levels: Mapping[str, list[_Level]]) -> None:
        self.values: dict[str, set[float]] = defaultdict(set)
        siblings = defaultdict(set)
        for level in {level for some in levels.values() for level in some}:
            siblings[os.path.dirname(level.path), level.name.pattern].add(level.name.numbers)
            for number in level.name.numbers:
                self.values[number.series].add(number.value)
        self.repeated = {pattern for (_, pattern), names in siblings.items() if len(names) > 1}  # within one folder
        self.trails = {path: self.trail(some) for path, some in levels.items() if some}

    def changes(self, number: Number) -> bool:
        return len(self.values[number.series]) > 1

    def trail(self, levels: list[_Level]) -> list[_Level]:
        """Cuts the levels off after that of the save."""
        chosen = 0
        for depth, inner in enumerate(levels[1:], 1):
            chosen = depth if self.gives_way(levels[chosen], inner) else chosen
        return levels[: chosen + 1]

    def gives_way(self, outer: _Level, inner: _Level) -> bool:
        """Whether a folder holds saves, and is none itself."""
        if inner.unit < outer.unit and inner.name.pattern in self.repeated:
            return True
        is_fixed = outer.name.pattern != "#" and not any(map(self.changes, outer.name.numbers))
        return outer.unit is Unit.UNKNOWN and (is_fixed or bool(SAVE_FOLDER.fullmatch(os.path.basename(inner.path))))

    def places(self) -> dict[str, Place]:
        labelled = {path: self.labelled(trail) for path, trail in self.trails.items() if trail[-1].unit < Unit.UNKNOWN}
        labelled = _with_epochs_settled(self.with_ranks_settled(labelled))
        bare = {path: trail[-1] for path, trail in self.trails.items() if path not in labelled}
        return labelled | (self.beside(labelled.values(), bare) if labelled else self.by_themselves(bare))

    def labelled(self, trail: list[_Level]) -> Place:
        level = trail[-1]
        own = [number for number in reversed(level.name.numbers) if number.unit is level.unit]
        step = max(own, key=self.changes)
        numbers = (number for outer in trail for number in outer.name.numbers)
        epochs = tuple(number.value for number in numbers if number.unit is Unit.EPOCH and number is not step)
        rest = tuple(n.value for n in level.name.numbers if n.unit is Unit.UNKNOWN and self.changes(n))
        return Place(level.path, Position(epochs, step.value, rest), level.unit, level.name.tag)

    def with_ranks_settled(self, places: dict[str, Place]) -> dict[str, Place]:
        """Keeps a second number only if it tells names of one step apart: as a rank, or else as a doubt."""
        rests = defaultdict(set)
        for place in places.values():
            rests[place.position[:2], place.tag].add(place.position.rest)
        crowded = {rest for some in rests.values() if len(some - {()}) > 1 for rest in some - {()}}
        has_steps = len({position for position, _ in rests}) > 1
        are_ranks = has_steps and any(crowded == {(n + first,) for n in range(len(crowded))} for first in (0, 1))

        def settled(place: Place) -> Place:
            rest, plain = place.position.rest, place._replace(position=place.position._replace(rest=()))
            if not (crowded and rest):
                return plain
            if are_ranks and place.unit is not Unit.EPOCH:
                return plain._replace(tag=f"{place.tag}_{rest[0]}".lstrip("_"))
            return place._replace(is_sure=False)

        return {path: settled(place) for path, place in places.items()}

    def beside(self, labelled: Collection[Place], bare: Mapping[str, _Level]) -> dict[str, Place]:
        """Places bare numbers beside labelled ones: `optimizer_100` goes with `step_100`, and `lora_32` with none."""
        steps, places = {place.position.step: place for place in labelled}, {}
        for path, level in bare.items():
            number = max(reversed(level.name.numbers), key=self.changes)
            position = Position((), number.value)
            if not self.values[number.series].isdisjoint(steps) and not self.is_in_other_names(number):
                twin = steps.get(number.value) or next(iter(labelled))._replace(position=position)
                places[path] = twin._replace(path=level.path, tag=level.name.tag)
            elif self.changes(number):
                places[path] = Place(level.path, position, Unit.UNKNOWN, level.name.tag, is_sure=False)
        return places

    def by_themselves(self, bare: Mapping[str, _Level]) -> dict[str, Place]:
        """Places bare numbers where none is labelled. If several change, they must agree about the order."""
        changing = {path: [n.value for n in level.name.numbers if self.changes(n)] for path, level in bare.items()}
        rows = sorted({tuple(values) for values in changing.values() if values})
        is_sure = all(a <= b for earlier, later in pairwise(rows) for a, b in zip(earlier, later, strict=False))
        firsts = [row[0] for row in rows if len(row) > 1]
        steps, places = {row[0] for row in rows}, {}
        for path, level in bare.items():
            last = level.name.numbers[-1]
            if changing[path] or ((not steps or last.value in steps) and not self.is_in_other_names(last)):
                step, *rest = changing[path] or [last.value]
                rest = rest if len(set(firsts)) < len(firsts) else []
                places[path] = Place(level.path, Position((), step, tuple(rest)), Unit.UNKNOWN, level.name.tag, is_sure)
        return places

    def is_in_other_names(self, number: Number) -> bool:
        """Whether it is a fixed part of names that go on to another number."""
        return not self.changes(number) and any(series.startswith(f"{number.series}#") for series in self.values)


def _with_epochs_settled(places: dict[str, Place]) -> dict[str, Place]:
    """Keeps epochs only if steps start afresh in each. A name that has only one of the two is then in doubt."""
    in_epochs = sorted({place.position[:2] for place in places.values() if place.position.epochs})
    restarts = any(later <= earlier for (_, earlier), (_, later) in pairwise(in_epochs))
    has_steps = any(place.unit is not Unit.EPOCH for place in places.values())

    def settled(place: Place) -> Place:
        is_in_doubt = (restarts and not place.position.epochs) or (has_steps and place.unit is Unit.EPOCH)
        position = place.position if restarts else place.position._replace(epochs=())
        return place._replace(position=position, is_sure=place.is_sure and not is_in_doubt)

    return {path: settled(place) for path, place in places.items()}
