"""Plots as SVG. Norms and divergences span orders of magnitude, so their axes are logarithmic."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from tensorcheck.records.comparisons import Histogram
from tensorcheck.words import number, printable

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 300, 62, 620, 16, 262
MAX_SERIES, MAX_POINTS = 10, 300
_LAYER = re.compile(r"(?<=[._])\d{1,6}(?=[._]|\Z)|\A\d{1,6}(?=\.)", re.ASCII)


class Point(NamedTuple):
    x: int
    y: float
    label: str
    is_bad: bool = False


def by_layer(title: str, y_title: str, values: Iterable[tuple[str, float, float, bool]]) -> str:
    """From each tensor's name, claim to be drawn, value, and whether it is bad. Of experts, the highest is drawn."""
    series: dict[str, list[Point]] = defaultdict(list)
    loose: list[Point] = []
    weight: dict[str, tuple[bool, float]] = {}
    for name, claim, value, is_bad in values:
        if layer := _LAYER.search(name):
            series[family := _LAYER.sub("*", name)].append(Point(int(layer[0]), value, name, is_bad))
            weight[family] = max(weight.get(family, (False, 0)), (is_bad, claim if claim == claim else math.inf))
        else:
            loose.append(Point(len(loose), value, name, is_bad))
    rest = [point for points in series.values() for point in points]
    if len(loose) > len(rest) or not any(point.y for point in rest):
        points = [point._replace(x=i) for i, point in enumerate([*loose, *rest])]
        return lines(title.replace("by layer", "by tensor"), "tensor", y_title, {"tensors": points})
    notes = [f"outside the layers: {p.label} {number(p.y)}" for p in sorted(loose, key=_badness, reverse=True)[:2]]
    ranked = sorted(series, key=weight.__getitem__, reverse=True)
    return lines(title, "layer", y_title, {family: series[family] for family in ranked}, notes)


def lines(
    title: str, x_title: str, y_title: str, series: Mapping[str, Sequence[Point]], notes: Sequence[str] = ()
) -> str:
    """A value that is not finite is a cross at the top, and 0 lies on the axis."""
    drawn = {name: _thinned(points) for name, points in list(series.items())[:MAX_SERIES] if points}
    if not (every := [point for points in drawn.values() for point in points]):
        return ""
    logs = [math.log10(point.y) for point in every if 0 < point.y < math.inf]
    low, high = min(logs, default=0), max(logs, default=0)
    margin = max((high - low) / 20, 0.02)
    low, high = low - margin, high + margin
    first, span = min(point.x for point in every), max(point.x for point in every) - min(point.x for point in every)

    def across(x: float) -> float:
        return round(LEFT + 10 + (RIGHT - LEFT - 20) * ((x - first) / span if span else 0.5), 1)

    def up(y: float) -> float:
        share = (math.log10(y) - low) / (high - low) if 0 < y < math.inf else float(y != 0)
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    x_ticks = [(across(x), f"{x:,.0f}") for x in _even_ticks(first, first + span, 1)]
    marks = list(_axes(x_ticks, [(up(y), number(y)) for y in _log_ticks(low, high) if logs], x_title, y_title))
    for i, points in enumerate(drawn.values()):
        path = " ".join(f"{across(p.x)},{up(p.y)}" for p in points if math.isfinite(p.y))
        marks.append(f'<g class="s{i}"><polyline points="{path}"/>')
        for p in points:
            tip, x, y = f"<title>{text(p.label)}: {number(p.y)}</title>", across(p.x), up(p.y)
            if not math.isfinite(p.y):
                marks.append(f'<path class="bad" d="M{x - 5},{y - 5}l10,10m0,-10l-10,10">{tip}</path>')
            else:
                look = 'class="bad" r="5"' if p.is_bad else 'r="2.5"'
                marks.append(f'<circle {look} cx="{x}" cy="{y}">{tip}</circle>')
        marks.append("</g>")
    legend = [f'<li class="s{i}">{text(name)}</li>' for i, name in enumerate(drawn) if len(series) > 1]
    legend += [f"<li>and {len(series) - MAX_SERIES:,} more, which are not drawn</li>"] * (len(series) > MAX_SERIES)
    return _figure(title, marks, [*legend, *(f"<li>{text(note)}</li>" for note in notes)])


def distribution(title: str, x_title: str, y_title: str, histogram: Histogram, notes: Mapping[str, float]) -> str:
    """`notes` are named values to mark."""
    edges, counts = histogram
    if not counts:
        return ""
    low, high, tallest = math.log10(edges[0]), math.log10(edges[-1]), max(counts)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log10(x) - low) / (high - low), 1)

    def up(count: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP - 30) * count / tallest, 1)

    x_ticks = [(across(x), number(x)) for x in _log_ticks(low, high)]
    marks = list(_axes(x_ticks, [(up(y), f"{y:,.0f}") for y in _even_ticks(0, tallest, 1)], x_title, y_title))
    for start, stop, count in zip(edges, edges[1:], counts, strict=False):
        x, y = across(start), min(up(count), BOTTOM - bool(count))
        tip = f"<title>{number(start)} to {number(stop)}: {count:,}</title>"
        marks.append(f'<rect x="{x}" y="{y}" width="{across(stop) - x - 1:.1f}" height="{BOTTOM - y:.1f}">{tip}</rect>')
    for i, (name, x) in enumerate((name, across(x)) for name, x in notes.items() if edges[0] <= x <= edges[-1]):
        marks.append(f'<path class="note" d="M{x},{TOP + 12 * i}V{BOTTOM}"/>')
        marks.append(f'<text x="{x + 4}" y="{TOP + 12 * i + 6}">{name}</text>')
    return _figure(title, marks, [])


def text(words: str) -> str:
    return escape(printable(words))


def _badness(point: Point) -> tuple[bool, float]:
    return point.is_bad, point.y if point.y == point.y else math.inf


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The worst of those that fall together."""
    step = (max(point.x for point in points) - min(point.x for point in points)) // MAX_POINTS + 1
    ordered = sorted(points, key=_badness)
    return sorted({point.x // step: point for point in ordered}.values())


def _even_ticks(low: float, high: float, least: float) -> list[float]:
    rough = max((high - low) / 7, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Between two powers of ten."""
    low, high = max(low, -300), min(high, 300)
    if high - low > 3:
        return [10.0**power for power in _even_ticks(low, high, 1)]
    if high - low < 0.8:
        return _even_ticks(10**low, 10**high, 1e-305) if low < high else []
    ticks = (factor * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for factor in (1, 2, 5))
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _axes(
    x_ticks: Iterable[tuple[float, str]], y_ticks: Iterable[tuple[float, str]], x_title: str, y_title: str
) -> Iterator[str]:
    yield f'<path class="grid" d="M{LEFT},{BOTTOM}H{RIGHT}"/>'
    for y, label in y_ticks:
        yield f'<path class="grid" d="M{LEFT},{y}H{RIGHT}"/>'
        yield f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>'
    yield from (f'<text x="{x}" y="{BOTTOM + 16}" text-anchor="middle">{label}</text>' for x, label in x_ticks)
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 4}" text-anchor="middle">{x_title}</text>'
    yield f'<text transform="translate(10,{(TOP + BOTTOM) // 2}) rotate(-90)" text-anchor="middle">{y_title}</text>'


def _figure(title: str, marks: Iterable[str], legend: Iterable[str]) -> str:
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{text(title)}">{"".join(marks)}</svg>'
    return f'<figure><figcaption>{text(title)}</figcaption>{svg}<ul class="legend">{"".join(legend)}</ul></figure>'
