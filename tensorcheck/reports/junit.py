"""JUnit XML: a test case for each checkpoint. One that could not be checked is an error, and a bad one a failure."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tensorcheck.records import CheckpointReport, Finding, ScanReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import complaint, gap_lines, headline, suppressed_lines, why_incomplete, worst_first
from tensorcheck.reports.text import name_of
from tensorcheck.words import printable

OUTCOMES = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    root = Element("testsuites", name="tensorcheck")
    suite = SubElement(root, "testsuite", name="tensorcheck scan")
    for checkpoint in report.checkpoints:
        _describe(SubElement(suite, "testcase", classname="tensorcheck", name=name_of(checkpoint)), checkpoint)
    owned = {gap for checkpoint in report.checkpoints for gap in checkpoint.not_checked}
    for gap in report.not_checked:
        if gap.blocking and gap not in owned:
            case = SubElement(suite, "testcase", classname="tensorcheck", name=printable(gap.path or "scan"))
            SubElement(case, "error", message=complaint(gap))
    counts = {"tests": len(suite)} | {name: len(suite.findall(f"testcase/{tag}")) for name, tag in OUTCOMES.items()}
    for element in (root, suite):
        element.attrib |= {name: str(count) for name, count in counts.items()}
    _attach(suite, [*gap_lines(report.not_checked), *suppressed_lines(report.suppressed)])
    indent(root)
    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield tostring(root).decode()  # in ASCII, so the terminal's encoding does not matter


def _describe(case: Element, checkpoint: CheckpointReport) -> None:
    findings = worst_first(checkpoint.findings)
    if blocking := why_incomplete(checkpoint):
        SubElement(case, "error", message=blocking[0]).text = "\n".join([*blocking, *map(_line, findings)])
    elif not checkpoint.passed:
        message = headline(findings[0]) + f" (and {len(findings) - 1:,} more)" * (len(findings) > 1)
        SubElement(case, "failure", type=findings[0].rule, message=message).text = "\n".join(map(_line, findings))
    elif checkpoint.is_skipped:
        SubElement(case, "skipped", message="no tensor to check")
    else:
        _attach(case, map(_line, findings))


def _attach(element: Element, lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        SubElement(element, "system-out").text = text


def _line(finding: Finding) -> str:
    return f"{finding.severity}: {printable(finding.path or '')}: {headline(finding)}. {finding.advice}"
