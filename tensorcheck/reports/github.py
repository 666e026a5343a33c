"""GitHub Actions: annotations for the log, and a summary for the job's page."""

import html
from collections.abc import Iterator
from itertools import chain

from click import unstyle

from tensorcheck.records import ScanReport
from tensorcheck.reports import text
from tensorcheck.reports.findings import complaint, gap_lines, suppressed_lines, worst_first
from tensorcheck.words import printable, relative

MAX_ANNOTATIONS = 50  # GitHub shows no more for a job
MAX_SUMMARY_BYTES = 500_000  # it drops a summary of over 1 MiB
IN_MESSAGE = str.maketrans({"%": "%25"})  # `printable` has seen to line breaks
IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def annotation_lines(report: ScanReport) -> Iterator[str]:
    for gap in [gap for gap in report.not_checked if gap.blocking][:MAX_ANNOTATIONS]:
        yield _annotation("error", complaint(gap), title="tensorcheck could not check everything")
    for finding in (findings := worst_first(report.findings))[:MAX_ANNOTATIONS]:
        level = "error" if report.fails_on(finding) else "warning" if finding.severity == "warning" else "notice"
        message = finding.message if finding.tensor is None else f"{finding.tensor}: {finding.message}"
        yield _annotation(level, message, file=relative(finding.path or ""), title=f"tensorcheck {finding.rule}")
    if len(findings) > MAX_ANNOTATIONS:
        yield _annotation("notice", f"{len(findings) - MAX_ANNOTATIONS:,} more findings", title="tensorcheck")


def summary_lines(report: ScanReport) -> Iterator[str]:
    """It is one block of HTML with no blank line, so nothing in it is read as Markdown."""
    yield f"### tensorcheck: {report.verdict.upper()}\n\n{text.Tally(report.checkpoints)}\n"
    yield "<table><tr><th>Verdict</th><th>Checkpoint</th><th>Contents</th></tr>"
    room = MAX_SUMMARY_BYTES
    for row in _rows(report):
        if (room := room - len(row.encode())) < 0:
            yield '<tr><td colspan="3">The rest does not fit here; the JSON report has it.</td></tr>'
            break
        yield row
    yield "</table>\n"


def _rows(report: ScanReport) -> Iterator[str]:
    blocking = (f"not checked: {complaint(gap)}" for gap in report.not_checked if gap.blocking)
    yield from map(_wide, blocking)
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
