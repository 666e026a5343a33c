"""From the saves that have been read to a report."""

from collections.abc import Iterable, Sequence

from tensorcheck.checkpoints.documents.files import TRAINER_STATE
from tensorcheck.checkpoints.load import unless_read
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.history import History
from tensorcheck.commands.timeline.losses import Loss, LossFinder
from tensorcheck.commands.timeline.order import Placed, in_order
from tensorcheck.commands.timeline.reading import Reading, SaveReader
from tensorcheck.commands.timeline.saves import SaveFiles
from tensorcheck.commands.timeline.verdicts import Verdicts
from tensorcheck.paths import join
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import LossSource, TimelineReport
from tensorcheck.rules.losses import Curve
from tensorcheck.rules.policy import Policy, add_up


class Judge:
    """Add to `readings` in any order. A report compares only those that are new, if they come after the others."""

    def __init__(self, run: str, policy: Policy, finder: LossFinder | None = None) -> None:
        self.run, self.policy, self.finder, self.reader = run, policy, finder, SaveReader()
        self.readings: list[Reading] = []
        self.gone: set[Reading] = set()  # deleted or replaced since
        self.curve = Curve(policy.everywhere)  # which a caller fills, for saves that hold no log
        self.history, self.is_sure = History(policy), True

    def read(self, saves: Sequence[SaveFiles], scanner: Scanner) -> list[Reading]:
        return self.reader.read(saves, scanner, self.readings)

    def report(self, scanner: Scanner, gaps: Iterable[NotChecked]) -> TimelineReport:
        saves = in_order(self.readings)
        is_sure, known = all(save.is_sure for save in saves), [entry.placed for entry in self.history.entries]
        if known != saves[: len(known)] or is_sure != self.is_sure:
            self.history, self.is_sure = History(self.policy), is_sure
        history = self.history
        for save in saves[len(history.entries) :]:
            history.add(save, is_sure)
        loss = self._loss(saves)
        verdicts = Verdicts(history, loss.curve or Curve(self.policy.everywhere), self.gone)
        doubts = [*scanner.selection.gaps(), *loss.gaps]  # which may concern every save
        bad = [place for place, step in enumerate(verdicts.steps) if step.verdict == "fail"]
        first = next((place for place in bad if history.entries[place].has_culprits), None)
        return TimelineReport(
            run=self.run,
            steps=tuple(verdicts.steps),
            last_good=None if any(gap.blocking for gap in doubts) else verdicts.last_good,
            first_bad=verdicts.steps[bad[0]] if bad else None,
            went_first={} if first is None else history.went_first(first),
            went_first_in=None if first is None else verdicts.steps[first],
            loss_source=loss.source,
            policy=self.policy.path,
            findings=tuple(finding for step in verdicts.steps for finding in step.findings),
            not_checked=(
                *verdicts.gaps(self.run),
                *unless_read(gaps, scanner.companions),
                *doubts,
                *self.policy.not_applied,
            ),
            strict=self.policy.strict,
            suppressed=add_up(verdicts.suppressed),
            npu=scanner.reader.npu_report(),
        )

    def _loss(self, saves: Sequence[Placed]) -> Loss:
        """The saves' own log is surely theirs, so others are looked for only if they have none or one is named."""
        if self.curve.log:
            return Loss(self.curve)
        own = self.history.curve
        if self.finder and (self.finder.name is not None or not own.log):
            return self.finder.find(saves)
        if not own.log:
            return Loss()
        last = next(save.reading.save.path for save in reversed(saves) if save.reading.log)
        return Loss(
            own, LossSource(name="loss", paths=(join(last, TRAINER_STATE),), unit="step", last=own.log[-1].step)
        )
