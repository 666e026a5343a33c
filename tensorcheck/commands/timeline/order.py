"""Puts saves in order: by the steps that they record, and else by their names."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorcheck.checkpoints.names.series import Place, Position, places_of
from tensorcheck.checkpoints.names.steps import Unit, moment_of
from tensorcheck.commands.timeline.reading import SaveReading

# The order of the saves that have no step. One without such a word, as a final model, comes last.
_MOMENTS = {"best": 0, "last": 1, "latest": 1}

SortKey = tuple[float, ...]


class PlacedSave(NamedTuple):
    """A save with its place in the run."""

    reading: SaveReading
    step: int | None
    key: SortKey | None  # which is equal for saves of one step, and None if nothing tells when it was made
    is_numbered: bool  # its name has a step
    unit: str | None  # "step" or "epoch", if `step` counts those from the start of the run, as a log does
    is_sure: bool = True

    @property
    def is_of_any_time(self) -> bool:
        """Whether it is a `best` without a step. The other saves without one are from the end of the run."""
        return self.key is None and moment_of(self.reading.save.name) == "best"


def in_order(readings: Sequence[SaveReading]) -> list[PlacedSave]:
    """Sorts saves by step, with those that have none last. Within a step, the one named after it comes first."""
    by_name = places_of(part.name for reading in readings for part in reading.save.parts)
    places = {r: by_name.get(r.save.parts[0].name, r.save.place) for r in readings if r.save.place}
    records = _records(readings, places)
    both = sorted((place.position, records[reading]) for reading, place in places.items() if reading in records)
    agree = all(len(key) == 1 and not position.epochs and abs(position.step - key[0]) <= 1 for position, key in both)

    def placed(reading: SaveReading) -> PlacedSave:
        place = places.get(reading)
        if reading.recorded and reading in records:
            key = records[reading]
            return PlacedSave(reading, reading.recorded.step, key, bool(place), "step" if len(key) == 1 else None)
        if not place:
            return PlacedSave(reading, None, None, False, None)
        if not agree:
            return PlacedSave(reading, None, _between(place.position, both), True, None, place.is_sure)
        unit = "epoch" if place.unit is Unit.EPOCH else None if place.position.epochs else "step"
        return PlacedSave(reading, int(place.position.step), _flat(place.position), True, unit, place.is_sure)

    def rank(save: PlacedSave) -> tuple[object, ...]:
        moment = _MOMENTS.get(moment_of(save.reading.save.name), len(_MOMENTS))
        return save.key or (math.inf,), not save.is_numbered, 0 if save.is_numbered else moment

    return sorted(map(placed, readings), key=rank)


def _records(readings: Iterable[SaveReading], places: Mapping[SaveReading, Place]) -> dict[SaveReading, SortKey]:
    """Gives the records that can be trusted. One that saves of different steps share was copied from elsewhere."""
    recorded = {reading: reading.recorded for reading in readings if reading.recorded}
    positions = defaultdict(set)
    for reading, record in recorded.items():
        positions[record].update([places[reading].position] if reading in places else [])
    recorded = {reading: record for reading, record in recorded.items() if len(positions[record]) < 2}
    in_epochs = sorted({(record.epoch, record.step) for record in recorded.values() if record.epoch is not None})
    restarts = any(later < earlier for (_, earlier), (_, later) in pairwise(in_epochs))
    keys: dict[SaveReading, SortKey] = {
        reading: (record.epoch or 0, record.step) if restarts else (record.step,)
        for reading, record in recorded.items()
        if record.epoch is not None or not restarts
    }
    by_epochs = [
        r for r, place in places.items() if place.is_sure and (place.unit is Unit.EPOCH or place.position.epochs)
    ]
    named = sorted((places[reading].position, keys[reading]) for reading in by_epochs if reading in keys)
    goes_back = any(later < earlier for (_, earlier), (_, later) in pairwise(named))  # so steps start afresh
    return {} if goes_back or (by_epochs and not named) else keys


def _flat(position: Position) -> SortKey:
    return *position.epochs, position.step, *position.rest


def _between(position: Position, known: Sequence[tuple[Position, SortKey]]) -> SortKey:
    """Places a save whose name counts something else than the records do, just after the save of the name before it."""
    place = bisect_right(known, position, key=lambda pair: pair[0])
    return *(known[place - 1][1] if place else (-1,)), math.inf, *_flat(position)
