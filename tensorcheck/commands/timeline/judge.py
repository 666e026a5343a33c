"""From the saves that have been read to a report."""

from collections.abc import Iterable, Sequence

from tensorcheck.checkpoints.load import unless_read
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.history import History
from tensorcheck.commands.timeline.order import in_order
from tensorcheck.commands.timeline.reading import Reading, SaveReader
from tensorcheck.commands.timeline.saves import SaveFiles
from tensorcheck.commands.timeline.verdicts import Verdicts
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import TimelineReport
from tensorcheck.rules.losses import Curve
from tensorcheck.rules.policy import Policy, add_up


class Judge:
    """Add to `readings` in any order. A report compares only those that are new, if they come after the others."""

    def __init__(self, run: str, policy: Policy) -> None:
        self.run, self.policy, self.reader = run, policy, SaveReader()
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
        verdicts = Verdicts(history, self.curve if self.curve.log else history.curve, self.gone)
        unselected = list(scanner.selection.gaps())  # a glob that matches nothing leaves every save in doubt
        bad = next((place for place, step in enumerate(verdicts.steps) if step.verdict == "fail"), None)
        return TimelineReport(
            run=self.run,
            steps=tuple(verdicts.steps),
            last_good=None if any(gap.blocking for gap in unselected) else verdicts.last_good,
            first_bad=None if bad is None else verdicts.steps[bad],
            went_first={} if bad is None else history.went_first(bad),
            policy=self.policy.path,
            findings=tuple(finding for step in verdicts.steps for finding in step.findings),
            not_checked=(
                *verdicts.gaps(self.run),
                *unless_read(gaps, scanner.companions),
                *unselected,
                *self.policy.not_applied,
            ),
            strict=self.policy.strict,
            suppressed=add_up(verdicts.suppressed),
            npu=scanner.reader.npu_report(),
        )
