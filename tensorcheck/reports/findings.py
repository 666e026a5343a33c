"""Verdicts and findings as text. Lines carry colour codes, which are stripped when they do not go to a terminal."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from click import style

from tensorcheck.records import Finding, NotChecked, NpuReport
from tensorcheck.reports.trace import culprit
from tensorcheck.reports.words import counted, listed, printable

MAX_FINDINGS, MAX_NOTES = 20, 3  # under one verdict
COLOURS = {"PASS": "green", "SKIP": "yellow", "warning": "yellow", "note": "cyan"}
DETAIL = " " * 9


def badge(verdict: str) -> str:
    return style(verdict, fg=COLOURS.get(verdict, "red"), bold=True)


def complaint(item: NotChecked) -> str:
    return printable(item.reason if item.path is None else f"{item.path}: {item.reason}")


def gap_lines(items: Iterable[NotChecked]) -> Iterator[str]:
    """Those that block the job go to standard error instead."""
    return (f"not checked: {complaint(item)}" for item in items if not item.blocking)


def npu_lines(npu: NpuReport | None) -> Iterator[str]:
    if not npu:
        return
    outcome = "the register stayed clear"
    if npu.first_set:
        outcome = (
            f"the register was set for {counted(len(npu.register_set), 'tensor')}, first by {culprit(npu.first_set)}"
        )
    yield f"npu (a model, in {npu.mode} mode): {outcome}"
    if npu.looked_finite:
        yield f"npu: the register was set while the values look finite, in {printable(listed(npu.looked_finite))}"
    if npu.left_to_cpu:
        yield f"npu: the CPU took the tensors of {', '.join(npu.left_to_cpu)}, which the NPU lacks"


def finding_lines(findings: Sequence[Finding], describe: Callable[[Finding], str]) -> Iterator[str]:
    """`describe` gives what follows the names of the rule and the tensor."""
    serious = sorted((f for f in findings if f.severity != "note"), key=lambda f: f.severity != "error")
    notes = [finding for finding in findings if finding.severity == "note"]
    advised: set[str] = set()
    for group, limit in ((serious, MAX_FINDINGS), (notes, MAX_NOTES)):
        for finding in group[:limit]:
            severity = style(f"{finding.severity:5}", fg=COLOURS.get(finding.severity, "red"))
            parts = severity, style(finding.rule, bold=True), printable(finding.tensor or ""), describe(finding)
            yield "  " + "  ".join(filter(None, parts))
            yield DETAIL + printable(finding.problem)
            if finding.advice not in advised:
                advised.add(finding.advice)
                yield from (DETAIL + style(line, dim=True) for line in textwrap.wrap(finding.advice, 100 - len(DETAIL)))
        if rest := Counter(finding.rule for finding in group[limit:]):
            rules = ", ".join(f"{count:,} {rule}" for rule, count in rest.most_common())
            yield f"  and {rest.total():,} more ({rules}); --format json lists them all"
