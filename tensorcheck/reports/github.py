"""GitHub Actions: annotations for the log, and a summary for the job's page."""

import html
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest

from click import unstyle

from tensorcheck.paths import relative, slashed
from tensorcheck.records import Finding, ScanReport
from tensorcheck.reports import View, text
from tensorcheck.reports.findings import complaint, gap_lines, suppressed_lines, why_incomplete, worst_first
from tensorcheck.words import counted, printable

MAX_ANNOTATIONS = 10  # of each level; the runner drops the rest of a step's
MAX_SUMMARY_BYTES = 500_000  # it drops a summary of over 1 MiB
IN_MESSAGE = str.maketrans({"%": "%25"})  # `printable` has seen to line breaks
IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    return chain(_annotation_lines(report), text.scan_lines(report, view))


def _annotation_lines(report: ScanReport) -> Iterator[str]:
    """Annotates the findings. Rules take turns, so that a thousand of one do not hide the only one of another."""
    levels: dict[str, dict[str, list[str]]] = {level: defaultdict(list) for level in ("error", "warning", "notice")}
    for gap in report.not_checked:
        if gap.blocking:
            line = _annotation("error", complaint(gap), title="tensorcheck could not check everything")
            levels["error"]["not checked"].append(line)
    for finding in worst_first(report.findings):
        level = "error" if report.fails_on(finding) else "warning" if finding.severity == "warning" else "notice"
        levels[level][finding.rule].append(_annotation_of(finding, level))
    for level, by_rule in levels.items():
        lines = [line for turn in zip_longest(*by_rule.values()) for line in turn if line]
        if len(lines) > MAX_ANNOTATIONS:
            rest = counted(len(lines) - MAX_ANNOTATIONS + 1, f"more {level}")
            lines[MAX_ANNOTATIONS - 1 :] = [_annotation(level, f"{rest}; see the job's summary", title="tensorcheck")]
        yield from lines


def _annotation_of(finding: Finding, level: str) -> str:
    path, title = slashed(relative(finding.path or "")), f"tensorcheck {finding.rule}"
    message = finding.message if finding.tensor is None else f"{finding.tensor}: {finding.message}"
    if "://" in path:  # `file` is for the repository's own files
        return _annotation(level, f"{path}: {message}", title=title)
    return _annotation(level, message, file=path, title=title)


def summary_lines(report: ScanReport) -> Iterator[str]:
    """Gives the job's summary. Its table is HTML with no blank line, so nothing in it is read as Markdown."""
    yield f"### tensorcheck: {report.verdict.upper()}\n\n{text.Tally(report.checkpoints)}\n"
    yield "<table><tr><th>Verdict</th><th>Checkpoint</th><th>Contents</th></tr>"
    room = MAX_SUMMARY_BYTES
    for row in _rows(report):
        room -= len(row.encode())
        if room < 0:
            yield '<tr><td colspan="3">The rest does not fit here; the JSON report has it.</td></tr>'
            break
        yield row
    yield "</table>\n"


def _rows(report: ScanReport) -> Iterator[str]:
    yield from (_wide(f"not checked: {cause}") for cause in why_incomplete(report))
    for checkpoint in sorted(report.checkpoints, key=lambda checkpoint: (checkpoint.passed, not checkpoint.findings)):
        name = f"<code>{html.escape(text.name_of(checkpoint))}</code>"
        cells = text.verdict_of(checkpoint), name, text.contents_of(checkpoint, report.values_read)
        yield f"<tr><td>{'</td><td>'.join(cells)}</td></tr>"
        if checkpoint.findings:
            yield _wide(unstyle("\n".join(text.findings_of(checkpoint, checkpoint.findings))))
    yield from map(_wide, chain(gap_lines(report.not_checked), suppressed_lines(report.suppressed)))


def _wide(lines: str) -> str:
    return f'<tr><td colspan="3"><pre>{html.escape(lines).replace(chr(10), "&#10;")}</pre></td></tr>'


def _annotation(level: str, message: str, **properties: str) -> str:
    given = ",".join(f"{name}={printable(value).translate(IN_PROPERTY)}" for name, value in properties.items())
    return f"::{level} {given}::{printable(message).translate(IN_MESSAGE)}"
