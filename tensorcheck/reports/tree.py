"""The text of `show`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from click import style

from tensorcheck.records.comparisons import BadValues, CloseUp, DamageMap, TreeReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.reports.charts import bars
from tensorcheck.reports.comparisons import described
from tensorcheck.reports.findings import finding_lines, footer_lines, place_of, table_lines
from tensorcheck.reports.text import STATISTICS
from tensorcheck.words import byte_size, counted, natural, number, printable, ranges, value_count

MAX_DEPTH, MAX_METADATA, MAX_BAD = 32, 100, 10
LEGEND = {"N": "NaN", "I": "Inf", "H": "too large", "*": "a finding's first value", "0": "all zero", ".": "sound"}


class Node(NamedTuple):
    """Equal nodes stand for equal parts of a model, whatever their place."""

    tensor: str | None  # described
    children: tuple[tuple[str, "Node"], ...]
    values: int
    size: int


def show_lines(report: TreeReport | CloseUp, *, quiet: bool = False, every: bool = False) -> Iterator[str]:
    if quiet:
        return finding_lines(report.findings, place_of)
    return tree_lines(report, every=every) if isinstance(report, TreeReport) else close_up_lines(report, every)


def tree_lines(report: TreeReport, *, every: bool = False) -> Iterator[str]:
    """`every` unfolds the layers, and leaves metadata whole."""
    if tensors := [tensor for file in report.files for tensor in file.tensors]:
        yield f"{style(printable(report.path), bold=True)}   {contents_of(report)}"
        root = _node((tensor.name.replace("/", "/.").split(".", MAX_DEPTH), tensor) for tensor in tensors)
        yield from table_lines(("name", "tensor", "values", "size"), list(_rows(root, "", 1, every)), 2)
    metadata = dict.fromkeys(item for file in report.files for item in file.metadata.items())
    shown = [(printable(key), printable(text if every else _short(text))) for key, text in metadata]
    yield from table_lines(("metadata", ""), shown, 2)
    yield from finding_lines(report.findings, place_of)
    yield from footer_lines(report)


def contents_of(report: TreeReport) -> str:
    tensors, values = [tensor for file in report.files for tensor in file.tensors], Counter[str]()
    for tensor in tensors:
        values[tensor.type_name] += tensor.count
    dtypes, size = " ".join(name for name, _ in values.most_common()), sum(file.bytes for file in report.files)
    parts = counted(len(tensors), "tensor"), value_count(values.total()), dtypes, byte_size(size)
    return "  ".join(parts) + (f" in {len(report.files):,} files" if len(report.files) > 1 else "")


def _short(text: str) -> str:
    return text if len(text) <= MAX_METADATA else f"{text[: MAX_METADATA // 2]}... ({len(text):,} characters)"


def _node(members: Iterable[tuple[list[str], Tensor]]) -> Node:
    own, below = None, defaultdict(list)
    for parts, tensor in members:
        if parts:
            below[parts[0]].append((parts[1:], tensor))
        else:
            own = tensor
    children = tuple((name, _node(below[name])) for name in sorted(below, key=natural))
    values = sum(child.values for _, child in children) + (own.count if own else 0)
    size = sum(child.size for _, child in children) + (round(own.bits * own.count / 8) if own else 0)
    return Node(described(own) if own else None, children, values, size)


def _folded(node: Node, every: bool) -> Iterator[tuple[str, int, Node]]:
    """Children that differ only by their number become one, with a count."""
    numbers: dict[tuple[str, Node], list[int]] = defaultdict(list)
    for name, child in node.children:
        is_number = not every and name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))
        numbers["" if is_number else f".{name}", child] += [int(name)] if is_number else []
    for (name, child), group in numbers.items():
        label = f"[{', '.join(ranges(group))}]" if len(group) > 1 else name[1:] if name else str(group[0])
        yield label, len(group) or 1, child


def _rows(node: Node, indent: str, copies: int, every: bool) -> Iterator[tuple[str, ...]]:
    """The figures cover all copies."""
    for label, count, child in _folded(node, every):
        while not child.tensor and len(only := list(_folded(child, every))) == 1:
            ((name, more, child),) = only
            label, count = f"{label}{'.' * (not label.endswith('/'))}{name}", count * more
        total = copies * count
        sizes = value_count(total * child.values).split()[0], byte_size(total * child.size)
        yield indent + printable(label) + f"  x {count:,}" * (count > 1), child.tensor or "", *sizes
        yield from _rows(child, indent + "  ", total, every)


def close_up_lines(report: CloseUp, every: bool) -> Iterator[str]:
    tensor = report.tensor
    facts = described(tensor), value_count(tensor.count), byte_size(tensor.size), f"in {printable(report.path)}"
    yield f"{style(printable(tensor.name), bold=True)}   {'  '.join(facts)}"
    if report.statistics:
        yield from table_lines(STATISTICS, [[number(getattr(report.statistics, field)) for field in STATISTICS]], 0)
    if report.histogram:
        yield ""
        yield from ("  " + line for line in bars(report.histogram))
    if report.damage:
        yield ""
        yield from ("  " + line for line in _map_lines(report.damage))
    if report.bad and (every or report.bad.total > 1):  # a finding has the first
        yield ""
        yield from ("  " + line for line in _bad_lines(report.bad, every))
    yield from finding_lines(report.findings, lambda _: "")
    yield from footer_lines(report)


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
