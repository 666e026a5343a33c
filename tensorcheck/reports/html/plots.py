"""Plots as SVG. Places across are percentages and nothing is scaled, so text keeps its size on any screen."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from tensorcheck.records.comparisons import Histogram
from tensorcheck.reports.html.markup import figure, key, text
from tensorcheck.words import number, rounded

HEIGHT, TOP, BOTTOM = 250, 24, 210
LANE = 24  # the height of a line for the values that the axis cannot hold
MAX_SERIES, MAX_POINTS = 8, 300  # the style sheet has a colour for each series
FLAGS = {"good": "last good", "warning": "warning, or not for resuming", "error": "failed"}
GLYPHS = {"good": "✓", "warning": "!", "error": "\N{MULTIPLICATION SIGN}"}
SIGN_WIDTH = 4  # in percent of a plot
LIMIT = 1e300  # beyond it, and below its inverse, the arithmetic of ticks would overflow
MAX_TICKS = 4  # as many as fit across a phone
LEAST_SPAN = 0.02  # as a share of the values, so that noise stays flat


class _Scale(NamedTuple):
    """Where values fall on an axis. If it is logarithmic, its ends are exponents of ten."""

    low: float
    high: float
    is_log: bool = False

    def share(self, value: float) -> float:
        """Gives 0 at the low end, and 1 at the high."""
        place = _log(value) if self.is_log else _bounded(value)
        return (place - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        low, high = self.low, self.high
        if not self.is_log:
            return _even_ticks(low, high)
        if high - low > 2:
            return [10.0**power for power in _even_ticks(low, high, 1) if abs(power) < 308]
        if high - low < 0.8:
            return _even_ticks(10**low, 10**high)
        factors = (1, 2, 5) if high - low < 1.5 else (1, 3)
        ticks = (factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in factors)
        return [tick for tick in ticks if low <= math.log10(tick) <= high]

    def titled(self, title: str) -> str:
        return f"{title} (log scale)" if self.is_log else title


def _scale_for(values: Sequence[float]) -> _Scale:
    """Fits a scale to finite values. It is logarithmic if none is negative, and those above 0 span a factor of ten."""
    positive = [value for value in values if value > 0]
    if positive and min(values) >= 0 and _log(max(positive)) - _log(min(positive)) >= 1:
        low, high = _log(min(positive)), _log(max(positive))
        return _Scale(low - (high - low) / 20, high + (high - low) / 20, True)
    low, high = _bounded(min(values, default=0)), _bounded(max(values, default=0))
    margin = max((high - low) / 20, LEAST_SPAN / 2 * abs(high), 1 / LIMIT) if low or high else 1
    return _Scale(max(low - margin, 0) if low >= 0 else low - margin, high + margin)


def _even_ticks(low: float, high: float, least: float = 1 / LIMIT) -> list[float]:
    """Gives round numbers that are at least `least` apart."""
    rough = max((high - low) / (MAX_TICKS + 1), least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _bounded(value: float) -> float:
    return max(-LIMIT, min(value, LIMIT))


def _log(value: float) -> float:
    return math.log10(max(_bounded(value), 1 / LIMIT))


class SavePoint(NamedTuple):
    """One save, on the axis across."""

    name: str
    tick: str
    flag: Literal["", "good", "warning", "error"]
    remark: str


class _Heights:
    """Gives every value a height: on the axis, or in a labelled lane above or below it."""

    def __init__(self, values: Sequence[float | None]) -> None:
        finite = [value for value in values if value is not None and math.isfinite(value)]
        self.axis, self.has_scale = _scale_for(finite), bool(finite)
        used = set(map(self.lane_of, values))
        self.lanes, self.top, self.bottom = dict[str, float](), TOP, BOTTOM
        if "NaN/Inf" in used:
            self.lanes["NaN/Inf"], self.top = TOP + LANE / 3, TOP + LANE
        for lane in filter(used.__contains__, ("no value", "0")):
            self.lanes[lane], self.bottom = self.bottom - LANE / 3, self.bottom - LANE

    def lane_of(self, value: float | None) -> str | None:
        if value is None or not math.isfinite(value):
            return "no value" if value is None else "NaN/Inf"
        return "0" if self.axis.is_log and not value else None

    def of(self, value: float | None) -> float:
        if lane := self.lane_of(value):
            return self.lanes[lane]
        return round(self.bottom - (self.bottom - self.top) * self.axis.share(value or 0), 1)

    def marks(self) -> Iterator[str]:
        yield from (_level("grid", self.of(tick), number(tick)) for tick in self.axis.ticks() if self.has_scale)
        yield from (_level("lane", height, lane) for lane, height in self.lanes.items())


def history(
    title: str, x_title: str, y_title: str, saves: Sequence[SavePoint], series: Mapping[str, Sequence[float | None]]
) -> str:
    """Draws series that have a value for each save. One without a name is left out of the legend."""
    if not saves or not series:
        return ""
    drawn = dict(list(series.items())[:MAX_SERIES])
    heights = _Heights([value for values in drawn.values() for value in values])
    across = [round(100 * (i + 0.5) / len(saves), 2) for i in range(len(saves))]
    length = math.ceil(len(saves) / MAX_POINTS)
    runs = [range(start, min(start + length, len(saves))) for start in range(0, len(saves), length)]
    labelled = range(len(saves) - 1, -1, -math.ceil(len(saves) / MAX_TICKS))  # from the last, which matters most
    x_ticks = [(across[i], saves[i].tick) for i in reversed(labelled)]
    marks = [*heights.marks(), *_frame(x_ticks, x_title, heights.axis.titled(y_title))]
    marks += _flags(saves)
    for colour, (name, values) in enumerate(drawn.items()):
        kept = [max(run, key=lambda i: _height_rank(values[i])) for run in runs]
        marks.append(f'<g class="series s{colour}">')
        for i, j in pairwise(kept):
            if not heights.lane_of(values[i]) and not heights.lane_of(values[j]):
                y1, y2 = heights.of(values[i]), heights.of(values[j])
                marks.append(f'<line x1="{across[i]}%" x2="{across[j]}%" y1="{y1}" y2="{y2}"/>')
        for i in kept:
            value = "no value" if values[i] is None else number(values[i])
            tip = text(f"{' in '.join(filter(None, (name, saves[i].name)))}: {value}")
            look = ' class="hollow" r="4"' if heights.lane_of(values[i]) else ' r="3"'
            marks.append(f'<circle{look} cx="{across[i]}%" cy="{heights.of(values[i])}"><title>{tip}</title></circle>')
        marks.append("</g>")
    legend = [key(f"s{colour}", name) for colour, name in enumerate(drawn) if name]
    legend += (key(flag, meaning) for flag, meaning in FLAGS.items() if any(save.flag == flag for save in saves))
    notes = [f"It draws the first {MAX_SERIES} of {len(series):,}."] if len(series) > MAX_SERIES else []
    notes += [f"Each point is the highest of {length:,} saves."] if length > 1 else []
    return figure("plot", title, _svg(marks), legend, " ".join(notes))


def _flags(saves: Sequence[SavePoint]) -> Iterator[str]:
    """Shades each stretch of saves that are flagged alike. The last good one is drawn on top."""
    stretches = [list(own) for _, own in groupby(range(len(saves)), lambda i: saves[i].flag)]
    width, signed = 100 / len(saves), dict.fromkeys(FLAGS, -math.inf)
    for places in sorted(stretches, key=lambda places: saves[places[0]].flag == "good"):
        first, left = saves[places[0]], places[0] * width
        if not first.flag:
            continue
        names = first.name + (f" to {saves[places[-1]].name}" if len(places) > 1 else "")
        parts = [f"<title>{text(names)}: {text(first.remark or FLAGS[first.flag])}</title>"]
        parts.append(
            f'<rect x="{left:.2f}%" width="{len(places) * width:.2f}%" y="{TOP - 6}" height="{BOTTOM - TOP + 6}"/>'
        )
        if left - signed[first.flag] >= SIGN_WIDTH:
            signed[first.flag], middle = left, f"{left + width / 2:.2f}%"
            anchor = "middle" if width >= SIGN_WIDTH else "end" if first.flag == "good" else "start"
            parts.append(f'<line x1="{middle}" x2="{middle}" y1="{TOP - 6}" y2="{BOTTOM}"/>')
            parts.append(f'<text x="{middle}" y="{TOP - 10}" text-anchor="{anchor}">{GLYPHS[first.flag]}</text>')
        yield f'<g class="flag {first.flag}">{"".join(parts)}</g>'


def distribution(
    title: str, x_title: str, y_title: str, histogram: Histogram, notes: Mapping[str, float], *, is_log: bool
) -> str:
    """Draws bins of one width, on a logarithmic scale if `is_log`. `notes` are named values to mark."""
    edges, counts = histogram
    if not any(counts):
        return ""
    tallest, width = max(counts), 100 / len(counts)

    def up(count: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * count / tallest, 1)

    axis = _Scale(math.log10(edges[0]), math.log10(edges[-1]), True) if is_log else _Scale(edges[0], edges[-1])
    if is_log:
        x_ticks = [(round(100 * axis.share(x), 2), number(x)) for x in axis.ticks()]
    else:
        x_ticks = [(i * width, number(edges[i])) for i in sorted({0, len(counts) // 2, len(counts)})]
    marks = [_level("grid", up(y), rounded(int(y), ("", "K", "M", "B", "T"))) for y in _even_ticks(0, tallest, 1)]
    marks += _frame(x_ticks, axis.titled(x_title), y_title)
    for i, count in enumerate(counts):
        y = min(up(count), BOTTOM - 2 * bool(count))  # a bin that is not empty always shows
        box = f'x="{i * width:.2f}%" y="{y}" width="{0.92 * width:.2f}%" height="{BOTTOM - y:.1f}"'
        marks.append(f"<rect {box}><title>{number(edges[i])} to {number(edges[i + 1])}: {count:,}</title></rect>")
    legend = []
    for colour, (name, value) in enumerate(notes.items(), 1):
        if edges[0] <= value <= edges[-1]:
            x = round(100 * axis.share(value), 2)
            marks.append(f'<line class="note s{colour}" x1="{x}%" x2="{x}%" y1="{TOP - 6}" y2="{BOTTOM}"/>')
            legend.append(key(f"s{colour}", f"{name} {number(value)}"))
    return figure("plot", title, _svg(marks), legend)


def _height_rank(value: float | None) -> float:
    return -math.inf if value is None else value if math.isfinite(value) else math.inf


def _level(look: str, y: float, label: str) -> str:
    line = f'<line class="{look}" x2="100%" y1="{y}" y2="{y}"/>'
    return f'{line}<text class="tick" x="-6" y="{y}" text-anchor="end" dominant-baseline="middle">{label}</text>'


def _frame(x_ticks: Iterable[tuple[float, str]], x_title: str, y_title: str) -> Iterator[str]:
    yield f'<line class="grid" x2="100%" y1="{BOTTOM}" y2="{BOTTOM}"/>'
    yield from (f'<text x="{x}%" y="{BOTTOM + 16}" text-anchor="middle">{text(label)}</text>' for x, label in x_ticks)
    yield f'<text x="50%" y="{HEIGHT - 4}" text-anchor="middle">{x_title}</text>'
    yield f'<text transform="translate(-66,{(TOP + BOTTOM) // 2}) rotate(-90)" text-anchor="middle">{y_title}</text>'


def _svg(marks: Iterable[str]) -> str:
    return f'<svg width="100%" height="{HEIGHT}">{"".join(marks)}</svg>'
