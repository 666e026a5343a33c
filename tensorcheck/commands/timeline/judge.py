"""Judges each save in the light of the whole run, and finds the last that is safe to resume from."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tensorcheck.checkpoints.load import unless_read
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.history import History, HistoryEntry
from tensorcheck.commands.timeline.losses import LossFinder, TrainingLoss
from tensorcheck.commands.timeline.order import PlacedSave, in_order
from tensorcheck.commands.timeline.reading import UNREAD, SaveReader, SaveReading
from tensorcheck.commands.timeline.saves import SaveFiles
from tensorcheck.errors import TensorcheckError
from tensorcheck.paths import join
from tensorcheck.records import Cause, Finding, NotChecked, Report, Suppressed
from tensorcheck.records.comparisons import LossSource, Step, TimelineReport
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.growth import TENSORS_LOST
from tensorcheck.rules.losses import LOSS_DIVERGED, Curve
from tensorcheck.rules.moments import FLUSHED_MOMENTS
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.rules.resuming import SaveContents, incomplete_saves, lacking
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.rules.untrained import NOOP_ADAPTER, NOT_YET_TRAINED
from tensorcheck.storage.location import locate
from tensorcheck.words import listed

UNSOUND = {FLUSHED_MOMENTS.name: "its optimizer state was rounded to zero", TENSORS_LOST.name: "it has lost weights"}


class RunJudge:
    """Keeps the saves of a run. Add to `readings` in any order. Only new ones are compared, if they come last."""

    def __init__(self, policy: Policy, finder: LossFinder | None = None) -> None:
        self.policy, self.finder, self.reader = policy, finder, SaveReader()
        self.readings: list[SaveReading] = []
        self.curve = Curve(policy.everywhere)  # which a caller fills, for saves that hold no log
        self.history, self.is_sure = History(policy), True

    @classmethod
    def of_a_folder(cls, run: str, policy: Policy, loss: str | None, skip_files: Sequence[str]) -> "RunJudge":
        """Gives one that looks for the loss in the folder's logs."""
        location = locate(run)
        if not location.is_folder() and location.is_file():
            raise TensorcheckError(f"{location.path} is a file; name the folder that holds a run's checkpoints")
        return cls(policy, LossFinder(run, loss, policy.everywhere, skip_files))

    def read(self, saves: Sequence[SaveFiles], scanner: Scanner) -> list[SaveReading]:
        return self.reader.read(saves, scanner, self.readings)

    def verdicts(self) -> "Verdicts":
        saves = in_order(self.readings)
        is_sure, known = all(save.is_sure for save in saves), [entry.placed for entry in self.history.entries]
        if known != saves[: len(known)] or is_sure != self.is_sure:
            self.history, self.is_sure = History(self.policy), is_sure
        for save in saves[len(self.history.entries) :]:
            self.history.add(save, is_sure)
        return Verdicts(self.history, self._loss(saves))

    def _loss(self, saves: Sequence[PlacedSave]) -> TrainingLoss:
        """Takes the saves' own log, which is surely theirs, unless they have none or another is named."""
        if self.curve.log:
            return TrainingLoss(self.curve)
        own = self.history.curve
        if self.finder and (self.finder.name is not None or not own.log):
            return self.finder.find(saves)
        if not own.log:
            return TrainingLoss(own)
        path = join(next(save.reading.save.path for save in reversed(saves) if save.reading.log), TRAINER_STATE)
        return TrainingLoss(own, LossSource(name="loss", paths=(path,), unit="step", last=own.log[-1].step))


class Verdicts:
    """The verdict on each save of a history. `steps` has them in the order of its entries."""

    def __init__(self, history: History, loss: TrainingLoss) -> None:
        self.history, self.loss, self.curve, self.policy = history, loss, loss.curve, history.policy
        entries = history.entries
        readings = [entry.placed.reading for entry in entries]
        self.doubtful = [entry.placed.reading.save.name for entry in entries if not entry.placed.is_sure]
        self.suppressed: list[Suppressed] = []
        self.has_models = any(reading.models for reading in readings)
        self.fullest = max(readings, key=_fullness, default=None)  # shows what resuming takes
        self.tracks = next((set(entry.tracks) for entry in reversed(entries) if entry.placed.is_numbered), set())
        self.steps = dict(zip(readings, self._steps(), strict=True))

    def report(self, run: str, scanner: Scanner, gaps: Iterable[NotChecked]) -> TimelineReport:
        steps, entries = tuple(self.steps.values()), self.history.entries
        doubts = [*scanner.selection.gaps(), *self.loss.gaps]  # which may concern every save
        bad = [place for place, step in enumerate(steps) if step.verdict == "fail"]
        first = next((at for at in bad if entries[at].culprits or entries[at].placed.reading.culprits), None)
        return TimelineReport(
            run=run,
            steps=steps,
            last_good=None if any(gap.blocking for gap in doubts) else self._last_good(),
            first_bad=steps[bad[0]] if bad else None,
            went_first={} if first is None else self.history.went_first(first),
            went_first_in=None if first is None else steps[first],
            loss_source=self.loss.source,
            policy=self.policy.path,
            findings=tuple(finding for step in steps for finding in step.findings),
            not_checked=(*self._gaps(run), *unless_read(gaps, scanner.companions), *doubts, *self.policy.not_applied),
            strict=self.policy.strict,
            suppressed=add_up(self.suppressed),
            npu=scanner.reader.npu_report(),
        )

    def _gaps(self, run: str) -> Iterator[NotChecked]:
        yield from (gap for reading in self.steps for gap in reading.gaps)
        if self.doubtful:
            reason = (
                f"the order of the saves is ambiguous, so they were not compared: {listed(self.doubtful)} can be "
                "read in more than one way; put a running count in each name, as in step-1000"
            )
            yield NotChecked(path=run, reason=reason, blocking=True)

    def _last_good(self) -> Step | None:
        """Gives the first good save of the latest step that has one. A `best` without a step is a last resort."""
        good = [entry.placed for entry in self.history.entries if self.steps[entry.placed.reading].resumable]
        good = [placed for placed in good if not placed.is_of_any_time] or good
        if not good:
            return None
        latest = good[-1] if good[-1].key is None else next(placed for placed in good if placed.key == good[-1].key)
        return self.steps[latest.reading]

    def _steps(self) -> Iterator[Step]:
        entries, has_diverged = self.history.entries, False
        before, key_before = -1.0, None  # the previous save's place in the log, and among the saves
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
        """Gives a save's verdict. `found` is what only the whole run shows of it, and `at` its place in the log."""
        reading = entry.placed.reading
        own, suppressed = self.policy.judge(filter(None, found))
        self.suppressed += *reading.suppressed, *entry.suppressed, *suppressed
        findings = *_allowing_for_the_start(reading), *entry.findings, *own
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

    def _weightless(self, reading: SaveReading) -> Finding | None:
        """Finds a save that has only training state. Such state without a step may be shared by all saves."""
        is_state = not reading.models and all(part.is_state for part in reading.save.parts)
        if self.has_models and is_state and reading.is_clean and (reading.save.place or reading.has_optimizer):
            return MISSING_WEIGHTS.finding("This save has training state, and no weights", reading.save.path)
        return None

    def _caveats(self, entry: HistoryEntry, findings: Iterable[Finding], step: float | None) -> Iterator[str]:
        """Says why a save that passed is not safe to resume from."""
        reading, fullest = entry.placed.reading, self.fullest
        assert fullest
        if reading.is_gone:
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

    def _minds_the_loss(self, reading: SaveReading) -> bool:
        """Whether the policy leaves the rule on for this save."""
        return bool(self.policy.judge([LOSS_DIVERGED.finding("", reading.save.path)])[0])


def _allowing_for_the_start(reading: SaveReading) -> Iterator[Finding]:
    """Gives a save's own findings. The first step of a warm-up has no learning rate, so it trains no adapter."""
    is_at_the_start = reading.recorded is not None and reading.recorded.step <= 1
    for finding in reading.findings:
        yield finding.excused(NOT_YET_TRAINED if is_at_the_start and finding.rule == NOOP_ADAPTER.name else None)


def _step_in_the_log(placed: PlacedSave, unit: str) -> float | None:
    """Gives a save's place in the log, if that is known. A final model comes after all of it."""
    if placed.key is None:
        return None if placed.is_of_any_time else math.inf
    return placed.step if placed.unit == unit else None


def _fullness(reading: SaveReading) -> tuple[bool, bool, int]:
    return reading.has_optimizer, reading.has_moments, len(reading.save.state)


def _lacks_to_resume(reading: SaveReading, fullest: SaveReading) -> list[str]:
    """Names the scheduler's and trainer's files that it lacks. Other state may differ from save to save."""
    needed = {kind: names[:1] for kind, names in fullest.save.state.items() if kind == TRAINER_STATE or "sched" in kind}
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
    """Whether a file that resuming needs is cut short. A tokenizer is not one."""
    return finding.cause is Cause.CUT_SHORT and (finding.rule != BAD_CONFIG.name or finding.path in documents)


def _l2(reading: SaveReading) -> float | None:
    norms: Sequence[float] = [norm for model in reading.models for norm in model.norms]
    return math.hypot(*norms) if norms and UNREAD not in norms else None
