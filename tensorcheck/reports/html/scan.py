"""The HTML of `scan`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tensorcheck.dtypes import DTYPES
from tensorcheck.records import CheckpointReport, Finding, ScanReport, TensorReport, whole_norm
from tensorcheck.records.columns import column_of
from tensorcheck.reports import View
from tensorcheck.reports.findings import complaint, headline, worst_first
from tensorcheck.reports.html.heatmap import Quantity, heat_map
from tensorcheck.reports.html.markup import LEVELS, Level, level_of, model_name, shared_folder, text
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.stacks import UNREAD, Mark
from tensorcheck.reports.text import Tally, contents_of, name_of, verdict_of
from tensorcheck.words import counted, listed, natural

MAX_MAPS, OPEN_MAPS = 12, 3  # of checkpoints, the worst first
RMS = Quantity("root mean square", "all zero")
VERDICTS = "FAIL", "INCOMPLETE", "SKIP", "PASS"  # the worst first
COLUMNS: dict[str, ColumnKind] = {
    "tensor": "name",
    "findings": "text",
    "checkpoint": "name",
    "dtype": "text",
    "shape": "shape",
    **dict.fromkeys(("l2", "min", "max", "mean", "std"), "number"),
    **dict.fromkeys(("nan", "+inf", "-inf"), "tally"),
    "zeros": "count",
    "l1": "number",
    "file": "name",
}


class _ListedTensor(NamedTuple):
    """A tensor with its findings. One that only a finding names, since it is missing or broken, has no statistics."""

    name: str
    checkpoint: CheckpointReport
    path: str | None
    statistics: TensorReport | None
    findings: Sequence[Finding]
    is_decoded_too: bool = False  # it is the codes of a weight of the same name

    @property
    def is_read(self) -> bool:
        return self.statistics is not None and self.statistics.nan is not None


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    checkpoints = sorted(report.checkpoints, key=_rank)
    entries = [sorted(_entries(checkpoint), key=lambda entry: natural(entry.name)) for checkpoint in checkpoints]
    folder = shared_folder([checkpoint.path or "" for checkpoint in checkpoints])
    facts = {} if report.policy is None else {"policy": report.policy}
    if len(checkpoints) == 1:
        name, lead = name_of(checkpoints[0]), None
        facts = {"holds": contents_of(checkpoints[0], report.values_read) or "nothing"} | facts
        heading = Heading("scan", model_name(name), name, facts)
        maps = [_map("The whole model", checkpoints[0], entries[0])]
    else:
        names = listed([model_name(name_of(checkpoint)) for checkpoint in checkpoints[:3]], len(checkpoints))
        has_home = bool(folder.rpartition("://")[2].strip("/\\"))
        count = counted(len(checkpoints), "checkpoint")
        subject = f"{count} in {model_name(folder)}" if has_home else names or "nothing"
        heading = Heading("scan", subject, str(Tally(checkpoints)), ({"in": folder} if folder else {}) | facts)
        lead, maps = _checkpoints(checkpoints, folder, report.values_read), list(_maps(checkpoints, entries, folder))
    return page(report, heading, maps, [_tensors(report, chain.from_iterable(entries), folder)], lead)


def norm_of(tensor: TensorReport, finite_norm: float | None) -> float | None:
    return whole_norm(tensor.nan, tensor.posinf, tensor.neginf, finite_norm)


def _level(checkpoint: CheckpointReport) -> Level:
    if checkpoint.verdict == "fail":
        return "error"
    return level_of(checkpoint.findings) or ("" if checkpoint.passed else "warning")


def _rank(checkpoint: CheckpointReport) -> tuple[int, int]:
    return -LEVELS.index(_level(checkpoint)), VERDICTS.index(verdict_of(checkpoint))


def _checkpoints(checkpoints: Iterable[CheckpointReport], folder: str, values_read: bool) -> DataTable:
    columns: dict[str, ColumnKind] = {"checkpoint": "name", "verdict": "text", "reason": "prose", "holds": "prose"}
    rows = (
        (_level(c), name_of(c).removeprefix(folder), verdict_of(c).lower(), _reason(c), contents_of(c, values_read))
        for c in checkpoints
    )
    return DataTable("Checkpoints", columns, rows)


def _reason(checkpoint: CheckpointReport) -> str:
    """Gives the worst fault, and the rules of the others."""
    faults = [finding for finding in worst_first(checkpoint.findings) if finding.severity != "note"]
    reasons = [headline(finding) for finding in faults[:1]]
    if others := faults[1:]:
        reasons.append(f"{len(others):,} more: {', '.join(dict.fromkeys(finding.rule for finding in others))}")
    reasons += [complaint(gap) for gap in checkpoint.not_checked if gap.blocking or checkpoint.is_skipped][:1]
    return "; ".join(reasons)


def _entries(checkpoint: CheckpointReport) -> Iterator[_ListedTensor]:
    """Gives each tensor its findings: those of its name in its file, or in a file that has no such tensor."""
    named: dict[str, list[Finding]] = defaultdict(list)
    for finding in worst_first(checkpoint.findings):
        if finding.tensor is not None:
            named[finding.tensor].append(finding)
    homes: dict[str, set[str | None]] = defaultdict(set)
    for file in checkpoint.files if named else ():
        for name in filter(named.__contains__, (*column_of(file.tensors, "name"), *column_of(file.decoded, "name"))):
            homes[name].add(file.path)
    for file in checkpoint.files:
        for records, decoded in (file.tensors, {weight.name for weight in file.decoded}), (file.decoded, set()):
            for tensor in records:
                own = [f for f in named.get(tensor.name, ()) if f.path == file.path or f.path not in homes[tensor.name]]
                yield _ListedTensor(tensor.name, checkpoint, file.path, tensor, own, tensor.name in decoded)
    yield from (
        _ListedTensor(name, checkpoint, own[0].path, None, own) for name, own in named.items() if not homes[name]
    )


def _maps(
    checkpoints: Sequence[CheckpointReport], entries: Sequence[Sequence[_ListedTensor]], folder: str
) -> Iterator[str]:
    drawn = [(checkpoint, own) for checkpoint, own in zip(checkpoints, entries, strict=True) if _has_a_map(own)]
    for place, (checkpoint, own) in enumerate(drawn[:MAX_MAPS]):
        name, is_open = name_of(checkpoint).removeprefix(folder), not place or (place < OPEN_MAPS and not checkpoint)
        summary = f"<summary>Map of <code>{text(name)}</code> ({verdict_of(checkpoint).lower()})</summary>"
        yield f"<details{' open' if is_open else ''}>{summary}{_map(name, checkpoint, own)}</details>"
    if rest := drawn[MAX_MAPS:]:
        failed = sum(not checkpoint.passed for checkpoint, _ in rest)
        yield f"<p>No map is drawn for {len(rest):,} more, of which {failed:,} did not pass. The tables have all.</p>"


def _has_a_map(entries: Iterable[_ListedTensor]) -> bool:
    return any(entry.findings or entry.is_read for entry in entries)


def _map(title: str, checkpoint: CheckpointReport, entries: Sequence[_ListedTensor]) -> str:
    marks = (
        Mark(
            *(entry.name, _rms(entry), level_of(entry.findings), "; ".join(f.problem for f in entry.findings)),
            is_a_matrix=bool(entry.statistics and len(entry.statistics.shape) > 1),
        )
        for entry in entries
        if not entry.is_decoded_too
    )
    unplaced = (finding for finding in checkpoint.findings if finding.tensor is None)
    return heat_map(title, RMS, marks, unplaced) if _has_a_map(entries) else ""


def _rms(entry: _ListedTensor) -> float | str:
    """Gives the root mean square, or why there is none. Unlike the norm, it does not grow with a tensor's size."""
    tensor = entry.statistics
    if not tensor or not entry.is_read:
        return UNREAD
    if tensor.dtype in DTYPES and DTYPES[tensor.dtype].is_integer:
        return "integers"
    norm = norm_of(tensor, tensor.l2)
    return norm / math.sqrt(tensor.count) if norm is not None and tensor.count else "empty"


def _tensors(report: ScanReport, entries: Iterable[_ListedTensor], folder: str) -> DataTable:
    def gap(entry: _ListedTensor) -> str:
        return UNREAD if report.values_read and not entry.is_read else ""

    def level(entry: _ListedTensor) -> Level:
        return level_of(entry.findings) or ("warning" if gap(entry) else "")

    def row(entry: _ListedTensor) -> tuple[object, ...]:
        rules = ", ".join(dict.fromkeys(f"{f.severity} {f.rule}" for f in entry.findings)) or gap(entry)
        home, has_files = entry.checkpoint.path or "", len(entry.checkpoint.files) > 1
        checkpoint = home.removeprefix(folder) if len(report.checkpoints) > 1 else None
        file = (entry.path or "").removeprefix(f"{home}/").removeprefix(folder) if has_files else None
        figures: tuple[object, ...] = (None,) * 12
        if t := entry.statistics:
            figures = t.dtype, t.shape, norm_of(t, t.l2), t.min, t.max, t.mean, t.std
            figures += t.nan, t.posinf, t.neginf, t.zeros, norm_of(t, t.l1)
        return level(entry), entry.name, rules, checkpoint, *figures, file

    ranked = sorted(entries, key=lambda entry: -LEVELS.index(level(entry)))
    return DataTable("Tensors", COLUMNS, map(row, ranked), "The min, max, mean and std are those of the finite values.")
