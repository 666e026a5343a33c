"""Judges each save in the light of the whole run, and finds the last that is safe to resume from."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tensorcheck.commands.timeline.history import History, HistoryEntry
from tensorcheck.commands.timeline.order import Placed
from tensorcheck.commands.timeline.reading import UNREAD, Reading
from tensorcheck.records import Cause, Finding, NotChecked, Report, Suppressed
from tensorcheck.records.comparisons import Step
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.growth import TENSORS_LOST
from tensorcheck.rules.losses import LOSS_DIVERGED, Curve
from tensorcheck.rules.moments import FLUSHED_MOMENTS
from tensorcheck.rules.resuming import CLOSING_FILE, SaveContents, incomplete_saves, lacking
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.words import listed

UNSOUND = {FLUSHED_MOMENTS.name: "its optimizer state was rounded to zero", TENSORS_LOST.name: "it has lost weights"}


class Verdicts:
    """`steps` has one for each entry of the history. `gone` are the saves that have since been deleted or replaced."""

    def __init__(self, history: History, curve: Curve, gone: Container[Reading]) -> None:
        self.history, self.curve, self.gone, self.policy = history, curve, gone, history.policy
        entries = history.entries
        self.readings = [entry.placed.reading for entry in entries]
        self.doubtful = [entry.placed.reading.save.name for entry in entries if not entry.placed.is_sure]
        self.suppressed: list[Suppressed] = []
        self.has_models = any(reading.models for reading in self.readings)
        self.fullest = max(self.readings, key=_fullness, default=None)  # shows what resuming takes
        self.tracks = next((set(entry.tracks) for entry in reversed(entries) if entry.placed.is_numbered), set())
        self.steps = list(self._steps())

    def gaps(self, run: str) -> Iterator[NotChecked]:
        yield from (gap for reading in self.readings for gap in reading.gaps)
        if self.doubtful:
            reason = (
                f"the order of the saves is ambiguous, so they were not compared: {listed(self.doubtful)} can be "
                "read in more than one way; put a running count in each name, as in step-1000"
            )
            yield NotChecked(path=run, reason=reason, blocking=True)

    @property
    def last_good(self) -> Step | None:
        """Of the saves of one step it takes the first. A `best` without a step may be old, so it is a last resort."""
        saves = zip((entry.placed for entry in self.history.entries), self.steps, strict=True)
        good = [(placed, step) for placed, step in saves if step.resumable]
        good = [(placed, step) for placed, step in good if not placed.is_of_any_time] or good
        if not good:
            return None
        latest, step = good[-1]
        return step if latest.key is None else next(step for placed, step in good if placed.key == latest.key)

    def _steps(self) -> Iterator[Step]:
        entries, has_diverged, before, key_before = self.history.entries, False, -1.0, None
        inventories = [_inventory(entry, not self.doubtful) for entry in entries]
        for entry, incomplete in zip(entries, incomplete_saves(inventories), strict=True):
            placed, at = entry.placed, _step_in_the_log(entry.placed, self.curve.unit)
            loss = None if at is None else self.curve.judge(before, at, placed.reading.save.path)
            step = self._judged(entry, at, (self._weightless(placed.reading), incomplete, loss))
            if step.verdict == "pass":
                caveats = ["it follows a divergence"] if has_diverged else self._caveats(entry, step.findings, at)
                step = replace(step, caveat=next(iter(caveats), None))
            failures = {finding.rule for finding in step.findings if self.policy.fails_on(finding)}
            is_an_export = placed.key in (None, key_before)
            has_diverged |= not is_an_export and not all(POLICY_RULES[rule].is_damage for rule in failures)
            before, key_before = before if at is None else at, placed.key
            yield step

    def _judged(self, entry: HistoryEntry, at: float | None, found: Iterable[Finding | None]) -> Step:
        """`found` is what only the whole run shows of this save. `at` is its place in the log."""
        reading = entry.placed.reading
        own, suppressed = self.policy.judge(filter(None, found))
        self.suppressed += *reading.suppressed, *entry.suppressed, *suppressed
        findings = *reading.findings, *entry.findings, *own
        outcome = Report(findings=findings, not_checked=tuple(reading.gaps), strict=self.policy.strict)
        logged = None if at is None or at == math.inf else self.curve.at(at)
        return Step(
            path=reading.save.path,
            step=entry.placed.step,
            verdict=outcome.verdict,
            l2=_l2(reading),
            findings=findings,
            loss=logged.loss if logged else None,
            grad_norm=logged.grad_norm if logged else None,
            learning_rate=logged.learning_rate if logged else None,
        )

    def _weightless(self, reading: Reading) -> Finding | None:
        """Training state that lies by itself without a step may be shared by all saves."""
        is_state = not reading.models and all(part.is_state for part in reading.save.parts)
        if self.has_models and is_state and reading.is_clean and (reading.save.place or reading.has_optimizer):
            return MISSING_WEIGHTS.finding("This save has training state, and no weights", reading.save.path)
        return None

    def _caveats(self, entry: HistoryEntry, findings: Iterable[Finding], step: float | None) -> Iterator[str]:
        """Says why a save that passed is not safe to resume from."""
        reading, fullest = entry.placed.reading, self.fullest
        assert fullest
        if reading in self.gone:
            yield "it has been deleted or replaced"
        if self.doubtful:
            yield "the order is ambiguous"
        yield from (UNSOUND[finding.rule] for finding in findings if finding.rule in UNSOUND)
        if step is not None and self.curve.was_high_at(step) and self._minds_the_loss(reading):
            yield "the loss was high"
        has_scheduler = any("scheduler" in kind for kind in reading.save.state)
        has_less = (reading.has_optimizer, reading.has_moments) < (fullest.has_optimizer, fullest.has_moments)
        if has_less or (has_scheduler and not reading.has_optimizer):
            yield "it has no optimizer state"
        if reading.save.folder and fullest.save.folder and (lost := _lacks_to_resume(reading, fullest)):
            yield f"it lacks {listed(lost)}"
        is_of_other_models = not entry.placed.is_numbered and not self.tracks <= set(entry.tracks)
        if self.has_models and (not entry.tracks or is_of_other_models):
            yield "it lacks weights that the other saves have"

    def _minds_the_loss(self, reading: Reading) -> bool:
        """Whether the policy leaves the rule on for this save."""
        return bool(self.policy.judge([LOSS_DIVERGED.finding("", reading.save.path)])[0])


def _step_in_the_log(placed: Placed, unit: str) -> float | None:
    """A final model comes after all of the log."""
    if placed.key is None:
        return None if placed.is_of_any_time else math.inf
    is_in_that_unit = placed.counts_steps if unit == "step" else placed.counts_epochs
    return placed.step if is_in_that_unit else None


def _fullness(reading: Reading) -> tuple[bool, bool, int]:
    return reading.has_optimizer, reading.has_moments, len(reading.save.state)


def _lacks_to_resume(reading: Reading, fullest: Reading) -> list[str]:
    """The number of ranks may have changed, and so may the files that a run keeps for itself."""
    needed = {kind: names[:1] for kind, names in fullest.save.state.items() if kind == CLOSING_FILE or "sched" in kind}
    return lacking(reading.save.state, needed)


def _inventory(entry: HistoryEntry, is_in_order: bool) -> SaveContents:
    save, findings = entry.placed.reading.save, entry.placed.reading.findings
    cut = [finding.path for finding in findings if finding.path and _is_cut(finding, save.documents)]
    return SaveContents(
        path=save.path,
        moment=entry.placed.key if entry.placed.is_numbered and is_in_order else None,
        models={track.role: [model.file] for track, model in entry.models},
        state=save.state,
        cut=[save.name_of(path) for path in dict.fromkeys(cut)] if entry.placed.key is not None else (),
        is_temporary=save.is_temporary,
        is_a_trainers=save.is_a_trainers,
    )


def _is_cut(finding: Finding, documents: Container[str]) -> bool:
    """A tokenizer that is cut does not keep a run from resuming."""
    return finding.cause is Cause.CUT_SHORT and (finding.rule != BAD_CONFIG.name or finding.path in documents)


def _l2(reading: Reading) -> float | None:
    norms: Sequence[float] = [norm for model in reading.models for norm in model.norms]
    return math.hypot(*norms) if norms and UNREAD not in norms else None
