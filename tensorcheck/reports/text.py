"""Text for people: the verdict first, one line for a healthy checkpoint, and detail only where something is wrong."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING

from click import style

from tensorcheck.records import ONLY_HEADERS, CheckpointReport, DeviceInfo, Finding, ScanReport
from tensorcheck.records.columns import FIELDS, column_of
from tensorcheck.reports import View
from tensorcheck.reports.findings import badge, finding_lines, is_a_problem, npu_lines, table_lines, terms_lines
from tensorcheck.words import byte_size, counted, number, printable, table, value_count

if TYPE_CHECKING:
    from tensorcheck.records.seals import SealReport

STATISTICS = FIELDS[FIELDS.index("nan") :]


class Tally:
    """Counts the verdicts of a scan's checkpoints."""

    def __init__(self, checkpoints: Iterable[CheckpointReport] = ()) -> None:
        self.verdicts: Counter[str] = Counter()
        self.warned = self.shown = 0
        for checkpoint in checkpoints:
            self.add(checkpoint)

    def add(self, checkpoint: CheckpointReport) -> None:
        self.verdicts[verdict_of(checkpoint)] += 1
        self.warned += checkpoint.passed and any(finding.severity == "warning" for finding in checkpoint.findings)
        self.shown += _is_shown(checkpoint)

    def __str__(self) -> str:
        warned = f" ({self.warned:,} with warnings)" if self.warned else ""
        skipped = f", {self.verdicts['SKIP']:,} skipped" if self.verdicts["SKIP"] else ""
        return f"{self.verdicts['PASS']:,} passed{warned}, {self.verdicts['FAIL']:,} failed{skipped}"


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    stats, quiet = view.in_full and not view.is_summary, view.quiet
    shown = list(filter(_is_shown, report.checkpoints))
    if all(checkpoint.is_skipped for checkpoint in shown):
        return
    width = min(max(len(name_of(checkpoint)) for checkpoint in shown), 60)
    for checkpoint in shown:
        yield from checkpoint_lines(checkpoint, report.values_read, stats, quiet, width)
    yield from closing_lines(report, Tally(report.checkpoints), quiet)


def checkpoint_lines(
    checkpoint: CheckpointReport, values_read: bool, stats: bool, quiet: bool, width: int = 1
) -> Iterator[str]:
    findings = [finding for finding in checkpoint.findings if not quiet or is_a_problem(finding)]
    if findings or (checkpoint.files and not quiet):
        contents = contents_of(checkpoint, values_read)
        yield f"{badge(verdict_of(checkpoint))}  {name_of(checkpoint):{width}}   {contents}".rstrip()
        if checkpoint.compared and not quiet:
            yield "  " + style(printable(f"compared with {'; '.join(checkpoint.compared)}"), dim=True)
        yield from findings_of(checkpoint, findings)
        if stats:
            yield from _statistics(checkpoint, values_read)


def closing_lines(report: ScanReport, tally: Tally, quiet: bool) -> Iterator[str]:
    if report.values_read and not (quiet and report.passed):
        yield from npu_lines(report.npu)
    if quiet and not report.values_read:
        yield f"not checked: {ONLY_HEADERS.reason}"
    if report.policy is not None and not quiet:
        yield f"policy: {printable(report.policy)}"
    if report.verdict == "incomplete" and not quiet:  # all that was not checked follows, the causes on standard error
        yield f"{badge('INCOMPLETE')}: {tally}, and not everything could be checked"
    yield from terms_lines(report, quiet)
    if report.verdict != "incomplete" and tally.shown > 1 and not quiet:
        yield str(tally)


def seal_lines(report: "SealReport", view: View) -> Iterator[str]:
    yield from scan_lines(report, view)
    if report.written is None:
        yield "not sealed" + ("; --force would seal it as it is" if report.can_be_forced else "")
    elif not (view.quiet and report.passed):
        what = f"{counted(len(report.sealed), 'file')}, {byte_size(report.sealed_bytes)}"
        yield f"sealed{'' if report.passed else ' anyway'}: {what}, in {printable(report.written)}"


def _is_shown(checkpoint: CheckpointReport) -> bool:
    return bool(checkpoint.files or checkpoint.findings)


def device_lines(devices: Iterable[DeviceInfo]) -> Iterator[str]:
    return table([(d.name, "ready" if d.available else "unavailable", d.description) for d in devices], text_columns=3)


def verdict_of(checkpoint: CheckpointReport) -> str:
    return "SKIP" if checkpoint.is_skipped else checkpoint.verdict.upper()


def name_of(checkpoint: CheckpointReport) -> str:
    return printable(checkpoint.path or "arrays")


def contents_of(checkpoint: CheckpointReport, values_read: bool) -> str:
    if checkpoint.is_skipped:
        return "no tensor to check"
    files, size = checkpoint.files, sum(file.bytes for file in checkpoint.files)
    values: Counter[str] = Counter()
    for file in files:
        counts = iter(column_of(file.tensors, "count"))
        for dtype, run in groupby(column_of(file.tensors, "dtype")):  # a file has few runs, and may have a million rows
            values[dtype] += sum(islice(counts, len(list(run))))
    tensors = sum(len(file.tensors) for file in files)
    if not tensors:
        return byte_size(size) if files else ""
    contents = totals(tensors, values, size)
    if len(files) > 1:
        are_shards = len({re.sub(r"\d+", "", file.path or "") for file in files}) == 1  # alike but for numbers
        contents += f" in {len(files):,} {'shards' if are_shards else 'files'}"
    if decoded := [weight for file in files for weight in file.decoded]:
        schemes = " ".join(dict.fromkeys(weight.dtype for weight in decoded))
        contents += f"  ({counted(len(decoded), f'{schemes} weight')} of {value_count(sum(w.count for w in decoded))})"
    if cached := sum(file.cached for file in files):
        return contents + ("  (from the cache)" if cached == len(files) else f"  ({cached:,} from the cache)")
    return contents if values_read else f"{contents}  (header only)"


def totals(tensors: int, values: Counter[str], size: int) -> str:
    """Sums up a model in a line. `values` are counted by dtype."""
    dtypes = " ".join(dtype for dtype, _ in values.most_common())
    return f"{counted(tensors, 'tensor')}  {value_count(values.total())}  {dtypes}  {byte_size(size)}"


def findings_of(checkpoint: CheckpointReport, findings: Sequence[Finding]) -> Iterator[str]:
    """Shows findings with the dtype and the shape of each one's tensor."""
    named = {finding.tensor for finding in findings} - {None}
    tensors = {
        (file.path, name): records[place]
        for file in (checkpoint.files if named else ())
        for records in (file.tensors, file.decoded)
        for place, name in enumerate(column_of(records, "name"))
        if name in named
    }
    by_name = {name: tensor for (_, name), tensor in tensors.items()}  # for values that lie apart from their header

    def describe(finding: Finding) -> str:
        name = finding.tensor
        tensor = None if name is None else tensors.get((finding.path, name)) or by_name.get(name)
        parts = [f"{tensor.dtype} {list(tensor.shape)}"] if tensor else []
        if finding.path is not None and finding.path != checkpoint.path:
            parts.append(f"in {printable(os.path.basename(finding.path))}")
        return "  ".join(parts)

    return finding_lines(findings, describe)


def _statistics(checkpoint: CheckpointReport, values_read: bool) -> Iterator[str]:
    fields = STATISTICS if values_read else ()
    rows = [
        (printable(t.name), t.dtype, str(list(t.shape)), *(number(getattr(t, field)) for field in fields))
        for file in checkpoint.files
        for t in (*file.tensors, *file.decoded)
    ]
    return table_lines(("tensor", "dtype", "shape", *fields), rows, text_columns=3)
