"""Verdicts and findings as text. Lines carry colour codes, which are stripped when they do not go to a terminal."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from click import style

from tensorcheck.records import Finding, JobReport, NotChecked, NpuReport, Report, Suppressed
from tensorcheck.reports.trace import culprit
from tensorcheck.words import counted, listed, printable, table

SHOWN = {"error": 5, "warning": 5, "note": 2}  # of one rule, under one verdict
COLOURS = {"PASS": "green", "SKIP": "yellow", "warning": "yellow", "note": "cyan"}
DETAIL = " " * 9
ROWS = 20  # of a table, unless all are asked for
Item = TypeVar("Item")


def badge(verdict: str) -> str:
    return style(verdict, fg=COLOURS.get(verdict, "red"), bold=True)


def complaint(item: NotChecked) -> str:
    return printable(item.reason if item.path is None else f"{item.path}: {item.reason}")


def why_incomplete(report: Report) -> list[str]:
    return [complaint(gap) for gap in report.not_checked if gap.blocking]


def headline(finding: Finding) -> str:
    return printable(": ".join(part for part in (finding.rule, finding.tensor, finding.problem) if part is not None))


def place_of(finding: Finding) -> str:
    return printable(("in " if finding.tensor is not None and finding.path else "") + (finding.path or ""))


def table_lines(heading: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> Iterator[str]:
    if rows:
        first, *lines = table([heading, *rows], text_columns)
        yield "  " + style(first, bold=True)
        yield from ("  " + line for line in lines)


def capped_lines(
    heading: Sequence[str],
    items: Sequence[Item],
    row: Callable[[Item], Sequence[str]],
    text_columns: int,
    every: bool,
    option: str = "--all",
) -> Iterator[str]:
    """Gives a table of the first items, or of `every` one, and says which option lists the rest."""
    shown = items if every else _capped(items, ROWS)
    yield from table_lines(heading, list(map(row, shown)), text_columns)
    if len(shown) < len(items):
        yield "  " + style(f"and {len(items) - len(shown):,} more, which {option} lists", dim=True)


def footer_lines(report: JobReport, quiet: bool = False) -> Iterator[str]:
    """Says on what terms the verdict was reached."""
    if not quiet:
        yield from npu_lines(report.npu)
    yield from terms_lines(report, quiet)


def terms_lines(report: JobReport, quiet: bool) -> Iterator[str]:
    """Says what was left out. A quiet report still says what would have failed it."""
    yield from suppressed_lines(item for item in report.suppressed if item.would_fail or not quiet)
    yield from gap_lines(() if quiet else report.not_checked)


def is_a_problem(finding: Finding) -> bool:
    """Whether a quiet report shows it."""
    return finding.severity != "note" or finding.was_lowered


def gap_lines(items: Iterable[NotChecked]) -> Iterator[str]:
    """Lists what was not checked, but for what makes the job incomplete, which goes to standard error."""
    by_reason: dict[str, list[NotChecked]] = defaultdict(list)
    for item in items:
        if not item.blocking:
            by_reason[item.reason].append(item)
    for reason, group in by_reason.items():
        if len(group) == 1:
            yield f"not checked: {complaint(group[0])}"
        else:
            names = _tallied(os.path.basename(item.path or "") for item in group)
            yield printable(f"not checked: {counted(len(group), 'file')} ({names}): {reason}")


def suppressed_lines(items: Iterable[Suppressed]) -> Iterator[str]:
    return (printable(f"suppressed: {item.count:,} {item.rule} ({item.reason})") for item in items)


def npu_lines(npu: NpuReport | None) -> Iterator[str]:
    if not npu:
        return
    outcome = "the register stayed clear"
    if npu.first_set:
        tensors = counted(len(npu.register_set), "tensor")
        outcome = f"the register was set for {tensors}, first by {culprit(npu.first_set)}"
    yield f"npu (a model, in {npu.mode} mode): {outcome}"
    if npu.looked_finite:
        yield f"npu: the register was set while the values look finite, in {printable(listed(npu.looked_finite))}"
    if npu.left_to_cpu:
        yield f"npu: the CPU took the tensors of {', '.join(npu.left_to_cpu)}, which the NPU lacks"


def finding_lines(findings: Sequence[Finding], describe: Callable[[Finding], str] = place_of) -> Iterator[str]:
    """Shows the first few findings of each rule. `describe` gives what follows the names of the rule and the tensor."""
    if not findings:
        return
    import textwrap

    advised: set[str] = set()
    for (severity, rule), group in by_severity_and_rule(findings).items():
        label = style(f"{severity:5}", fg=COLOURS.get(severity, "red")), style(rule, bold=True)
        shown = _capped(group, SHOWN[severity])
        for finding in shown:
            yield "  " + "  ".join(filter(None, (*label, printable(finding.tensor or ""), describe(finding))))
            yield DETAIL + printable(finding.problem)
            if finding.advice not in advised:
                advised.add(finding.advice)
                yield from (DETAIL + style(line, dim=True) for line in textwrap.wrap(finding.advice, 100 - len(DETAIL)))
        if rest := group[len(shown) :]:
            yield "  " + "  ".join((*label, f"and {len(rest):,} more, which --format json lists"))
            names = (finding.tensor or os.path.basename(finding.path or "") for finding in rest)
            yield DETAIL + printable(_tallied(re.sub(r"\d+", "*", name) for name in names))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(SHOWN).index(finding.severity))


def by_severity_and_rule(findings: Iterable[Finding]) -> dict[tuple[str, str], list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in worst_first(findings):
        groups[finding.severity, finding.rule].append(finding)
    return groups


def _capped(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Gives the first few. A single one more is given too, since it would take a line to say that it was left out."""
    return items if len(items) == most + 1 else items[:most]


def _tallied(names: Iterable[str]) -> str:
    counts = Counter(names).most_common()
    shown = [f"{count:,} {name}" if counts[0][1] > 1 else name for name, count in counts[:3]]
    return listed(shown, len(shown) + sum(count for _, count in counts[3:]))
