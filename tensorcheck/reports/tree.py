"""The text of `show`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from click import style

from tensorcheck.records.comparisons import BadValues, CloseUp, DamageMap, Histogram, TreeReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.reports import View
from tensorcheck.reports.comparisons import described
from tensorcheck.reports.findings import finding_lines, footer_lines, table_lines
from tensorcheck.reports.text import STATISTICS, totals
from tensorcheck.words import byte_size, counted, natural, number, printable, ranges, table, value_count

MAX_DEPTH, MAX_METADATA, MAX_BAD = 32, 100, 10
LEGEND = {"N": "NaN", "I": "Inf", "H": "too large", "*": "a finding's first value", "0": "all zero", ".": "sound"}


class _Subtree(NamedTuple):
    """A part of a model. Parts that are alike compare equal, whatever their place."""

    tensor: str | None  # its dtype and shape
    children: tuple[tuple[str, "_Subtree"], ...]
    values: int
    size: int


def show_lines(report: TreeReport | CloseUp, view: View) -> Iterator[str]:
    if view.quiet:
        return finding_lines(report.findings)
    if isinstance(report, TreeReport):
        return _tree_lines(report, view.in_full)
    return _close_up_lines(report, view.in_full)


def _tree_lines(report: TreeReport, every: bool) -> Iterator[str]:
    """Draws the tensors as a tree. `every` unfolds the layers, and leaves metadata whole."""
    if tensors := [tensor for file in report.files for tensor in file.tensors]:
        yield printable(report.kind)
        yield f"{style(printable(report.path), bold=True)}   {contents_of(report)}"
        root = _subtree((tensor.name.replace("/", "/.").split(".", MAX_DEPTH), tensor) for tensor in tensors)
        yield from table_lines(("name", "tensor", "values", "size"), list(_rows(root, "", 1, every)), 2)
    metadata = dict.fromkeys(item for file in report.files for item in file.metadata.items())
    shown = [(printable(key), printable(text if every else _short(text))) for key, text in metadata]
    yield from table_lines(("metadata", ""), shown, 2)
    yield from finding_lines(report.findings)
    yield from footer_lines(report)


def contents_of(report: TreeReport) -> str:
    tensors, values = [tensor for file in report.files for tensor in file.tensors], Counter[str]()
    for tensor in tensors:
        values[tensor.type_name] += tensor.count
    contents = totals(len(tensors), values, sum(file.bytes for file in report.files))
    return f"{contents} in {len(report.files):,} files" if len(report.files) > 1 else contents


def _short(text: str) -> str:
    return text if len(text) <= MAX_METADATA else f"{text[: MAX_METADATA // 2]}... ({len(text):,} characters)"


def _subtree(members: Iterable[tuple[list[str], Tensor]]) -> _Subtree:
    own, below = None, defaultdict(list)
    for parts, tensor in members:
        if parts:
            below[parts[0]].append((parts[1:], tensor))
        else:
            own = tensor
    children = tuple((name, _subtree(below[name])) for name in sorted(below, key=natural))
    values = sum(child.values for _, child in children) + (own.count if own else 0)
    size = sum(child.size for _, child in children) + (round(own.bits * own.count / 8) if own else 0)
    return _Subtree(described(own) if own else None, children, values, size)


def _folded(node: _Subtree, every: bool) -> Iterator[tuple[str, int, _Subtree]]:
    """Gives each child with its label and its count. Children that differ only by their number become one."""
    numbers: dict[tuple[str, _Subtree], list[int]] = defaultdict(list)
    for name, child in node.children:
        is_number = not every and name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))
        numbers["" if is_number else f".{name}", child] += [int(name)] if is_number else []
    for (name, child), group in numbers.items():
        label = f"[{', '.join(ranges(group))}]" if len(group) > 1 else name[1:] if name else str(group[0])
        yield label, len(group) or 1, child


def _rows(node: _Subtree, indent: str, copies: int, every: bool) -> Iterator[tuple[str, ...]]:
    """Gives the table's rows for a part of which there are so many copies. The figures cover them all."""
    for label, count, child in _folded(node, every):
        while not child.tensor:  # a chain of only children takes one row
            below = list(_folded(child, every))
            if len(below) != 1:
                break
            name, more, child = below[0]
            label, count = f"{label}{'.' * (not label.endswith('/'))}{name}", count * more
        total = copies * count
        sizes = value_count(total * child.values).split()[0], byte_size(total * child.size)
        yield indent + printable(label) + f"  x {count:,}" * (count > 1), child.tensor or "", *sizes
        yield from _rows(child, indent + "  ", total, every)


def _close_up_lines(report: CloseUp, every: bool) -> Iterator[str]:
    tensor = report.tensor
    facts = described(tensor), value_count(tensor.count), byte_size(tensor.size), f"in {printable(report.path)}"
    yield f"{style(printable(tensor.name), bold=True)}   {'  '.join(facts)}"
    if report.statistics:
        yield from table_lines(STATISTICS, [[number(getattr(report.statistics, field)) for field in STATISTICS]], 0)
    if report.histogram:
        yield ""
        yield from ("  " + line for line in _bars(report.histogram))
    if report.damage:
        yield ""
        yield from ("  " + line for line in _map_lines(report.damage))
    if report.bad and (every or report.bad.total > 1):  # a finding has the first
        yield ""
        yield from ("  " + line for line in _bad_lines(report.bad, every))
    yield from finding_lines(report.findings, lambda _: "")
    yield from footer_lines(report)


def _bars(histogram: Histogram) -> Iterator[str]:
    """Draws a histogram. A bin that is not empty always shows."""
    edges, counts = histogram
    labels = list(map(number, edges))
    if len(set(labels)) < len(set(edges)):
        labels = [f"{edge:.9g}" for edge in edges]
    rows = [(labels[i], "to", labels[i + 1], f"{count:,}") for i, count in enumerate(counts)]
    for line, count in zip(table(rows, text_columns=0), counts, strict=True):
        yield f"{line}  {'█' * round(40 * count / max(counts)) or '▏' * bool(count)}".rstrip()


def _bad_lines(bad: BadValues, every: bool) -> Iterator[str]:
    shown = bad.listed if every else bad.listed[:MAX_BAD]
    yield from (f"{kind} at {list(index)}" for index, kind in shown)
    if rest := bad.total - len(shown):
        yield f"and {rest:,} more" + ("" if every else f"; --all lists {len(bad.listed):,}")


def _map_lines(damage: DamageMap) -> Iterator[str]:
    lines, height, width = damage
    used = ", ".join(
        f"{letter} {meaning}" for letter, meaning in LEGEND.items() if any(letter in line for line in lines)
    )
    yield f"A cell is {counted(height, 'row')} by {counted(width, 'column')}: {used}"
    colours = {ord(letter): style(letter, fg="red", bold=True) for letter in "NIH*"}
    for i, line in enumerate(lines):
        yield f"{i * height:>{len(str(height * (len(lines) - 1)))}}  {line.translate(colours)}"
