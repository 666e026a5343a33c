"""The rule about the losses that a run has logged."""

import math
from bisect import bisect_left, bisect_right

from tensorcheck.records import Finding, Rule, Severity, Threshold
from tensorcheck.records.documents import Logged
from tensorcheck.rules.policy import Settings
from tensorcheck.rules.spells import IN_A_ROW, SEVERAL, Spell, SpellFinder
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


class Curve:
    """A run's log. It is searched entry by entry, and in the means of blocks, which show a rise that noise hides."""

    def __init__(self, settings: Settings) -> None:
        self.factor, self.margin, self.patience, self.extreme = map(settings.limit, (FACTOR, MARGIN, PATIENCE, EXTREME))
        self._clear()

    def _clear(self) -> None:
        self.entries, self.means = SpellFinder(self.factor, self.margin), SpellFinder(self.factor, self.margin)
        self.block: list[float] = []

    @property
    def log(self) -> list[Logged]:
        return self.entries.log

    def add(self, entry: Logged) -> None:
        """An entry for a step that was logged before means that the run went back to it."""
        if self.log and entry.step <= self.log[-1].step:
            earlier = self.log[: bisect_left(self.log, entry.step, key=_step)]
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
        """Gives the latest entry up to a step."""
        place = bisect_right(self.log, step, key=_step)
        return self.log[place - 1] if place else None

    def was_high_at(self, step: float) -> bool:
        """Whether the weights of a step may have to do with a spell, even one from which the run recovered."""
        if (lasting := self._lasting_in_the_means()) and step >= lasting.tainted:
            return True
        place = bisect_right(self.entries.spells, step, key=lambda spell: spell.tainted)
        if not place:
            return False
        spell = self.entries.spells[place - 1]
        return spell.end is None or (step < spell.end and not spell.is_one_batch)

    def judge(self, before: float, step: float, path: str) -> Finding | None:
        """Judges the save of a step. `before` is the step of the save before it."""
        spell, lasting = self.entries.ongoing, self._lasting_in_the_means()
        severity = self._severity_of(spell) if spell and step >= spell.first.step else None
        if severity != "error" and lasting and step >= lasting.first.step:
            spell, severity = lasting, "error"
        if spell and severity:
            advice = None if severity == "error" else TOO_EARLY
            return LOSS_DIVERGED.finding(_told(spell), path, severity=severity, advice=advice)
        if spike := self._worst_spike(before, step):
            problem = f"The loss spiked to {number(spike.peak)} at step {spike.first.step:,}"
            problem += f", and had recovered by step {spike.end:,}"
            return LOSS_DIVERGED.finding(problem, path, severity="note", advice=RECOVERED)
        return None

    def _lasting_in_the_means(self) -> Spell | None:
        """The means lag, so they do not count once the latest entry is back."""
        spell = self.means.ongoing
        if not spell or not self._stays(spell):
            return None
        return spell if max(entry.loss for entry in self.log[-IN_A_ROW:]) > self.means.usual.halfway else None

    def _worst_spike(self, before: float, step: float) -> Spell | None:
        spells = self.entries.spells
        low, high = (bisect_right(spells, end, key=lambda spell: spell.first.step) for end in (before, step))
        spikes = filter(self._is_worth_a_note, spells[low:high])
        return max(spikes, key=lambda spell: math.inf if math.isnan(spell.peak) else spell.peak, default=None)

    def _is_worth_a_note(self, spell: Spell) -> bool:
        return not spell.is_one_batch or not math.isfinite(spell.last.loss) or self._is_extreme(spell)

    def _severity_of(self, spell: Spell) -> Severity:
        if self._stays(spell) or not math.isfinite(spell.last.loss):
            return "error"
        if spell.is_one_batch:
            return "note"
        return "error" if self._is_extreme(spell) and not spell.calm else "warning"

    def _stays(self, spell: Spell) -> bool:
        return spell.entries >= IN_A_ROW and spell.steps >= min(self.patience, max(spell.last.step / 20, SEVERAL))

    def _is_extreme(self, spell: Spell) -> bool:
        if spell.is_nan:  # a 0 surely stands for NaN if the gradients agree, and the loss had been far from it
            return spell.last.grad_norm is not None and self.margin < spell.best < math.inf
        return spell.last.loss - spell.best > self.extreme * spell.rise


def _step(entry: Logged) -> int:
    return entry.step


def _told(spell: Spell) -> str:
    first, last = spell.first, spell.last
    if spell.is_nan:
        since = "" if last is first else f" went wrong at step {first.step:,}, and"
        hidden = "" if last.loss else ", for which the trainer logs 0"
        return f"The loss{since} is not finite at step {last.step:,}{hidden}"
    rise = f"The loss rose from {number(spell.best)} to {number(first.loss)} at step {first.step:,}"
    return rise if last is first else f"{rise}, and is {number(last.loss)} at step {last.step:,}"
