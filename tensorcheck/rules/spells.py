"""Finds the stretches of a log in which the loss was far above its best, or not finite."""

import math
from collections import deque
from dataclasses import dataclass

from tensorcheck.records.documents import Logged

IN_A_ROW = 3  # entries that show where the loss stays
SEVERAL = 10  # steps, which one odd batch cannot explain
LUCKY = 2  # batches in a row that may be easy even for a diverged model
WINDOW = 25  # entries in a median
MEMORY = 50  # bumps that show the noise
NEAR_ZERO = 1e-3  # a loss that may well be logged as 0


class Baseline:
    """What the loss does while all is well: its best median, and the rise above that which is too large.

    Noise is measured by bumps, in which the loss left its median and came back, so that a trend does not count.
    """

    def __init__(self, factor: float, margin: float) -> None:
        self.factor, self.margin = factor, margin
        self.latest: deque[float] = deque(maxlen=WINDOW)
        self.bumps: deque[float] = deque(maxlen=MEMORY)
        self.bump = 0.0  # the height of the one that is under way
        self.start = self.median = self.best = self.rise = math.inf

    @property
    def ceiling(self) -> float:
        return self.best + self.rise

    @property
    def halfway(self) -> float:
        return self.best + self.rise / 2

    def learn(self, step: int, loss: float) -> None:
        self.start = min(self.start, step)
        if loss > self.median:
            self.bump = max(self.bump, loss - self.median)
        elif self.bump:
            self.bumps.append(self.bump)
            self.bump = 0.0
        self.latest.append(loss)
        self.median = sorted(self.latest)[len(self.latest) // 2]
        is_young = len(self.latest) < WINDOW  # so that a low median may be luck
        self.best = self.median if is_young else min(self.best, self.median)
        highest = sorted(self.bumps, reverse=True)
        noise = highest[len(highest) // WINDOW] if highest else 0  # once there are many, the highest are flukes
        if (lowest := min(self.latest)) < 0:  # a loss without a floor swings as far up as down
            noise = max(noise, self.median - lowest)
        self.rise = max((self.factor - 1) * abs(self.best), self.margin, 3 * noise)
        if len(self.latest) < IN_A_ROW or step - self.start < 2 * SEVERAL:  # little is known of the noise yet
            self.rise *= 3


@dataclass
class Spell:
    best: float
    rise: float  # that was too large at the time
    first: Logged  # with which the rise began
    tainted: int  # the earliest step whose weights may have caused it
    last: Logged  # the latest that was bad
    peak: float = -math.inf
    entries: int = 0  # that were bad
    is_nan: bool = False  # the latest of those was not finite, whatever was logged for it
    calm: int = 0  # entries since then
    end: int | None = None  # the step at which it had recovered

    @property
    def steps(self) -> int:
        return self.last.step - self.tainted + 1

    @property
    def is_one_batch(self) -> bool:
        return self.entries == 1 and self.steps < SEVERAL


class SpellFinder:
    """Takes a log entry by entry, in the order of its steps."""

    def __init__(self, factor: float, margin: float) -> None:
        self.usual = Baseline(factor, margin)
        self.log: list[Logged] = []
        self.spells: list[Spell] = []

    @property
    def ongoing(self) -> Spell | None:
        return self.spells[-1] if self.spells and self.spells[-1].end is None else None

    def add(self, entry: Logged) -> None:
        spell, is_nan = self.ongoing, self._is_nan(entry)
        if is_nan or entry.loss > self.usual.ceiling:
            spell = spell or self._begin(entry, is_nan)
            spell.last, spell.is_nan, spell.entries, spell.calm = entry, is_nan, spell.entries + 1, 0
            spell.peak = math.nan if is_nan else max(spell.peak, entry.loss)
        elif spell:
            self._calm_down(spell, entry)
        elif not self.is_blank(entry):
            self.usual.learn(entry.step, entry.loss)
        self.log.append(entry)

    def is_blank(self, entry: Logged) -> bool:
        """Trainer logs 0 in place of a loss that is not finite, such as that of a batch without any labels."""
        return entry.loss == 0 and self.usual.best > NEAR_ZERO

    def _is_nan(self, entry: Logged) -> bool:
        """A gradient's norm that is not finite means nothing by itself, since loss scaling probes for overflows."""
        if not self.is_blank(entry):
            return not math.isfinite(entry.loss)
        if entry.grad_norm is None:
            return self.usual.margin < self.usual.best < math.inf
        return not math.isfinite(entry.grad_norm)

    def _begin(self, entry: Logged, is_nan: bool) -> Spell:
        """Looks back for the start. Trainer puts an average in place of the first losses that are not finite."""
        start, ended = len(self.log), (self.spells and self.spells[-1].end) or -1
        while start and (earlier := self.log[start - 1]).step > ended:
            had_overflowed = is_nan and not math.isfinite(earlier.grad_norm or 0)
            if earlier.loss <= self.usual.halfway and not had_overflowed:
                break
            start -= 1
        first = self.log[start] if start < len(self.log) else entry
        before = self.log[start - 1].step if start else 0
        tainted = min(before + 1, first.step - 1)  # a step's loss comes of the weights of the step before
        self.spells.append(Spell(self.usual.best, self.usual.rise, first, tainted, entry))
        return self.spells[-1]

    def _calm_down(self, spell: Spell, entry: Logged) -> None:
        """Ends a spell once the loss is back near its best, or has stayed under the ceiling.

        A diverged loss is erratic, so a longer spell takes more than one lucky batch to end.
        """
        if self.is_blank(entry):
            spell.end = entry.step if spell.is_nan else None
            return
        spell.calm += 1
        is_back = entry.loss <= self.usual.halfway or spell.calm >= IN_A_ROW
        is_more_than_luck = entry.step - spell.last.step >= min(spell.entries, LUCKY + 1)
        if spell.is_nan or (is_back and is_more_than_luck):
            spell.end = entry.step
            if math.isfinite(spell.peak) and spell.entries < IN_A_ROW:  # it counts as a bump, up to the ceiling
                self.usual.learn(entry.step, self.usual.ceiling)
            self.usual.learn(entry.step, entry.loss)
