"""The rules' own explanations, for the terminal and as the page of the docs."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from click import style

from tensorcheck.records import Rule

INTRODUCTION = (
    "An error fails a checkpoint, and so does a warning under `--strict`. A note never does. "
    "A pass means that no known fault was found, and not that the weights are the right ones.",
    "A matrix is a float tensor with two or more axes longer than 1. A mask holds only 0 or 1, and a fill of -Inf or "
    "the lowest float. Its name matters only where its values leave a doubt.",
)


def gist(rule: Rule) -> str:
    return rule.finds.partition(". ")[0].removesuffix(".")


def overview_lines(chapters: Mapping[str, Sequence[Rule]]) -> Iterator[str]:
    for title, rules in chapters.items():
        yield style(title, bold=True)
        for rule in rules:
            yield f"  {rule.name:19}{rule.severity:9}{textwrap.shorten(gist(rule), 70, placeholder=' ...')}"
    for paragraph in (*INTRODUCTION, "`tensorcheck rules RULE` explains one."):
        yield from ("", *textwrap.wrap(paragraph, 100))


def rule_lines(rule: Rule) -> Iterator[str]:
    yield f"{style(rule.name, bold=True)}  ({rule.severity})"
    yield from _explanation(rule, 100)


def markdown_lines(chapters: Mapping[str, Sequence[Rule]]) -> Iterator[str]:
    yield from ("# Rules", "", "<!-- Written by `make docs` from the rules' source. -->", "")
    yield "`tensorcheck rules RULE` prints the same text. A [policy](policy.md) can change severities and thresholds."
    for paragraph in INTRODUCTION:
        yield from ("", *textwrap.wrap(paragraph, 120))
    for title, rules in chapters.items():
        yield from ("", f"## {title}")
        for rule in rules:
            yield from ("", f"### `{rule.name}` ({rule.severity})", *_explanation(rule, 120))


def _explanation(rule: Rule, width: int) -> Iterator[str]:
    for paragraph in (rule.finds, rule.advice):
        yield from ("", *textwrap.wrap(paragraph, width, break_on_hyphens=False))
    if rule.thresholds:
        yield ""
        yield from (f"- `{limit.name} = {limit.default:g}`: {limit.meaning}" for limit in rule.thresholds)
