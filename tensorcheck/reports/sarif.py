"""SARIF 2.1.0, for code scanning services."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from tensorcheck.records import Finding, Rule, ScanReport
from tensorcheck.reports.findings import complaint, suppressed_lines
from tensorcheck.words import printable, relative


def scan_lines(report: ScanReport, rules: Iterable[Rule], version: str) -> Iterator[str]:
    notices = [("error" if gap.blocking else "note", f"not checked: {complaint(gap)}") for gap in report.not_checked]
    notices += [("note", line) for line in suppressed_lines(report.suppressed)]
    invocation = {
        "executionSuccessful": report.verdict != "incomplete",
        "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
    }
    run = {
        "tool": {"driver": {"name": "tensorcheck", "version": version, "rules": list(map(_rule, rules))}},
        "invocations": [invocation],
        "results": [_result(finding, report.fails_on(finding)) for finding in report.findings],
        "properties": {"verdict": report.verdict},
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    yield json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1)


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.finds.partition(". ")[0].removesuffix(".")},
        "fullDescription": {"text": rule.finds},
        "help": {"text": rule.advice},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding, fails: bool) -> dict[str, Any]:
    path = relative(finding.path or os.curdir)
    uri = "file://" * os.path.isabs(path) + quote(os.fsencode(path), "/:%@" if "://" in path else "/")
    # GitHub takes no result without a line, even in a file that has none.
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    text = finding.message
    if finding.tensor is not None:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.tensor, "kind": "variable"}]
        text = f"{finding.tensor}: {text}"
    level = "error" if fails else finding.severity
    return {"ruleId": finding.rule, "level": level, "message": _message(printable(text)), "locations": [location]}


def _message(text: str) -> dict[str, str]:
    """In SARIF, `{0}` is a placeholder and `[text](target)` is a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
