"""Applies the rules and the policy to one checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.description import describe
from tensorcheck.checkpoints.group import Role
from tensorcheck.encodings.folding import Use
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.records import CheckpointReport, FileReport, Finding, Measurement, NotChecked, TensorReport
from tensorcheck.records.columns import ByName, Columns, Joined
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.rules.catalog import (
    COPY_RULES,
    DATA_RULES,
    STATE_RULES,
    each_checkpoint,
    each_codes,
    each_tensor,
    watchers,
)
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.sheets import Measurements, Sheet, rows_where
from tensorcheck.rules.subjects import CheckpointContext, TensorContext, Values

RULES = {Role.COPY: COPY_RULES, Role.STATE: STATE_RULES, Role.DATA: DATA_RULES}  # weights have them all
CONSEQUENCES = "nan", "inf", "huge-value", "constant-matrix", "dead-rows"


class RuleRunner:
    """For each file, call `take` with its measurements, and then `record` or `discard`. At the end call `conclude`."""

    def __init__(self, checkpoint: Checkpoint, policy: Policy) -> None:
        self.checkpoint = checkpoint
        self.policy = policy if checkpoint.role is Role.WEIGHTS else replace(policy, required=())
        self.watchers = [watcher(policy) for watcher in watchers if watcher.is_on(policy)]
        self.findings = list(checkpoint.findings)
        self.compared: list[str] = []  # by others than the rules
        self.files: list[FileReport] = []
        self.selected: list[Tensor] = []
        self.statistics = ByName()
        self._fresh: dict[str, TensorReport] = {}  # read, and not yet recorded
        self._decoded: dict[str, TensorReport] = {}  # the same, of the weights that are made of siblings
        self._columns: dict[Tensor, Columns] = {}  # the same, of each sheet by its first tensor
        self._pending: list[Finding] = []

    def take(self, measurements: Iterable[Measurements], values: Values, path: str | None) -> None:
        """Rules run as each tensor is finished, so that its row norms need not be kept."""
        siblings, settings, uses = self.checkpoint.tensors, self.policy.settings, self.checkpoint.folding.uses
        try:
            for some in measurements:
                for tensor, measured in self._suspects(some) if isinstance(some, Sheet) else some:
                    is_folded = isinstance(tensor.encoding, Matrix)
                    use, found = None if is_folded else uses.get(tensor.name), measured.statistics
                    self._check(
                        TensorContext(tensor, found, measured, path, settings(tensor.name), values, siblings, use)
                    )
                    if not isinstance(some, Sheet):
                        (self._decoded if is_folded else self._fresh)[tensor.name] = found
        finally:
            endings = [watcher.end_file() for watcher in self.watchers]
        self._pending += chain.from_iterable(endings)

    def _check(self, subject: TensorContext) -> None:
        for check in each_codes if subject.is_codes else each_tensor:
            if finding := check(subject):
                self._pending.append(finding)
        for watcher in self.watchers:
            self._pending += watcher.see(subject)

    def _suspects(self, sheet: Sheet) -> Iterable[tuple[Tensor, Measurement]]:
        """Keeps a sheet's columns, and gives the rows that a rule asks for, or that the screens cannot speak for."""
        self._columns[sheet.tensors[0]] = sheet.found
        rows = set(each_tensor.suspects(sheet, self.policy.everywhere))
        rows.update(row for watcher in self.watchers for row in watcher.skim(sheet))
        rows.update(row for scope in self.policy.scopes for row in rows_where(map(scope.covers, sheet.names)))
        if uses := self.checkpoint.folding.uses:
            rows.update(rows_where(map(uses.__contains__, sheet.names)))
        return map(sheet.measurement, sorted(rows))

    def reject(self, mismatches: Sequence[Finding]) -> None:
        """Adds the findings of checksums. What a damaged stream unpacks to is not the file's, so it is not judged."""
        names = {
            finding.tensor for finding in mismatches if _is_packed(self.checkpoint.tensors.get(finding.tensor or ""))
        }
        self._fresh = {name: found for name, found in self._fresh.items() if name not in names}
        self._pending = [*mismatches, *(finding for finding in self._pending if finding.tensor not in names)]

    def record(self, path: str | None, size: int, selected: Sequence[Tensor], cached: bool = False) -> None:
        """Takes in what was read since the last call, in the order of `selected`."""
        weights = self.checkpoint.folding.weights
        reports = self._reports(selected)
        folded = [weights[tensor.name] for tensor in selected if tensor.name in weights] if weights else []
        decoded = tuple(_as_stored(weight, self._decoded.get(weight.name)) for weight in folded)
        self.files.append(FileReport(path=path, bytes=size, tensors=reports, cached=cached, decoded=decoded))
        self.selected += selected
        self.statistics.records |= self._fresh
        self.statistics.columns += self._columns.values()
        if self._pending:
            places = {weights[t.name].name: place for place, t in enumerate(selected) if t.name in weights}
            places |= {tensor.name: place for place, tensor in enumerate(selected)}
            in_order = sorted(self._pending, key=lambda finding: places[finding.tensor or ""])
            self.findings += (_in_its_file(finding, selected[places[finding.tensor or ""]]) for finding in in_order)
        self._fresh, self._decoded, self._columns, self._pending = {}, {}, {}, []

    def _reports(self, selected: Sequence[Tensor]) -> Sequence[TensorReport]:
        """The tensors of a sheet must follow each other in `selected`."""
        parts: list[Sequence[TensorReport]] = []
        place = 0
        while place < len(selected):
            tensor = selected[place]
            parts.append(self._columns.get(tensor) or [_as_stored(tensor, self._fresh.get(tensor.name))])
            place += len(parts[-1])
        return Joined(parts) if self._columns else tuple(chain.from_iterable(parts))

    def discard(self, gap: NotChecked) -> None:
        """Forgets what was read of a file that then failed or changed."""
        self._fresh, self._decoded, self._columns, self._pending = {}, {}, {}, []
        self.checkpoint.not_checked.append(gap)

    def conclude(
        self,
        reference: Mapping[str, Tensor] | None = None,
        model: Checkpoint | None = None,
        base: Mapping[str, Tensor] | None = None,
    ) -> CheckpointReport:
        """`model` is that of which this is the training state."""
        checkpoint, policy = self.checkpoint, self.policy
        path, tensors, is_whole = checkpoint.path, checkpoint.tensors, checkpoint.is_whole
        (documents, faults), selected = describe(checkpoint), self.selected
        if reference is not None and (spare := checkpoint.spare_state(reference.values())):
            selected = [tensor for tensor in selected if tensor.name not in spare]
        known = self.statistics, is_whole, documents, reference, policy, checkpoint.is_of_one_rank, checkpoint.folding
        contents = CheckpointContext(path, tensors, selected, *known, base)
        summaries = [finding for watcher in self.watchers for finding in watcher.end_checkpoint(contents)]
        results = [result for check in each_checkpoint for result in check(contents)]
        self.findings += *faults, *(result for result in results if isinstance(result, Finding))
        checkpoint.not_checked += (result for result in results if isinstance(result, NotChecked))
        if tensors and not is_whole and (policy.required or reference is not None):
            reason = "whether a tensor is missing, since only a part of the checkpoint is known"
            checkpoint.not_checked.append(NotChecked(path=path, reason=reason, blocking=False))
        rules = RULES.get(checkpoint.role)
        found = [finding for finding in (*summaries, *self.findings) if not rules or finding.rule in rules]
        findings, suppressed = policy.judge(_with_parameters(found, checkpoint, model or checkpoint))
        findings = _without_consequences(findings, checkpoint.folding.uses)
        return CheckpointReport(
            path=path,
            files=tuple(self.files),
            findings=findings,
            not_checked=tuple(checkpoint.not_checked),
            strict=policy.strict,
            suppressed=suppressed,
            compared=(*(result.what for result in results if isinstance(result, Compared)), *self.compared),
        )


def _with_parameters(findings: list[Finding], state: Checkpoint, model: Checkpoint) -> Iterable[Finding]:
    if not any(finding.tensor for finding in findings) or not any(file.header.optimised for file in state.files):
        return findings
    from tensorcheck.checkpoints.parameters import Parameters

    parameters = Parameters(state, model)
    owners = (parameters.of(finding.tensor or "") for finding in findings)
    return (
        replace(finding, problem=f"{finding.problem}; it is the optimizer's state for {owner}") if owner else finding
        for finding, owner in zip(findings, owners, strict=True)
    )


def _without_consequences(findings: tuple[Finding, ...], uses: Mapping[str, Use]) -> tuple[Finding, ...]:
    """An error in a scale is reported once, and not again for the weight that it spoils."""
    faulty = (uses[f.tensor] for f in findings if f.tensor and f.tensor in uses and f.severity == "error")
    spoiled = {use.weight.name for use in faulty if use.role != "codes"}
    return tuple(f for f in findings if f.tensor not in spoiled or f.rule not in CONSEQUENCES) if spoiled else findings


def _in_its_file(finding: Finding, tensor: Tensor) -> Finding:
    """Values may lie in another file than their header, or in several."""
    paths = [extent.source.path for extent in tensor.extents]
    if finding.path in paths and (len(paths) == 1 or not finding.index):
        return finding
    for extent in tensor.extents:
        if not extent.box or not finding.index or all(map(range.__contains__, extent.box, finding.index)):
            return replace(finding, path=extent.source.path)
    return finding


def _is_packed(tensor: Tensor | None) -> bool:
    return tensor is not None and any(
        isinstance(extent.source, Member) and extent.source.packing for extent in tensor.extents
    )


def _as_stored(tensor: Tensor, found: TensorReport | None) -> TensorReport:
    """Codes that are disguised as floats were measured as bytes, which are no statistics of theirs."""
    if found and found.dtype == tensor.type_name:
        return found
    return TensorReport(name=tensor.name, dtype=tensor.type_name, shape=tensor.shape, count=tensor.count)
