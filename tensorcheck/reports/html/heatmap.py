"""The map of a whole model: layers across, kinds of tensor down, and a block for each stack."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorcheck.records import Finding
from tensorcheck.reports.html.markup import figure, key, level_of, shortened, text
from tensorcheck.reports.html.stacks import UNREAD, MapBlock, MapRow, Mark, arrange, badness
from tensorcheck.words import listed, number

SHADES = 10  # as in the style sheet
REACH = 3  # the powers of ten that the colours may cover on each side of the median
FAULTS_REACH = 0.5  # and above the tensors that have no fault
LOWEST_SHARE = 0.05  # of the cells, which may lie below the scale
LEAST_SPAN = 0.1  # in powers of ten, so that noise does not take all the colours
MAX_TICKS, MAX_LABEL = 12, 90
NARROW = 12  # the columns that fit beside their labels on a phone


class Quantity(NamedTuple):
    name: str
    zero: str  # what a value of 0 means
    spell: Callable[[float], str] = number


class Shades(NamedTuple):
    """A logarithmic scale of colours between two powers of ten."""

    low: float
    high: float

    def look_of(self, value: float | str) -> str:
        if isinstance(value, str):
            return "unread" if value == UNREAD else "blank"
        if not 0 < value < math.inf:
            return "zero" if value <= 0 else "wild"
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return f"h{max(0, min(int(share * SHADES), SHADES - 1))}"


def heat_map(title: str, quantity: Quantity, marks: Iterable[Mark], unplaced: Iterable[Finding] = ()) -> str:
    """Draws the map. `unplaced` findings name no tensor, and get a block of their own so that none is missed."""
    stacks = arrange(marks)
    if not stacks:
        return ""
    cells = [cell for stack in stacks for row in stack.rows for cell in row.cells if cell]
    shown = [_worst(cell) for cell in cells]
    logs = _logs(shown)
    matrices = [mark for mark in shown if mark.is_a_matrix]
    scaled = matrices if len(_logs(matrices)) > 1 else shown  # biases and norms would take up most of the colours
    shades, faults = _shades(_logs(scaled) or [0], _logs(mark for mark in scaled if not mark.level)), _by_rule(unplaced)
    if faults:
        stacks.insert(0, MapBlock("other findings", (), [MapRow(mark.name, [[mark]]) for mark in faults]))
    legend = [_ramp(shades, logs, quantity)] if logs else []
    legend += _keys(shown, {mark.level for mark in (*shown, *faults)}, shades, quantity)
    note = "Layers run across, and kinds of tensor down." if any(stack.layers for stack in stacks) else ""
    if any(len(cell) > 1 for cell in cells):
        note += " Where tensors share a cell, it shows the worst fault, or else the highest value."
    return figure("map", title, "".join(_block(stack, shades, quantity) for stack in stacks), legend, note.strip())


def _by_rule(findings: Iterable[Finding]) -> list[Mark]:
    rules: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.severity != "note":
            rules[finding.rule].append(finding)
    return [Mark(rule, "", level_of(own), listed([f.problem for f in own])) for rule, own in rules.items()]


def _logs(marks: Iterable[Mark]) -> list[float]:
    return [math.log10(value) for _, value, *_ in marks if not isinstance(value, str) and 0 < value < math.inf]


def _shades(logs: Sequence[float], of_sound: Sequence[float]) -> Shades:
    """Fits the scale. Outliers take the colour of an end, since they would flatten all the rest."""
    usual = sorted(of_sound if 2 * len(of_sound) > len(logs) else logs)
    middle = usual[len(usual) // 2]
    low = max(usual[int(LOWEST_SHARE * len(usual))], middle - REACH)
    high = min(max(logs), usual[-1] + FAULTS_REACH, middle + REACH)
    return Shades(min(low, high - LEAST_SPAN), high)


def _ramp(shades: Shades, logs: Sequence[float], quantity: Quantity) -> str:
    low, high = (quantity.spell(float(f"{10 ** min(power, 308):.3g}")) for power in shades)
    low, high = ("≤ " if min(logs) < shades.low else "") + low, ("≥ " if max(logs) > shades.high else "") + high
    swatches = "".join(f'<i class="h{shade}"></i>' for shade in range(SHADES))
    return f'<li class="ramp">{quantity.name} (log scale): <span>{low} {swatches} {high}</span></li>'


def _keys(shown: Sequence[Mark], levels: set[str], shades: Shades, quantity: Quantity) -> Iterator[str]:
    """Explains the marks that the map has, and no others."""
    looks = {shades.look_of(mark.value) for mark in shown} | levels
    reasons = ", ".join(sorted({mark.value for mark in shown if isinstance(mark.value, str)} - {UNREAD}))
    meanings = {"zero": quantity.zero, "wild": "NaN or Inf", "unread": UNREAD, "blank": reasons}
    meanings |= {"error": "error", "warning": "warning"}
    return (key(look, meaning) for look, meaning in meanings.items() if look in looks)


def _block(stack: MapBlock, shades: Shades, quantity: Quantity) -> str:
    columns = max(len(row.cells) for row in stack.rows)
    lines = [f"<h3>{text(shortened(stack.title, MAX_LABEL))}</h3>"]
    if stack.layers:
        lines.append(ticks_of(stack.layers, MAX_TICKS))
    for label, cells in stack.rows:
        strip = "".join(_cell(cell, shades, quantity) for cell in cells) + "<i></i>" * (columns - len(cells))
        if columns == 1:
            strip += f"<small>{text(_spelled(_worst(cells[0]), quantity))}</small>"
        wrapped = text(shortened(label, MAX_LABEL)).replace(".", ".<wbr>")
        lines.append(f"<span>{wrapped}</span><div>{strip}</div>")
    return f'<div class="stack{" wide" if columns > NARROW else ""}">{"".join(lines)}</div>'


def ticks_of(labels: Sequence[object], most: int) -> str:
    """Gives a stack's first row, which labels some of its columns."""
    step = next(step for step in (1, 2, 4, 5, 8, 10, 16, 20, len(labels)) if len(labels) <= step * most)
    ticks = (f"<b>{'' if i % step else label}</b>" for i, label in enumerate(labels))
    return f'<span></span><div class="ticks">{"".join(ticks)}</div>'


def _cell(marks: Sequence[Mark], shades: Shades, quantity: Quantity) -> str:
    if not marks:
        return "<i></i>"
    worst = _worst(marks)
    tip = f"{worst.name}: {'; '.join(filter(None, (_spelled(worst, quantity), worst.remark)))}"
    if len(marks) > 1:
        faulty = sum(bool(mark.level) for mark in marks)
        tip += f" (the worst of {len(marks):,}{f', of which {faulty:,} have faults' if faulty > 1 else ''})"
    look = f"{shades.look_of(worst.value)} {worst.level}".strip()
    return f'<i class="{look}" title="{text(tip)}"></i>'


def _worst(marks: Sequence[Mark]) -> Mark:
    return max(marks, key=badness)


def _spelled(mark: Mark, quantity: Quantity) -> str:
    return mark.value if isinstance(mark.value, str) else quantity.spell(mark.value)
