"""SARIF 2.1.0, for code scanning services."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorcheck.paths import relative, slashed
from tensorcheck.records import Rule, ScanReport
from tensorcheck.reports import View
from tensorcheck.reports.findings import complaint, suppressed_lines, worst_first
from tensorcheck.reports.rules import gist
from tensorcheck.rules.catalog import SCAN_RULES
from tensorcheck.version import __version__
from tensorcheck.words import printable

MAX_RESULTS = 5_000  # GitHub keeps no more, and rejects a run of over 25,000


def scan_lines(report: ScanReport, view: View) -> Iterator[str]:
    rules = list(map(_rule, SCAN_RULES.values()))
    invocation = {
        "executionSuccessful": report.verdict != "incomplete",
        "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in _notices(report)],
    }
    run = {
        "tool": {"driver": {"name": "tensorcheck", "version": __version__, "rules": rules}},
        "invocations": [invocation],
        "results": list(_results(report)),
        "properties": {"verdict": report.verdict},
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    yield json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1)


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.name,
        "shortDescription": {"text": gist(rule)},
        "fullDescription": {"text": rule.finds},
        "help": {"text": rule.advice},
        "defaultConfiguration": {"level": rule.severity},
    }


def _notices(report: ScanReport) -> Iterator[tuple[str, str]]:
    """Gives the level and the text of each notice about what the results leave out."""
    for gap in sorted(report.not_checked, key=lambda gap: not gap.blocking)[:MAX_RESULTS]:
        yield "error" if gap.blocking else "note", f"not checked: {complaint(gap)}"
    for items, kind in (report.findings, "findings"), (report.not_checked, "things that were not checked"):
        if len(items) > MAX_RESULTS:
            yield "warning", f"only the worst {MAX_RESULTS:,} of {len(items):,} {kind} are here; JSON has them all"
    yield from (("note", line) for line in suppressed_lines(report.suppressed))


def _results(report: ScanReport) -> Iterator[dict[str, Any]]:
    """Gives a result for each finding. Fingerprints leave out values, so an alert outlives a new save."""
    findings = report.findings if len(report.findings) <= MAX_RESULTS else worst_first(report.findings)[:MAX_RESULTS]
    seen: Counter[str] = Counter()
    for finding in findings:
        path = relative(finding.path or os.curdir)
        digest = hashlib.sha256(json.dumps([finding.rule, path, finding.tensor]).encode()).hexdigest()[:16]
        seen[digest] += 1
        parts = path if "://" in path else None, finding.tensor, finding.message
        yield {
            "ruleId": finding.rule,
            "level": "error" if report.fails_on(finding) else finding.severity,
            "message": _message(printable(": ".join(part for part in parts if part is not None))),
            "locations": [_location(path, finding.tensor)],
            "partialFingerprints": {"primaryLocationLineHash": f"{digest}:{seen[digest]}"},  # the only key GitHub reads
        }


def _location(path: str, tensor: str | None) -> dict[str, Any]:
    """Says where a finding is, with no region: given a line, GitHub's uploader slowly hashes all of the file.

    GitHub rejects a log in which a result has no file, or a URL for one. So `s3://bucket/key` becomes `s3/bucket/key`.
    """
    uri = Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(slashed(path).replace("://", "/", 1)))
    location: dict[str, Any] = {"physicalLocation": {"artifactLocation": {"uri": uri}}}
    if tensor is not None:
        location["logicalLocations"] = [{"fullyQualifiedName": tensor, "kind": "variable"}]
    return location


def _message(text: str) -> dict[str, str]:
    """Escapes a text, since in SARIF `{0}` is a placeholder and `[text](target)` is a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}
