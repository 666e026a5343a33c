"""The rule about the losses that a run has logged."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from statistics import median_high

from tensorcheck.records import Finding, Rule, Severity, Threshold
from tensorcheck.records.documents import Logged
from tensorcheck.rules.policy import Settings
from tensorcheck.words import number

TITLE = "The loss of a run"

FACTOR = Threshold("factor", 2, "how many times its best a loss must be to be far above it", least=1)
MARGIN = Threshold("margin", 0.5, "the least rise that counts, for losses near zero")
PATIENCE = Threshold(
    "patience", 50, "the steps for which it must stay there, or a twentieth of the run if that is less"
)
LOSS_DIVERGED = Rule(
    "loss-diverged",
    "error",
    "A logged loss that is not finite, or that stays far above its best and beyond its own noise. Every save from "
    "there on fails. A spike that recovers is a note. A rise at the end of the log that is too short to tell is a "
    "warning, or a note if it is one batch.",
    "Training diverged, though the weights may look calm. Go back to the last good checkpoint, and look at the "
    "learning rate and the data of the steps after it.",
    (FACTOR, MARGIN, PATIENCE),
)
RECOVERED = "Training went on from it, so there is nothing to do unless spikes become frequent."
TOO_EARLY = "It may yet be a spike. Until the log shows that, resume from an earlier checkpoint."

IN_A_ROW = 3  # entries that show where the loss stays
AVERAGED = 10  # steps in an entry, from which on it is more than one odd batch
YOUNG, WINDOW, MEMORY = 12, 25, 50  # entries: before a median is trusted; in a median; that show the noise
SURELY = 10  # times its best


@dataclass
class Spell:
    """A stretch of the log in which the loss was far above its best, or not finite."""

    best: float
    first: Logged  # with which the rise began
    tainted: int  # the earliest step whose weights may have caused it
    last: Logged
    peak: float = -math.inf
    entries: int = 0  # that were too high
    is_broken: bool = False  # the latest of those was not finite
    end: int | None = None  # the step at which it had recovered

    def covers(self, step: float) -> bool:
        return self.tainted <= step and (self.end is None or step < self.end)


class Curve:
    """Follows a log entry by entry, and finds its spells."""

    def __init__(self, settings: Settings) -> None:
        self.factor, self.margin, self.patience = map(settings.limit, (FACTOR, MARGIN, PATIENCE))
        self.clear()

    def clear(self) -> None:
        self.log: list[Logged] = []
        self.spells: list[Spell] = []
        self.usual: deque[float] = deque(maxlen=WINDOW)  # the latest losses outside spells
        self.zigzags: deque[float] = deque(maxlen=MEMORY)  # by how much each stood out from both its neighbours
        self.count = self.calm = 0  # usual entries in all, and those in a row since the last high one
        self.best, self.level = math.inf, math.inf
        self.nears_zero = False

    def add(self, entry: Logged) -> None:
        """An entry for a step that was logged before means that the run went back to it."""
        if self.log and entry.step <= self.log[-1].step:
            earlier = self.log[: bisect_left(self.log, entry.step, key=_step)]
            self.clear()
            for kept in earlier:
                self.add(kept)
        spell, is_broken = self.open_spell, self.is_broken(entry)
        if is_broken or entry.loss > self.level:
            spell, self.calm = spell or self.begin(entry, is_broken), 0
            spell.last, spell.is_broken, spell.entries = entry, is_broken, spell.entries + 1
            spell.peak = math.nan if is_broken else max(spell.peak, entry.loss)
        elif spell and entry.loss > self.halfway and self.calm + 1 < IN_A_ROW and not spell.is_broken:
            self.calm += 1
        else:
            if spell:
                spell.end = entry.step
                if spell.entries < IN_A_ROW and math.isfinite(spell.peak):  # so that it counts as noise
                    self.learn(self.level)
            self.learn(entry.loss)
        self.log.append(entry)

    @property
    def open_spell(self) -> Spell | None:
        return self.spells[-1] if self.spells and self.spells[-1].end is None else None

    @property
    def halfway(self) -> float:
        return (self.best + self.level) / 2

    def is_broken(self, entry: Logged) -> bool:
        """Trainer logs 0 for losses that are not finite. With loss scaling, a gradient's overflow alone is harmless."""
        if entry.loss or self.nears_zero:
            return not math.isfinite(entry.loss)
        return self.margin < self.best < math.inf if entry.grad_norm is None else not math.isfinite(entry.grad_norm)

    def begin(self, entry: Logged, is_broken: bool) -> Spell:
        """Looks back for the start. Trainer puts an average in place of the first losses that are not finite."""
        start, ended = len(self.log), (self.spells and self.spells[-1].end) or -1
        while start and (earlier := self.log[start - 1]).step > ended:
            if earlier.loss <= self.halfway and not (is_broken and not math.isfinite(earlier.grad_norm or 0)):
                break
            start -= 1
        first = self.log[start] if start < len(self.log) else entry
        before = self.log[start - 1].step if start else 0
        tainted = min(before + 1, first.step - 1)  # a step's loss comes of the weights of the step before
        self.spells.append(Spell(self.best, first, tainted, entry))
        return self.spells[-1]

    def learn(self, loss: float) -> None:
        """Takes in a usual loss, and sets the level above which the next is too high."""
        if len(self.usual) > 1:
            into, out = self.usual[-1] - self.usual[-2], loss - self.usual[-1]
            self.zigzags.append(min(abs(into), abs(out)) if into * out < 0 else 0)
        self.usual.append(loss)
        self.count += 1
        self.nears_zero |= loss < 1e-3
        latest, zigzags = list(self.usual), sorted(self.zigzags)
        if is_young := self.count <= YOUNG:
            self.best = max(latest[-(self.count // 2 + 2) :])
        else:
            self.best = min(self.best, median_high(latest[-(self.count // 2) :]))
        noise = zigzags[-1 if is_young else -2] if zigzags else 0
        rise = max((self.factor - 1) * abs(self.best), self.margin, 2 * noise)
        knows_little = self.count < IN_A_ROW or (is_young and self.nears_zero)
        self.level = self.best + (2 * rise if knows_little else rise)

    def at(self, step: float) -> Logged | None:
        """Gives the latest entry up to a step."""
        return self.log[place - 1] if (place := bisect_right(self.log, step, key=_step)) else None

    def spell_at(self, step: float) -> Spell | None:
        place = bisect_right(self.spells, step, key=lambda spell: spell.tainted)
        return self.spells[place - 1] if place and self.spells[place - 1].covers(step) else None

    def judge(self, before: float, step: float, path: str) -> Finding | None:
        """Judges the save of a step. `before` is the step of the save before it."""
        if (spell := self.open_spell) and step >= spell.first.step:
            severity = self.severity_of(spell)
            advice = None if severity == "error" else TOO_EARLY
            return LOSS_DIVERGED.finding(_told(spell), path, severity=severity, advice=advice)
        low, high = (bisect_right(self.spells, end, key=lambda spell: spell.first.step) for end in (before, step))
        if spikes := [spell for spell in self.spells[low:high] if self.was_a_spike(spell)]:
            worst = max(spikes, key=lambda spell: math.inf if math.isnan(spell.peak) else spell.peak)
            problem = (
                f"The loss spiked to {number(worst.peak)} at step {worst.first.step:,}, and was back by {worst.end:,}"
            )
            return LOSS_DIVERGED.finding(problem, path, severity="note", advice=RECOVERED)
        return None

    def was_a_spike(self, spell: Spell) -> bool:
        """One high batch is only noise."""
        return spell.end is not None and (math.isnan(spell.peak) or self.severity_of(spell) != "note")

    def severity_of(self, spell: Spell) -> Severity:
        steps = spell.last.step - spell.tainted + 1
        is_more_than_a_batch = spell.entries > 1 or steps >= AVERAGED
        is_guessed = spell.last.loss == 0 and spell.last.grad_norm is None
        stays = spell.entries >= IN_A_ROW and steps >= min(self.patience, spell.last.step / 20)
        is_extreme = spell.best > self.margin and spell.last.loss > SURELY * spell.best
        is_early = (
            steps < self.patience and self.patience > PATIENCE.default
        )  # a user who asks for more patience has it
        if (spell.is_broken and not is_guessed) or stays or (is_extreme and is_more_than_a_batch and not is_early):
            return "error"
        return "warning" if is_more_than_a_batch else "note"


def _step(entry: Logged) -> int:
    return entry.step


def _told(spell: Spell) -> str:
    first, last = spell.first, spell.last
    if spell.is_broken:
        hidden = "" if last.loss else ", for which the trainer logs 0"
        return f"The loss went wrong at step {first.step:,}, and at step {last.step:,} it is not finite{hidden}"
    rise = f"The loss rose from {number(spell.best)} to {number(first.loss)} at step {first.step:,}"
    return rise if last is first else f"{rise}, and is {number(last.loss)} at step {last.step:,}"
