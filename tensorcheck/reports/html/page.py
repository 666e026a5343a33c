"""One self-contained file. Tables are data, of which the script draws only the rows that are in view."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

from click import unstyle

from tensorcheck.records import Finding, JobReport
from tensorcheck.reports.findings import complaint, footer_lines, worst_first
from tensorcheck.reports.html.plots import text
from tensorcheck.reports.json.writer import text_of
from tensorcheck.words import printable

SHOWN = 5  # findings of one rule, outside the table of all

Kind = Literal["name", "text", "count", "number", "percent", "cosine"]


class Table(NamedTuple):
    """A row begins with whether it is bad, and has a cell for each column after that."""

    title: str
    columns: Mapping[str, Kind]
    rows: Iterable[Sequence[object]]


def page(
    command: str,
    report: JobReport,
    summary: str,
    facts: Mapping[str, str],
    plots: Iterable[str],
    tables: Iterable[Table],
) -> Iterator[str]:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    allowed = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    yield '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
    yield f"<title>{report.verdict.upper()}: tensorcheck {command}</title>\n<style>{style}</style>"
    yield f"<header><p>tensorcheck {command}</p>"
    yield f'<h1><b class="{report.verdict}">{report.verdict}</b> {text(summary)}</h1>'
    terms = (f"<div><dt>{text(name)}</dt><dd>{text(fact)}</dd></div>" for name, fact in facts.items())
    yield f"<dl>{''.join(terms)}</dl>"
    notes = [f"not checked: {complaint(gap)}" for gap in report.not_checked if gap.blocking]
    notes += map(unstyle, footer_lines(report))
    yield f'<ul class="notes">{"".join(f"<li>{text(note)}</li>" for note in notes)}</ul></header>'
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in worst_first(report.findings):
        groups[finding.severity, finding.rule].append(finding)
    yield from (_card(*key, group) for key, group in groups.items())
    yield f'<div class="plots">{"".join(plots)}</div>'
    for table in tables:
        yield from _table(table)
    if any(len(group) > SHOWN for group in groups.values()):
        columns: dict[str, Kind] = {
            "severity": "text",
            "rule": "text",
            "tensor": "name",
            "problem": "name",
            "path": "name",
        }
        rows = (
            (report.fails_on(f), f.severity, f.rule, f.tensor, f.problem, f.path) for f in worst_first(report.findings)
        )
        yield from _table(Table("All findings", columns, rows))
    yield f"<noscript><p>The tables need JavaScript.</p></noscript>\n<script>{script}</script>\n</html>"


def _card(severity: str, rule: str, findings: Sequence[Finding]) -> str:
    items = [
        f"<li><code>{text(f.tensor or '')}</code> {text(f.problem)} <small>{text(f.path or '')}</small></li>"
        for f in findings[:SHOWN]
    ]
    items += [f"<li>and {len(findings) - SHOWN:,} more, in the last table</li>"] * (len(findings) > SHOWN)
    advice = "".join(f"<p>{text(advice)}</p>" for advice in dict.fromkeys(f.advice for f in findings[:SHOWN]))
    heading = f"<h2><b>{severity}</b> {rule}</h2>"
    return f'<section class="finding {severity}">{heading}<ul>{"".join(items)}</ul>{advice}</section>'


def _table(table: Table) -> Iterator[str]:
    """No `<` is left in the data, so nothing in a name can end its element."""
    yield f'<section class="table" hidden><h2>{text(table.title)}</h2><script type="application/json">'
    yield f"[{text_of(list(table.columns.items()))}"
    for row in table.rows:
        yield "," + text_of([printable(cell) if isinstance(cell, str) else cell for cell in row]).replace(
            "<", "\\u003c"
        )
    yield "]</script></section>"


def _digest(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
