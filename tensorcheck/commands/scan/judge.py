"""The fourth stage: applies the rules and the policy to a checkpoint and its statistics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.commands.scan.reference import Counterparts
from tensorcheck.encodings.weights import Use
from tensorcheck.errors import ReadError
from tensorcheck.execution.measure import FileStatistics, Statistics
from tensorcheck.records import CheckpointReport, FileReport, Finding, NotChecked, Role, TensorReport
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Mismatch, Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.catalog import POLICY_RULES, each_checkpoint, each_codes, each_file, each_tensor
from tensorcheck.rules.contexts import CheckpointContext, FileContext
from tensorcheck.rules.finiteness import INF, NAN
from tensorcheck.rules.garbage import FILLED_HOLE
from tensorcheck.rules.holes import ZERO_HOLE
from tensorcheck.rules.magnitudes import HUGE_VALUE
from tensorcheck.rules.policy import Policy, add_up
from tensorcheck.rules.structure import crc_findings
from tensorcheck.rules.untrained import CONSTANT_MATRIX, DEAD_ROWS
from tensorcheck.statistics import StatisticsTable

CONSEQUENCES = {rule.name for rule in (NAN, INF, HUGE_VALUE, CONSTANT_MATRIX, DEAD_ROWS)}
HOLES = ZERO_HOLE.name, FILLED_HOLE.name
NOT_WEIGHTS = (
    "This file was taken for data or training state, in which such runs are usual. Name it to judge it as weights."
)

Result = Finding | NotChecked | Compared


def judge(
    checkpoint: Checkpoint,
    statistics: Statistics,
    policy: Policy,
    counterparts: Counterparts,
    needs_checksums: bool = False,
) -> CheckpointReport:
    """Gives the report of a checkpoint, which covers the training state that was saved with it."""
    report = _judge(checkpoint, statistics, policy, counterparts, needs_checksums, checkpoint)
    for part, its_statistics in zip(checkpoint.state, statistics.state, strict=True):
        state = _judge(part, its_statistics, policy, Counterparts(), needs_checksums, checkpoint)
        report = replace(
            report,
            files=report.files + state.files,
            findings=report.findings + state.findings,
            not_checked=report.not_checked + state.not_checked,
            suppressed=add_up(report.suppressed + state.suppressed),
        )
    return report


def _judge(
    checkpoint: Checkpoint,
    statistics: Statistics,
    policy: Policy,
    counterparts: Counterparts,
    needs_checksums: bool,
    model: Checkpoint,
) -> CheckpointReport:
    """Judges one part of a save. `model` is the checkpoint itself, or that of which it is the training state."""
    policy = policy if checkpoint.role is Role.WEIGHTS else replace(policy, required=())
    results: list[Result] = [*checkpoint.findings, *checkpoint.not_checked, *counterparts.gaps]
    read, contexts = list[FileStatistics](), list[FileContext]()
    for file in statistics.files:
        try:
            file, context, findings = _judge_file(checkpoint, file, policy)
        except ReadError as error:  # as a rule read it again
            file = file._replace(failure=str(error))
        if file.failure:
            results.append(NotChecked(path=file.path, reason=file.failure, blocking=True))
        else:
            read.append(file)
            contexts += [context] if context else []
            results += findings
    verified: list[Result] = []
    if statistics.hashed:
        from tensorcheck.commands.scan.verify import verify

        verified += verify(checkpoint, statistics.hashed, needs_checksums)
    results += (result for result in verified if not isinstance(result, Compared))
    results += _judge_the_whole(checkpoint, read, contexts, policy, counterparts, results)
    results += (result for result in verified if isinstance(result, Compared))

    found = _in_scope((result for result in results if isinstance(result, Finding)), checkpoint)
    kept, suppressed = policy.judge(_with_parameters(list(found), checkpoint, model))
    return CheckpointReport(
        path=checkpoint.path,
        files=tuple(_file_reports(checkpoint, read, statistics.files)),
        findings=_without_consequences(kept, checkpoint.quantised.uses),
        not_checked=tuple(dict.fromkeys(policy.weigh(result) for result in results if isinstance(result, NotChecked))),
        strict=policy.strict,
        suppressed=suppressed,
        compared=tuple(result.what for result in results if isinstance(result, Compared)),
    )


def _judge_file(
    checkpoint: Checkpoint, file: FileStatistics, policy: Policy
) -> tuple[FileStatistics, FileContext | None, list[Finding]]:
    """Gives the findings in the order of the file's tensors."""
    if file.table is None or file.values is None:
        return file, None, []
    table, findings = file.table, crc_findings(file.mismatches)
    if findings:
        findings = [finding if file.companions else replace(finding, path=file.path) for finding in findings]
        table = _without_what_cannot_be_unpacked(table, file.mismatches)
    tokenizer, uses = checkpoint.documents.tokenizer, checkpoint.quantised.uses
    tokens = tokenizer.last_id + 1 if tokenizer and tokenizer.is_exact else None
    context = FileContext(file.path, table, file.values, policy, checkpoint.tensors, uses, tokens)
    of_values, of_codes = each_tensor.due(context), each_codes.due(context) if uses else {}
    for row in sorted({*of_values, *of_codes}):
        tensor = context.tensor(row)
        findings += filter(None, [check(tensor) for check in (of_codes if tensor.is_codes else of_values).get(row, ())])
    findings += (finding for check in each_file for finding in check(context))
    if findings:
        weights = checkpoint.quantised.weights
        places = {weights[t.name].name: place for place, t in enumerate(file.selected) if t.name in weights}
        places |= {tensor.name: place for place, tensor in enumerate(file.selected)}
        findings.sort(key=lambda finding: -1 if finding.tensor is None else places[finding.tensor])
        findings = [f if f.tensor is None else _in_its_file(f, file.selected[places[f.tensor]]) for f in findings]
    return file._replace(table=table), context, findings


def _judge_the_whole(
    checkpoint: Checkpoint,
    read: Sequence[FileStatistics],
    files: Sequence[FileContext],
    policy: Policy,
    counterparts: Counterparts,
    so_far: Iterable[Result],
) -> list[Result]:
    reference = counterparts.reference
    context = CheckpointContext(
        path=checkpoint.path,
        tensors=checkpoint.tensors,
        selected=[tensor for file in read for tensor in file.selected],
        files=files,
        findings=[result for result in so_far if isinstance(result, Finding)],
        is_whole=checkpoint.is_whole,
        documents=checkpoint.documents,
        reference=reference,
        policy=policy,
        is_of_one_rank=checkpoint.is_of_one_rank,
        quantised=checkpoint.quantised,
        base=counterparts.base,
    )
    results: list[Result] = [result for check in each_checkpoint for result in check(context)]
    if checkpoint.tensors and not checkpoint.is_whole and (policy.required or reference is not None):
        reason = "whether a tensor is missing, since only a part of the checkpoint is known"
        results.append(NotChecked(path=checkpoint.path, reason=reason, blocking=False))
    return results


def _in_scope(findings: Iterable[Finding], checkpoint: Checkpoint) -> Iterator[Finding]:
    """Drops the findings whose rule does not apply to the role. Holes stay, since a role may rest on a name."""
    for finding in findings:
        tensor = checkpoint.tensors.get(finding.tensor or "")
        if checkpoint.role in POLICY_RULES[finding.rule].scope.value:
            yield finding
        elif finding.rule in HOLES and tensor:
            is_a_weight = roles.is_weight(tensor) and not roles.is_training_state(tensor)
            yield finding.excused(None if is_a_weight else NOT_WEIGHTS)


def _with_parameters(findings: list[Finding], state: Checkpoint, model: Checkpoint) -> Iterable[Finding]:
    """Says of a finding in an optimizer's state to which weight that belongs."""
    if not any(finding.tensor for finding in findings) or not any(file.header.optimised for file in state.files):
        return findings
    from tensorcheck.checkpoints.parameters import StateOwners

    owners = map(StateOwners(state, model).of, (finding.tensor or "" for finding in findings))
    return (
        replace(finding, problem=f"{finding.problem}; it is the optimizer's state for {owner}") if owner else finding
        for finding, owner in zip(findings, owners, strict=True)
    )


def _without_consequences(findings: tuple[Finding, ...], uses: Mapping[str, Use]) -> tuple[Finding, ...]:
    """Drops the findings in a weight that a faulty scale has spoiled, so that the fault is reported once."""
    faulty = (uses[f.tensor] for f in findings if f.tensor and f.tensor in uses and f.severity == "error")
    spoiled = {use.weight.name for use in faulty if not use.is_codes}
    return tuple(f for f in findings if f.tensor not in spoiled or f.rule not in CONSEQUENCES) if spoiled else findings


def _without_what_cannot_be_unpacked(table: StatisticsTable, mismatches: Iterable[Mismatch]) -> StatisticsTable:
    """Drops the rows of damaged compressed tensors, since what they unpack to is not what was saved."""
    damaged = {tensor.name for tensor, member in mismatches if member.packing}
    rows = [row for row, tensor in enumerate(table.tensors) if tensor.name not in damaged]
    return table.take(rows, [table.tensors[row] for row in rows])


def _in_its_file(finding: Finding, tensor: Tensor) -> Finding:
    """Points a finding at the file with its values, which may lie apart from their header, or in several files."""
    paths = [extent.source.path for extent in tensor.extents]
    if finding.path in paths and (len(paths) == 1 or not finding.index):
        return finding
    for extent in tensor.extents:
        if not extent.box or not finding.index or all(map(range.__contains__, extent.box, finding.index)):
            return replace(finding, path=extent.source.path)
    return finding


def _file_reports(
    checkpoint: Checkpoint, read: Sequence[FileStatistics], every: Sequence[FileStatistics]
) -> Iterator[FileReport]:
    weights = checkpoint.quantised.weights
    for file in read:
        quantised = [weights[tensor.name] for tensor in file.selected if tensor.name in weights] if weights else []
        stored, decoded = _records(file.table, file.selected), tuple(_records(file.table, quantised))
        yield FileReport(path=file.path, bytes=file.size, tensors=stored, cached=file.is_cached, decoded=decoded)
    for file in every:
        for path, size in file.companions:
            yield FileReport(path=path, bytes=size, tensors=(), cached=file.is_cached)


def _records(table: StatisticsTable | None, tensors: Sequence[Tensor]) -> Sequence[TensorReport]:
    """Gives the statistics of each tensor. Codes that are disguised as floats were measured as bytes, and have none."""
    if not tensors:
        return ()
    if table and table.tensors == tensors:
        return tuple(table) if table.is_small else StatisticsTable(tensors, table.summaries, {})
    found = {(record.name, record.dtype): record for record in table or ()}
    return tuple(
        found.get((t.name, t.type_name)) or TensorReport(name=t.name, dtype=t.type_name, shape=t.shape, count=t.count)
        for t in tensors
    )
