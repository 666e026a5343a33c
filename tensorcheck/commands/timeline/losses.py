"""Chooses a run's loss among the series in its logs, and makes one curve of all that its writers logged."""

import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from tensorcheck.checkpoints.select import path_matcher
from tensorcheck.commands.timeline.logs import LogFiles
from tensorcheck.commands.timeline.order import PlacedSave
from tensorcheck.formats.logs import LossLog, Point, is_of_validation, words_of
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import LossSource
from tensorcheck.records.documents import Logged
from tensorcheck.rules.losses import Curve
from tensorcheck.rules.policy import Settings
from tensorcheck.storage.location import Location, locate
from tensorcheck.words import listed

# The words that may stand beside "loss" in the name of the whole training loss, as against one term of it.
PLAIN_WORD = re.compile(
    r"loss(es)?|train(ing)?|total|lm|step|batch|iter(ation)?|epoch|avg|average|mean|running|metrics"
)
NOT_A_LOSS = frozenset(("scale", "scaler", "weight", "best", "min", "max", "samples", "tokens", "time"))
GRAD_NORM = re.compile(r"(\w+ )?grad(ient)? norm")  # of a name's words
LEARNING_RATE = re.compile(r"(\w+ )?(learning rate|lr( \w+){0,2})")

Written = list[tuple[Location, list[Point]]]  # one series, by file


class TrainingLoss(NamedTuple):
    curve: Curve  # which is empty if there is none
    source: LossSource | None = None
    gaps: Sequence[NotChecked] = ()


class LossFinder:
    """Finds the loss in a run's logs. `name` is the series that the user chose, if any."""

    def __init__(self, run: str, name: str | None, settings: Settings, skip_files: Sequence[str]) -> None:
        self.name, self.settings = name, settings
        self.files = LogFiles(locate(run), self._wants, path_matcher(skip_files), with_state=name is not None)
        self._latest: tuple[object, TrainingLoss] | None = None  # with what it was made of

    def _wants(self, name: str) -> bool:
        is_chosen = self.name is not None and self.name.lower().endswith(name.lower())
        return is_chosen or "loss" in name.lower() or _is(GRAD_NORM, name) or _is(LEARNING_RATE, name)

    def find(self, saves: Sequence[PlacedSave]) -> TrainingLoss:
        unit = "step" if any(save.unit == "step" for save in saves) else "epoch"
        saved = [save.step for save in saves if save.unit == unit and save.step is not None]
        # Keras counts epochs from 0 in its logs, and from 1 in the names of its saves.
        is_of_keras = all(save.reading.save.name.endswith((".keras", ".h5")) for save in saves)
        inputs = self.files.read(), saved, unit, int(is_of_keras and unit == "epoch" and 0 not in saved)
        if not self._latest or self._latest[0] != inputs:
            self._latest = inputs, self._loss(*inputs)
        return self._latest[1]

    def _loss(self, logs: Mapping[Location, LossLog], saved: Sequence[int], unit: str, lag: int) -> TrainingLoss:
        """Takes the first likely series that reaches `saved`, the saves' steps or epochs, behind which it may `lag`."""
        series = _series(logs)
        gaps = [NotChecked(path=at.path, reason=log.damage, blocking=True) for at, log in logs.items() if log.damage]
        names = self._candidates(series)
        for name in names if saved else ():
            values = _joined(series[name], saved, unit)
            if values and max(values) + lag >= min(saved):
                norms, rates = (_beside(series, pattern, saved, unit) for pattern in (GRAD_NORM, LEARNING_RATE))
                curve = Curve(self.settings, unit)
                for step, loss in values.items():
                    curve.add(Logged(step + lag, loss, norms.get(step), rates.get(step)))
                paths = tuple(file.path for file, _ in series[name])
                return TrainingLoss(curve, LossSource(name=name, paths=paths, unit=unit, last=max(values) + lag), gaps)
        if reason := self._why_none(names, [name for name in series if "loss" in name.lower()]):
            gaps.append(NotChecked(path=self.files.top.path, reason=reason, blocking=self.name is not None))
        return TrainingLoss(Curve(self.settings), None, gaps)

    def _candidates(self, series: Mapping[str, Written]) -> list[str]:
        """Gives the names to try, the one with most points first. Overfitting raises a validation's loss."""
        if self.name is not None:
            return [self.name] if self.name in series else [n for n in series if n.lower() == self.name.lower()]
        losses = [name for name in series if "loss" in name.lower() and NOT_A_LOSS.isdisjoint(words_of(name))]
        losses = [name for name in losses if not is_of_validation(name)]
        plain = [name for name in losses if all(map(PLAIN_WORD.fullmatch, words_of(name)))]
        usable = losses if len(losses) == 1 else plain
        return sorted(usable, key=lambda name: -sum(len(p) for _, p in series[name]))

    def _why_none(self, tried: Sequence[str], losses: Sequence[str]) -> str | None:
        if tried:
            return f"the series {tried[0]}, whose steps cannot be matched with those of the saves"
        if self.name is not None:
            return f"no log has the series {self.name}" + (f"; there are {listed(losses)}" if losses else "")
        return f"no series is plainly the training loss; choose among {listed(losses)} with --loss" if losses else None


def _is(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(" ".join(words_of(name))))


def _series(logs: Mapping[Location, LossLog]) -> dict[str, Written]:
    """Gathers what all files log under each name, unless a file's own name says that it logs something else."""
    series = defaultdict[str, Written](list)
    for file, log in logs.items():
        is_of_events = bool(log.started)
        label = file.parent.own_name if is_of_events else os.path.splitext(file.name)[0]
        for name, points in log.series.items():
            if is_of_events and label.startswith(f"{name.replace('/', '_')}_"):  # as `add_scalars` names its folders
                series[label].append((file, points))
            else:
                is_apart = len(words_of(label)) <= 2 and is_of_validation(label) and not is_of_validation(name)
                series[f"{label}/{name}" if is_apart else name].append((file, points))
    return series


def _beside(series: Mapping[str, Written], kind: re.Pattern[str], saved: Sequence[int], unit: str) -> dict[int, float]:
    return next((_joined(written, saved, unit) for name, written in series.items() if _is(kind, name)), {})


def _joined(written: Written, saved: Sequence[int], unit: str) -> dict[int, float]:
    """Joins a series' files. A later one replaces the steps that it covers, and what lies beyond is of old saves."""
    joined, end = list[tuple[int, float]](), 0
    for _, points in written:
        for stretch in _stretches(_placed(points, saved, unit)):
            first, end = stretch[0][0], stretch[-1][0]
            start, stop = bisect_left(joined, first, key=itemgetter(0)), bisect_right(joined, end, key=itemgetter(0))
            joined[start:stop] = stretch
    return dict(joined[: bisect_right(joined, max(end, *saved), key=itemgetter(0))])


def _placed(points: Sequence[Point], saved: Sequence[int], unit: str) -> list[tuple[int, float]]:
    """Gives the points that can be placed among the saves."""
    steps = [(point.step, point.value) for point in points if point.step is not None]
    if unit == "step":
        timed = ((epoch, step) for step, epoch, _ in points if step is not None and epoch is not None)
        restarts = any(later > earlier and later[1] < earlier[1] for earlier, later in pairwise(timed))
        return [] if restarts else steps  # steps that begin anew in each epoch are not those of the saves
    if epochs := [(point.epoch, point.value) for point in points if point.epoch is not None]:
        return epochs
    steps_are_epochs = max(steps, default=(0,))[0] <= 2 * max(saved) + 1
    return steps if steps_are_epochs else []


def _stretches(points: Iterable[tuple[int, float]]) -> Iterator[list[tuple[int, float]]]:
    """Cuts a series where it goes back, and averages what ranks or micro-batches logged for one step."""
    stretch: list[tuple[int, float]] = []
    for step, alike in groupby(points, itemgetter(0)):
        if stretch and step < stretch[-1][0]:
            yield stretch
            stretch = []
        values = [value for _, value in alike]
        stretch.append((step, sum(values) / len(values)))
    yield from filter(None, [stretch])
