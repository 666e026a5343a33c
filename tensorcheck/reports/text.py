"""Text for people: the verdict first, one line for a healthy file, and detail only where something is wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from click import style

from tensorcheck.records import DeviceInfo, FileReport, Finding, ScanReport
from tensorcheck.reports.findings import badge, finding_lines, gap_lines, npu_lines
from tensorcheck.reports.words import byte_size, counted, number, printable, table, value_count

STATISTICS = ("nan", "posinf", "neginf", "zeros", "min", "max", "mean", "std", "l1", "l2")


def scan_lines(report: ScanReport, *, stats: bool = False, quiet: bool = False) -> Iterator[str]:
    """`quiet` leaves out all but the files that have errors or warnings."""
    findings: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        if not (quiet and finding.severity == "note"):
            findings[finding.path].append(finding)
    verdicts = [_verdict(file, findings[file.path]) for file in report.files]
    tally = Counter(verdicts)
    if not tally["PASS"] and not tally["FAIL"]:
        return
    width = min(max(len(_name(file)) for file in report.files), 60)
    for file, verdict in zip(report.files, verdicts, strict=True):
        if findings[file.path] or not quiet:
            contents = _contents(file, report.values_read) if verdict != "SKIP" else "no tensor selected"
            yield f"{badge(verdict)}  {_name(file):{width}}   {contents}"
            yield from _findings(file, findings[file.path])
            if stats:
                yield from _statistics(file, report.values_read)
    if report.values_read and (tally["FAIL"] or not quiet):
        yield from npu_lines(report.npu)
    if quiet and not report.values_read:
        yield "not checked: the values: only headers were read"
    if not quiet:
        yield from gap_lines(report.not_checked)
        if report.verdict == "incomplete":
            yield f"{badge('INCOMPLETE')}: {_tally(tally)}, and not all could be checked"
        elif len(report.files) > 1:
            yield _tally(tally)


def device_lines(devices: Iterable[DeviceInfo]) -> Iterator[str]:
    return table([(d.name, "ready" if d.available else "unavailable", d.description) for d in devices], text_columns=3)


def _verdict(file: FileReport, findings: Sequence[Finding]) -> str:
    return "FAIL" if any(finding.severity == "error" for finding in findings) else "PASS" if file.tensors else "SKIP"


def _tally(tally: Counter[str]) -> str:
    return f"{tally['PASS']:,} passed, {tally['FAIL']:,} failed" + (
        f", {tally['SKIP']:,} skipped" * bool(tally["SKIP"])
    )


def _name(file: FileReport) -> str:
    return printable(file.path or "arrays")


def _contents(file: FileReport, values_read: bool) -> str:
    if not file.tensors:
        return byte_size(file.bytes)
    values: Counter[str] = Counter()
    for tensor in file.tensors:
        values[tensor.dtype] += tensor.count
    dtypes = " ".join(dtype for dtype, _ in values.most_common())
    parts = counted(len(file.tensors), "tensor"), value_count(values.total()), dtypes, byte_size(file.bytes)
    return "  ".join(parts) + ("" if values_read else "  (header only)")


def _findings(file: FileReport, findings: Sequence[Finding]) -> Iterator[str]:
    tensors = {tensor.name: f"{tensor.dtype} {list(tensor.shape)}" for tensor in file.tensors} if findings else {}
    return finding_lines(findings, lambda finding: "" if finding.tensor is None else tensors.get(finding.tensor, ""))


def _statistics(file: FileReport, values_read: bool) -> Iterator[str]:
    if file.tensors:
        fields = STATISTICS if values_read else ()
        rows = [("tensor", "dtype", "shape", *fields)]
        rows += [
            (printable(t.name), t.dtype, str(list(t.shape)), *(number(getattr(t, field)) for field in fields))
            for t in file.tensors
        ]
        heading, *lines = table(rows, text_columns=3)
        yield "  " + style(heading, bold=True)
        yield from ("  " + line for line in lines)
