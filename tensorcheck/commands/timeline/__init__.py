"""A run's checkpoints in the order of their steps, where it went wrong, and which to resume from."""

from collections.abc import Sequence

from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.follower import Follower
from tensorcheck.commands.timeline.judge import RunJudge
from tensorcheck.commands.timeline.reading import recorded_by
from tensorcheck.commands.timeline.saves import SaveFiles, find_saves
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import TimelineReport
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.storage.location import locate

__all__ = ["Follower", "timeline"]


def timeline(run: str, scanner: Scanner, loss: str | None = None) -> TimelineReport:
    judge = RunJudge.of_a_folder(run, scanner.policy, loss, scanner.selection.skip_files)
    folder, gaps = locate(run).path, list[NotChecked]()
    saves = find_saves(run, gaps)
    if not _has_steps(saves) and any(save.location.exists() for save in saves):
        raise TensorcheckError(
            f"no checkpoint in {folder} has a step in its name; `tensorcheck scan` checks any folder"
        )
    judge.readings += judge.read(saves, scanner)
    return judge.verdicts().report(folder, scanner, gaps)


def _has_steps(saves: Sequence[SaveFiles]) -> bool:
    if any(save.place or TRAINER_STATE in save.state for save in saves):
        return True
    return any(map(recorded_by, load((part.group for save in saves for part in save.parts), Selection())))
