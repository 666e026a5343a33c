"""One self-contained file. Tables are data, of which the script draws the first rows, and more on request."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

from click import unstyle

from tensorcheck.records import Finding, JobReport
from tensorcheck.reports.findings import by_severity_and_rule, footer_lines, why_incomplete
from tensorcheck.reports.html.markup import level_of, text
from tensorcheck.reports.json.writer import text_of
from tensorcheck.words import printable

SHOWN = 5  # findings of one rule, or things that were not checked, outside the table of all

# Names and prose are wrapped. A tally is a count whose heading the filter takes for a word of the rows where it is
# not 0, and which is left out if it is 0 in all.
ColumnKind = Literal["name", "prose", "text", "shape", "count", "tally", "number", "percent", "cosine"]


class DataTable(NamedTuple):
    """Rows for the script to draw. Each is its `Level` and then its cells. A column with no cells is left out."""

    title: str
    columns: Mapping[str, ColumnKind]
    rows: Iterable[Sequence[object]]
    note: str = ""


class Heading(NamedTuple):
    command: str
    subject: str  # a short name of the model, for the browser's tab
    summary: str
    facts: Mapping[str, str]
    passes_as: str = "pass"  # unless the command did too little to say so

    def outcome_of(self, report: JobReport) -> str:
        return self.passes_as if report.passed else report.verdict


def page(
    report: JobReport,
    heading: Heading,
    figures: Iterable[str],
    tables: Iterable[DataTable],
    lead: DataTable | None = None,
) -> Iterator[str]:
    """Gives the whole page. `lead` is a table that comes before the findings."""
    style, script = _source("page.css", "figures.css"), _source("page.js")
    allowed = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    yield '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
    title = f"{heading.outcome_of(report).upper()}: {heading.subject} - tensorcheck {heading.command}"
    yield f"<title>{text(title)}</title>"
    yield f"<style>{style}</style>"
    yield from _header(report, heading)
    if lead:
        yield from _table(lead)
    groups = by_severity_and_rule(report.findings)
    yield from (_card(*key, group) for key, group in groups.items())
    yield f'<div class="figures">{"".join(figures)}</div>'
    for table in tables:
        yield from _table(table)
    if any(len(group) > len(_alike(group)[:SHOWN]) for group in groups.values()):
        columns: dict[str, ColumnKind] = {"tensor": "name", "severity": "text", "rule": "text", "problem": "prose"}
        rows = (
            (level_of(own), own[0].tensor, *key, own[0].problem, ", ".join(f.path for f in own if f.path))
            for key, group in groups.items()
            for own in _alike(group)
        )
        yield from _table(DataTable("All findings", columns | {"path": "name"}, rows))
    yield '<output id="tip" hidden></output><noscript><p>The tables need JavaScript.</p></noscript>'
    yield f"<script>{script}</script>\n</html>"


def _header(report: JobReport, heading: Heading) -> Iterator[str]:
    yield f"<header><p>tensorcheck {heading.command}</p>"
    outcome = heading.outcome_of(report)
    look = outcome if outcome == report.verdict else "neutral"
    yield f'<h1><b class="{look}">{outcome}</b> {text(heading.summary)}</h1>'
    terms = (f"<div><dt>{text(name)}</dt><dd>{text(fact)}</dd></div>" for name, fact in heading.facts.items())
    yield f"<dl>{''.join(terms)}</dl>"
    gaps = [f"not checked: {cause}" for cause in why_incomplete(report)]
    notes = [f"<li>{text(note)}</li>" for note in (*gaps[:SHOWN], *map(unstyle, footer_lines(report)))]
    if rest := "".join(f"<li>{text(gap)}</li>" for gap in gaps[SHOWN:]):
        summary = f"<summary>not checked: {len(gaps) - SHOWN:,} more</summary>"
        notes.insert(SHOWN, f"<li><details>{summary}<ul>{rest}</ul></details></li>")
    yield f'<ul class="notes">{"".join(notes)}</ul></header>'


def _alike(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups findings, so that a problem is told once however many saves or files have it."""
    alike: dict[tuple[str | None, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.tensor, finding.problem), []).append(finding)
    return list(alike.values())


def _card(severity: str, rule: str, findings: Sequence[Finding]) -> str:
    shown, items = _alike(findings)[:SHOWN], []
    for first, *others in shown:
        place = text(first.path or "") + (f" and {len(others):,} more" if others else "")
        items.append(f"<li><code>{text(first.tensor or '')}</code> {text(first.problem)} <small>{place}</small></li>")
    if rest := len(findings) - sum(map(len, shown)):
        items.append(f"<li>and {rest:,} more, in the last table</li>")
    advice = "".join(f"<p>{text(advice)}</p>" for advice in dict.fromkeys(first.advice for first, *_ in shown))
    advice = re.sub(r"`([^`<]+)`", r"<code>\1</code>", advice)
    heading = f"<h2><b>{severity}</b> {rule}</h2>"
    return f'<section class="finding {severity}">{heading}<ul>{"".join(items)}</ul>{advice}</section>'


def _table(table: DataTable) -> Iterator[str]:
    """Gives a table as JSON. No `<` is left in the data, so nothing in a name can end its element."""
    note = f"<p>{text(table.note)}</p>" if table.note else ""
    yield f'<section class="table" hidden><h2>{text(table.title)}</h2>{note}<script type="application/json">'
    yield f"[{text_of(list(table.columns.items()))}"
    for row in table.rows:
        cells = [printable(cell) if cell and isinstance(cell, str) else cell for cell in row]
        yield "," + text_of(cells).replace("<", "\\u003c")
    yield "]</script></section>"


def _source(*names: str) -> str:
    return "".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)


def _digest(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
