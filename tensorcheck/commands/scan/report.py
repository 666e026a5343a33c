"""The last stage: from the checkpoints' reports, and what was not read, to the job's report."""

from collections.abc import Iterable

from tensorcheck.checkpoints.select import Selection
from tensorcheck.records import ONLY_HEADERS, CheckpointReport, NotChecked, ScanReport, Suppressed
from tensorcheck.records.columns import column_of
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.words import matcher


def report_of(
    checkpoints: Iterable[CheckpointReport],
    other_gaps: Iterable[NotChecked],
    policy: Policy,
    selection: Selection,
    values_read: bool,
    keeps_all: bool,
) -> ScanReport:
    """Sums up a job, which is incomplete if it looked at no tensor. `other_gaps` is read after the last checkpoint."""
    kept, gaps = list[CheckpointReport](), list[NotChecked]()
    suppressed: tuple[Suppressed, ...] = ()
    unmatched = [glob for scope in policy.scopes for glob in scope.globs]
    met = judged = 0
    for checkpoint in checkpoints:
        if keeps_all or (not kept and checkpoint.verdict == "fail"):
            kept.append(checkpoint)
        gaps += checkpoint.not_checked
        suppressed = add_up((*suppressed, *checkpoint.suppressed)) if checkpoint.suppressed else suppressed
        unmatched = [glob for glob in unmatched if not _has_a_match(checkpoint, glob)]
        met, judged = met + 1, judged + (not checkpoint.is_skipped)
    gaps += *other_gaps, *policy.not_applied
    if not judged and not any(gap.blocking for gap in gaps):
        nothing = "--skip-files leaves nothing to check" if selection.skip_files else "nothing to check was given"
        gaps.append(NotChecked(path=None, reason="no tensor could be checked" if met else nothing, blocking=True))
    if not values_read:
        gaps.append(ONLY_HEADERS)
    for glob in unmatched:
        reason = f"its settings for '{glob}', which matches no tensor"
        gaps.append(NotChecked(path=policy.path, reason=reason, blocking=False))
    return ScanReport(
        checkpoints=tuple(kept),
        files=tuple(file for checkpoint in kept for file in checkpoint.files),
        findings=tuple(finding for checkpoint in kept for finding in checkpoint.findings),
        not_checked=tuple(dict.fromkeys(gaps)),
        strict=policy.strict,
        suppressed=suppressed,
        values_read=values_read,
        policy=policy.path,
    )


def _has_a_match(checkpoint: CheckpointReport, glob: str) -> bool:
    return any(any(map(matcher(glob), column_of(file.tensors, "name"))) for file in checkpoint.files)
