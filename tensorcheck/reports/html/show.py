"""The HTML of `show`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tensorcheck.records import Finding
from tensorcheck.records.comparisons import CloseUp, DamageMap, TreeReport
from tensorcheck.reports import View, tree
from tensorcheck.reports.comparisons import described
from tensorcheck.reports.html import plots
from tensorcheck.reports.html.heatmap import Quantity, heat_map, ticks_of
from tensorcheck.reports.html.markup import figure, key, level_of, model_name, shared_folder
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.scan import norm_of
from tensorcheck.reports.html.stacks import UNREAD, Mark
from tensorcheck.reports.text import STATISTICS
from tensorcheck.words import byte_size, counted, natural, number, value_count

SIZE = Quantity("size", "empty", lambda count: value_count(round(count)))
COLUMN_TICKS = 4  # as many as fit across a phone
LOOKS = {"N": "nan", "I": "inf", "H": "huge", "*": "wild", "0": "zero", ".": "blank"}  # of a damage map's letters


def show_lines(report: TreeReport | CloseUp, view: View) -> Iterator[str]:
    return _tree_lines(report) if isinstance(report, TreeReport) else _close_up_lines(report)


def _tree_lines(report: TreeReport) -> Iterator[str]:
    findings: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        findings[finding.tensor].append(finding)
    unplaced, levels = findings.pop(None, []), {name or "": level_of(own) for name, own in findings.items()}
    folder, has_files = shared_folder([file.path for file in report.files]), len(report.files) > 1
    homes = [(t, file.path.removeprefix(folder) if has_files else None) for file in report.files for t in file.tensors]
    homes.sort(key=lambda home: natural(home[0].name))
    counts: dict[str, float | str] = {**dict.fromkeys(levels, UNREAD), **{t.name: t.count for t, _ in homes}}
    marks = (Mark(name, count, levels.get(name, "")) for name, count in counts.items())
    columns: dict[str, ColumnKind] = {"tensor": "name", "dtype": "text", "shape": "shape", "values": "count"}
    columns |= {"bytes": "count", "file": "name"}
    rows = (
        (levels.get(t.name, ""), t.name, t.type_name, t.shape, t.count, round(t.bits * t.count / 8), file)
        for t, file in homes
    )
    metadata = dict.fromkeys(("", *item) for file in report.files for item in file.metadata.items())
    tables = [DataTable("Tensors", columns, rows), DataTable("Metadata", {"key": "name", "value": "prose"}, metadata)]
    facts = {"is": report.kind, "holds": tree.contents_of(report)} if homes else {}
    heading = Heading("show", model_name(report.path), report.path, facts, passes_as="no value read")
    return page(report, heading, [heat_map("The whole model", SIZE, marks, unplaced)], tables)


def _close_up_lines(report: CloseUp) -> Iterator[str]:
    tensor, figures, tables = report.tensor, [], []
    facts = {"in": report.path, "holds": f"{described(tensor)}  {value_count(tensor.count)}  {byte_size(tensor.size)}"}
    if found := report.statistics:
        found = replace(found, l1=norm_of(found, found.l1), l2=norm_of(found, found.l2))
        facts |= {field: number(getattr(found, field)) for field in STATISTICS}
    if report.histogram:
        figures.append(plots.distribution("The finite values", "value", "count", report.histogram, {}, is_log=False))
    if report.damage:
        figures.append(_damage(report.damage))
    if bad := report.bad:
        rows = (("", index, kind) for index, kind in bad.listed)
        note = f"These are the first of {bad.total:,}." if bad.total > len(bad.listed) else ""
        tables.append(DataTable("Bad values", {"at": "text", "kind": "text"}, rows, note))
    heading = Heading("show", f"{tensor.name} in {model_name(report.path)}", tensor.name, facts)
    return page(report, heading, figures, tables)


def _damage(damage: DamageMap) -> str:
    lines, height, width = damage
    strips = [ticks_of(range(0, width * len(lines[0]), width), COLUMN_TICKS)]
    for row, line in enumerate(lines):
        top = row * height
        cells = (
            f'<i class="{LOOKS[letter]}" title="{tree.LEGEND[letter]}, from row {top}, column {i * width}"></i>'
            for i, letter in enumerate(line)
        )
        strips.append(f"<span>{top}</span><div>{''.join(cells)}</div>")
    legend = (key(look, tree.LEGEND[letter]) for letter, look in LOOKS.items() if letter in "".join(lines))
    note = f"A cell is {counted(height, 'row')} by {counted(width, 'column')}, and shows the worst of its values."
    return figure("damage", "Where the damage lies", f'<div class="stack">{"".join(strips)}</div>', legend, note)
