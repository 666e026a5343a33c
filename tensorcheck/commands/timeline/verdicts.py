"""Judges each save in the light of the whole run, and finds the last that is safe to resume from."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tensorcheck.checkpoints.names.steps import moment_of
from tensorcheck.commands.timeline.history import Entry, History
from tensorcheck.commands.timeline.reading import UNREAD, Reading
from tensorcheck.records import Finding, NotChecked, Report, Suppressed
from tensorcheck.records.comparisons import Step
from tensorcheck.rules.catalog import DAMAGE_RULES
from tensorcheck.rules.growth import TENSORS_LOST
from tensorcheck.rules.losses import LOSS_DIVERGED, Curve
from tensorcheck.rules.moments import FLUSHED_MOMENTS
from tensorcheck.rules.resuming import CLOSING_FILE, Inventory, incomplete_saves, lacking
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.rules.structure import TRUNCATED
from tensorcheck.words import listed

UNSOUND = {FLUSHED_MOMENTS.name: "its optimizer state is flushed", TENSORS_LOST.name: "it has lost weights"}


class Verdicts:
    """`steps` has one for each entry of the history. `gone` are the saves that have since been deleted or replaced."""

    def __init__(self, history: History, curve: Curve, gone: Container[Reading]) -> None:
        self.history, self.curve, self.gone, self.policy = history, curve, gone, history.policy
        entries = history.entries
        self.readings = [entry.placed.reading for entry in entries]
        self.doubtful = [entry.placed.reading.save.name for entry in entries if not entry.placed.is_sure]
        self.suppressed: list[Suppressed] = []
        self.has_models = any(reading.models for reading in self.readings)
        self.fullest = max(self.readings, key=_fullness, default=None)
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
        """Of the saves of one step, it takes the first. It takes a `best` without a step only for want of others."""
        good = [
            (entry.placed, step) for entry, step in zip(self.history.entries, self.steps, strict=True) if step.resumable
        ]
        good = [pair for pair in good if not _is_of_any_time(pair[0].key, pair[0].reading)] or good
        key = good[-1][0].key if good else None
        return next((step for placed, step in (good if key else good[-1:]) if placed.key == key), None)

    def _steps(self) -> Iterator[Step]:
        entries, has_diverged, before, key = self.history.entries, False, -1.0, None
        inventories = [_inventory(entry, not self.doubtful) for entry in entries]
        for entry, incomplete in zip(entries, incomplete_saves(inventories), strict=True):
            placed, reading = entry.placed, entry.placed.reading
            step = self._step_in_the_log(entry)
            loss = None if step is None else self.curve.judge(before, step, reading.save.path)
            own, suppressed = self.policy.judge(filter(None, (self._weightless(reading), incomplete, loss)))
            self.suppressed += *reading.suppressed, *entry.suppressed, *suppressed
            findings = *reading.findings, *entry.findings, *own
            outcome = Report(findings=findings, not_checked=tuple(reading.gaps), strict=self.policy.strict)
            failures = {finding.rule for finding in findings if outcome.fails_on(finding)}
            verdict = "fail" if failures else outcome.verdict
            judged = Step(path=reading.save.path, step=placed.step, verdict=verdict, l2=_l2(reading), findings=findings)
            if step is not None and step < math.inf and (logged := self.curve.at(step)):
                judged = replace(
                    judged, loss=logged.loss, grad_norm=logged.grad_norm, learning_rate=logged.learning_rate
                )
            if verdict == "pass":
                caveat = "it follows a divergence" if has_diverged else next(self._caveats(entry, findings, step), None)
                judged = replace(judged, caveat=caveat)
            has_diverged |= placed.key not in (None, key) and not failures <= DAMAGE_RULES  # unless it is an export
            before, key = before if step is None else step, placed.key
            yield judged

    def _step_in_the_log(self, entry: Entry) -> float | None:
        placed = entry.placed
        if placed.key is None:
            return None if _is_of_any_time(placed.key, placed.reading) else math.inf
        return placed.step if placed.counts_steps else None

    def _weightless(self, reading: Reading) -> Finding | None:
        """Training state that lies by itself without a step may be shared by all saves."""
        is_state = not reading.models and all(part.is_state for part in reading.save.parts)
        if self.has_models and is_state and reading.is_clean and (reading.save.place or reading.has_optimizer):
            return MISSING_WEIGHTS.finding("This save has the state of its training, and no weights", reading.save.path)
        return None

    def _caveats(self, entry: Entry, findings: Iterable[Finding], step: float | None) -> Iterator[str]:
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
        if _fullness(reading)[:2] < _fullness(fullest)[:2] or (has_scheduler and not reading.has_optimizer):
            yield "it has no optimizer state"
        if reading.save.folder and fullest.save.folder and (lost := _lacks_to_resume(reading, fullest)):
            yield f"it lacks {listed(lost)}"
        if self.has_models and (
            not entry.tracks or (not entry.placed.is_numbered and not self.tracks <= set(entry.tracks))
        ):
            yield "it lacks the run's weights"

    def _minds_the_loss(self, reading: Reading) -> bool:
        return bool(self.policy.judge([LOSS_DIVERGED.finding("", reading.save.path)])[0])


def _is_of_any_time(key: object, reading: Reading) -> bool:
    return key is None and moment_of(reading.save.name) == "best"


def _fullness(reading: Reading) -> tuple[bool, bool, int]:
    return reading.has_optimizer, reading.has_moments, len(reading.save.state)


def _lacks_to_resume(reading: Reading, fullest: Reading) -> list[str]:
    """The number of ranks may have changed, and so may the files that a run keeps for itself."""
    needed = {kind: names[:1] for kind, names in fullest.save.state.items() if kind == CLOSING_FILE or "sched" in kind}
    return lacking(reading.save.state, needed)


def _inventory(entry: Entry, is_in_order: bool) -> Inventory:
    save, findings = entry.placed.reading.save, entry.placed.reading.findings
    cut = [finding.path for finding in findings if finding.path and _is_cut(finding, save.documents)]
    return Inventory(
        path=save.path,
        moment=entry.placed.key if entry.placed.is_numbered and is_in_order else None,
        models={track.role: [model.file] for track, model in entry.models},
        state=save.state,
        cut=[save.name_of(path) for path in dict.fromkeys(cut)] if entry.placed.key is not None else (),
        is_temporary=save.is_temporary,
        is_a_trainers=save.is_a_trainers,
    )


def _is_cut(finding: Finding, documents: Container[str]) -> bool:
    is_cut_json = finding.path in documents and "is not valid JSON" in finding.problem
    return finding.rule == TRUNCATED.name or is_cut_json or "an empty file" in finding.problem


def _l2(reading: Reading) -> float | None:
    norms: Sequence[float] = [norm for model in reading.models for norm in model.norms]
    return math.hypot(*norms) if norms and UNREAD not in norms else None
