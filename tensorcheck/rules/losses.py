"""The rule about the losses that a run has logged."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from tensorcheck.records import Finding, Rule, Severity, Threshold
from tensorcheck.records.documents import Logged
from tensorcheck.rules.policy import Settings
from tensorcheck.words import number

TITLE = "The loss of a run"

FACTOR = Threshold("factor", 2, "a loss is too high once it is this many times its best value", least=1)
MARGIN = Threshold("margin", 0.5, "the smallest rise that counts, which matters for losses near zero")
PATIENCE = Threshold(
    "patience", 50, "how many steps it must stay too high; in a short run, 5% of the steps but at least 10"
)
EXTREME = Threshold("extreme", 10, "a rise of this many times the allowed one fails without waiting", least=1)
LOSS_DIVERGED = Rule(
    "loss-diverged",
    "error",
    "A logged loss that is not finite, or that stays far above its best. The rise must also be larger than the loss's "
    "usual noise. Every save from there on fails. A spike that recovers is a note. A rise at the end of the log, too "
    "recent to judge, is a warning, or a note if it is a single batch.",
    "Training diverged, even if the weights look normal. Go back to the last good checkpoint, and look at the learning "
    "rate and the data of the steps after it.",
    (FACTOR, MARGIN, PATIENCE, EXTREME),
)
RECOVERED = "Training recovered, so there is nothing to do unless spikes become frequent."
TOO_EARLY = "It may be only a spike. Until the log shows a recovery, resume from an earlier checkpoint."

BLOCK, KEPT = 10, 8  # entries in a block, and the lowest of them that make its mean, so that a spike does not
IN_A_ROW = 3  # entries that show where the loss stays
SEVERAL_STEPS = 10  # steps, which one odd batch cannot explain
MAX_LUCKY = 2  # batches in a row that may be easy even for a diverged model
WINDOW = 25  # entries in a median
MAX_BUMPS = 50  # bumps that show the noise
NEAR_ZERO = 1e-3  # a loss that may well be logged as 0


class Baseline:
    """What the loss does while all is well: its best median, and the rise above that which is too large.

    Noise is measured by bumps, in which the loss left its median and came back, so that a trend does not count.
    """

    def __init__(self, factor: float, margin: float) -> None:
        self.factor, self.margin = factor, margin
        self.latest: deque[float] = deque(maxlen=WINDOW)
        self.bumps: deque[float] = deque(maxlen=MAX_BUMPS)
        self.bump = 0.0  # the height of the one that is under way
        self.start = self.median = self.best = self.rise = math.inf

    @property
    def ceiling(self) -> float:
        return self.best + self.rise

    @property
    def halfway(self) -> float:
        return self.best + self.rise / 2

    def learn(self, step: int, loss: float) -> None:
        """Takes in a loss that was not too high."""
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
        lowest = min(self.latest)
        if lowest < 0:  # a loss without a floor swings as far up as down
            noise = max(noise, self.median - lowest)
        self.rise = max((self.factor - 1) * abs(self.best), self.margin, 3 * noise)
        if len(self.latest) < IN_A_ROW or step - self.start < 2 * SEVERAL_STEPS:  # little is known of the noise yet
            self.rise *= 3


@dataclass
class LossSpike:
    """A stretch of a log in which the loss was far above its best, or not finite."""

    best: float
    rise: float  # that was too large at the time
    first: Logged  # with which the rise began
    suspect_step: int  # the earliest step whose weights may have caused it
    last: Logged  # the latest that was bad
    peak: float = -math.inf
    entries: int = 0  # that were bad
    is_nan: bool = False  # the latest of those was not finite, whatever was logged for it
    good_entries: int = 0  # entries since then
    end: int | None = None  # the step at which it had recovered

    @property
    def steps(self) -> int:
        return self.last.step - self.suspect_step + 1

    @property
    def is_one_batch(self) -> bool:
        return self.entries == 1 and self.steps < SEVERAL_STEPS


class SpikeFinder:
    """Finds the spikes in a log, which it is given entry by entry, in the order of the steps."""

    def __init__(self, factor: float, margin: float) -> None:
        self.usual = Baseline(factor, margin)
        self.log: list[Logged] = []
        self.spikes: list[LossSpike] = []
        self.hidden: set[int] = set()  # the steps at which a 0 stands for NaN

    @property
    def ongoing(self) -> LossSpike | None:
        return self.spikes[-1] if self.spikes and self.spikes[-1].end is None else None

    def add(self, entry: Logged) -> None:
        spike, is_nan = self.ongoing, self._is_nan(entry)
        if is_nan and entry.loss == 0:
            self.hidden.add(entry.step)
        if is_nan or entry.loss > self.usual.ceiling:
            spike = spike or self._begin(entry, is_nan)
            spike.last, spike.is_nan, spike.entries, spike.good_entries = entry, is_nan, spike.entries + 1, 0
            spike.peak = math.nan if is_nan else max(spike.peak, entry.loss)
        elif spike:
            self._end_if_recovered(spike, entry)
        elif not self.is_blank(entry):
            self.usual.learn(entry.step, entry.loss)
        self.log.append(entry)

    def is_blank(self, entry: Logged) -> bool:
        """Whether it is the 0 that Trainer logs for a loss that is not finite, as of a batch without labels."""
        return entry.loss == 0 and self.usual.best > NEAR_ZERO

    def _is_nan(self, entry: Logged) -> bool:
        """Whether the loss was not finite. The gradient's norm alone cannot tell, since loss scaling overflows it."""
        if not self.is_blank(entry):
            return not math.isfinite(entry.loss)
        if entry.grad_norm is None:
            return self.usual.margin < self.usual.best < math.inf
        return not math.isfinite(entry.grad_norm)

    def _begin(self, entry: Logged, is_nan: bool) -> LossSpike:
        """Opens a spike where the rise began. Trainer logs an average for the first losses that are not finite."""
        start, ended = len(self.log), (self.spikes and self.spikes[-1].end) or -1
        while start and self.log[start - 1].step > ended:
            earlier = self.log[start - 1]
            had_overflowed = is_nan and not math.isfinite(earlier.grad_norm or 0)
            if earlier.loss <= self.usual.halfway and not had_overflowed:
                break
            start -= 1
        first = self.log[start] if start < len(self.log) else entry
        before = self.log[start - 1].step if start else 0
        suspect_step = min(before + 1, first.step - 1)  # a step's loss comes of the weights of the step before
        self.spikes.append(LossSpike(self.usual.best, self.usual.rise, first, suspect_step, entry))
        return self.spikes[-1]

    def _end_if_recovered(self, spike: LossSpike, entry: Logged) -> None:
        """Ends a spike once the loss is back near its best, or has stayed under the ceiling.

        A diverged loss is erratic, so a longer spike takes more than one lucky batch to end.
        """
        if self.is_blank(entry):
            spike.end = entry.step if spike.is_nan else None
            return
        spike.good_entries += 1
        is_back = entry.loss <= self.usual.halfway or spike.good_entries >= IN_A_ROW
        is_more_than_luck = entry.step - spike.last.step >= min(spike.entries, MAX_LUCKY + 1)
        if spike.is_nan or (is_back and is_more_than_luck):
            spike.end = entry.step
            if math.isfinite(spike.peak) and spike.entries < IN_A_ROW:  # it counts as a bump, up to the ceiling
                self.usual.learn(entry.step, self.usual.ceiling)
            self.usual.learn(entry.step, entry.loss)


class Curve:
    """A run's log. It is searched entry by entry, and in the means of blocks, which show a rise that noise hides."""

    def __init__(self, settings: Settings, unit: str = "step") -> None:
        """Starts an empty log. `unit` is what the steps of its entries count."""
        self.unit = unit
        self.factor, self.margin, self.patience, self.extreme = map(settings.limit, (FACTOR, MARGIN, PATIENCE, EXTREME))
        self._clear()

    def _clear(self) -> None:
        self.entries, self.means = SpikeFinder(self.factor, self.margin), SpikeFinder(self.factor, self.margin)
        self.block: list[float] = []

    @property
    def log(self) -> list[Logged]:
        return self.entries.log

    def add(self, entry: Logged) -> None:
        """Appends an entry. One for a step that was logged before means that the run went back to it."""
        if self.log and entry.step <= self.log[-1].step:
            earlier = self.log[: bisect_left(self.log, entry.step, key=attrgetter("step"))]
            self._clear()
            for kept in earlier:
                self.add(kept)
        if math.isfinite(entry.loss) and not self.entries.is_blank(entry):
            self.block.append(entry.loss)
        self.entries.add(entry)
        if len(self.block) == BLOCK:
            mean = sum(loss / KEPT for loss in sorted(self.block)[:KEPT])
            self.means.add(Logged(entry.step, mean, grad_norm=0.0))
            self.block = []

    def at(self, step: float) -> Logged | None:
        """Gives the latest entry up to a step, with NaN for a 0 that stands for it."""
        place = bisect_right(self.log, step, key=attrgetter("step"))
        entry = self.log[place - 1] if place else None
        return entry._replace(loss=math.nan) if entry and entry.step in self.entries.hidden else entry

    def was_high_at(self, step: float) -> bool:
        """Whether the weights of a step may have to do with a spike, even one from which the run recovered."""
        lasting = self._lasting_in_the_means()
        if lasting and step >= lasting.suspect_step:
            return True
        place = bisect_right(self.entries.spikes, step, key=lambda spike: spike.suspect_step)
        if not place:
            return False
        spike = self.entries.spikes[place - 1]
        return spike.end is None or (step < spike.end and not spike.is_one_batch)

    def judge(self, before: float, step: float, path: str) -> Finding | None:
        """Judges the save of a step. `before` is the step of the save before it."""
        spike, lasting = self.entries.ongoing, self._lasting_in_the_means()
        severity = self._severity_of(spike) if spike and step >= spike.first.step else None
        if severity != "error" and lasting and step >= lasting.first.step:
            spike, severity = lasting, "error"
        if spike and severity:
            advice = None if severity == "error" else TOO_EARLY
            return LOSS_DIVERGED.finding(_describe(spike, self.unit), path, severity=severity, advice=advice)
        if past := self._worst_spike(before, step):
            problem = f"The loss spiked to {number(past.peak)} at {self.unit} {past.first.step:,}"
            problem += f", and had recovered by {self.unit} {past.end:,}"
            return LOSS_DIVERGED.finding(problem, path, severity="note", advice=RECOVERED)
        return None

    def _lasting_in_the_means(self) -> LossSpike | None:
        """Gives a lasting spike in the means of blocks. They lag, so it ends once the latest entry is back."""
        spike = self.means.ongoing
        if not spike or not self._stays(spike):
            return None
        return spike if max(entry.loss for entry in self.log[-IN_A_ROW:]) > self.means.usual.halfway else None

    def _worst_spike(self, before: float, step: float) -> LossSpike | None:
        spikes = self.entries.spikes
        low, high = (bisect_right(spikes, end, key=lambda spike: spike.first.step) for end in (before, step))
        notable = filter(self._is_worth_a_note, spikes[low:high])
        return max(notable, key=lambda spike: math.inf if math.isnan(spike.peak) else spike.peak, default=None)

    def _is_worth_a_note(self, spike: LossSpike) -> bool:
        return not spike.is_one_batch or not math.isfinite(spike.last.loss) or self._is_extreme(spike)

    def _severity_of(self, spike: LossSpike) -> Severity:
        if self._stays(spike) or not math.isfinite(spike.last.loss):
            return "error"
        if spike.is_one_batch:
            return "note"
        return "error" if self._is_extreme(spike) and not spike.good_entries else "warning"

    def _stays(self, spike: LossSpike) -> bool:
        """Whether it has lasted for the patience, or for 5% of a short run."""
        return spike.entries >= IN_A_ROW and spike.steps >= min(self.patience, max(spike.last.step / 20, SEVERAL_STEPS))

    def _is_extreme(self, spike: LossSpike) -> bool:
        if spike.is_nan:  # a 0 surely stands for NaN if the gradients agree, and the loss had been far from it
            return spike.last.grad_norm is not None and self.margin < spike.best < math.inf
        return spike.last.loss - spike.best > self.extreme * spike.rise


def _describe(spike: LossSpike, unit: str) -> str:
    first, last = spike.first, spike.last
    if spike.is_nan:
        since = "" if last is first else f" went wrong at {unit} {first.step:,}, and"
        hidden = "" if last.loss else ", for which the trainer logs 0"
        return f"The loss{since} is not finite at {unit} {last.step:,}{hidden}"
    rise = f"The loss rose from {number(spike.best)} to {number(first.loss)} at {unit} {first.step:,}"
    return rise if last is first else f"{rise}, and is {number(last.loss)} at {unit} {last.step:,}"
