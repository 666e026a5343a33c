"""Plots as SVG. Places across are percentages and nothing is scaled, so text keeps its size on any screen."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from tensorcheck.records.comparisons import Histogram
from tensorcheck.reports.html.axes import MAX_TICKS, Axis, axis_for, even_ticks
from tensorcheck.reports.html.markup import figure, key, text
from tensorcheck.words import number, rounded

HEIGHT, TOP, BOTTOM = 250, 24, 210
LANE = 24  # the height of a line for the values that the axis cannot hold
MAX_SERIES, MAX_POINTS = 8, 300  # the style sheet has a colour for each series
FLAGS = {"good": "last good", "warning": "warning, or not for resuming", "error": "failed"}  # the worst last
GLYPHS = {"good": "✓", "warning": "!", "error": "\N{MULTIPLICATION SIGN}"}


class Stop(NamedTuple):
    """One save, on the axis across."""

    name: str
    tick: str
    flag: Literal["", "good", "warning", "error"]
    remark: str


class _Heights:
    """Gives every value a height: on the axis, or in a labelled lane above or below it."""

    def __init__(self, values: Sequence[float | None]) -> None:
        finite = [value for value in values if value is not None and math.isfinite(value)]
        self.axis, self.has_scale = axis_for(finite), bool(finite)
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
    title: str, x_title: str, y_title: str, stops: Sequence[Stop], series: Mapping[str, Sequence[float | None]]
) -> str:
    """Each series has a value for each stop. A series without a name is left out of the legend."""
    if not stops or not series:
        return ""
    drawn = dict(list(series.items())[:MAX_SERIES])
    heights = _Heights([value for values in drawn.values() for value in values])
    across = [round(100 * (i + 0.5) / len(stops), 2) for i in range(len(stops))]
    length = math.ceil(len(stops) / MAX_POINTS)
    runs = [range(start, min(start + length, len(stops))) for start in range(0, len(stops), length)]
    labelled = range(len(stops) - 1, -1, -math.ceil(len(stops) / MAX_TICKS))  # from the last, which matters most
    x_ticks = [(across[i], stops[i].tick) for i in reversed(labelled)]
    marks = [*heights.marks(), *_frame(x_ticks, x_title, heights.axis.titled(y_title))]
    for run in runs:
        for flag, i in {stops[i].flag: i for i in reversed(run) if stops[i].flag}.items():
            tip = f"<title>{text(stops[i].name)}: {text(stops[i].remark or FLAGS[flag])}</title>"
            line = f'<line x1="{across[i]}%" x2="{across[i]}%" y1="{TOP - 6}" y2="{BOTTOM}"/>'
            glyph = f'<text x="{across[i]}%" y="{TOP - 10}" text-anchor="middle">{GLYPHS[flag]}</text>'
            marks.append(f'<g class="flag {flag}">{tip}{line}{glyph}</g>')
    for colour, (name, values) in enumerate(drawn.items()):
        kept = [max(run, key=lambda i: _height_rank(values[i])) for run in runs]
        marks.append(f'<g class="series s{colour}">')
        for i, j in pairwise(kept):
            if not heights.lane_of(values[i]) and not heights.lane_of(values[j]):
                y1, y2 = heights.of(values[i]), heights.of(values[j])
                marks.append(f'<line x1="{across[i]}%" x2="{across[j]}%" y1="{y1}" y2="{y2}"/>')
        for i in kept:
            value = "no value" if values[i] is None else number(values[i])
            tip = text(f"{' in '.join(filter(None, (name, stops[i].name)))}: {value}")
            look = ' class="hollow" r="4"' if heights.lane_of(values[i]) else ' r="3"'
            marks.append(f'<circle{look} cx="{across[i]}%" cy="{heights.of(values[i])}"><title>{tip}</title></circle>')
        marks.append("</g>")
    legend = [key(f"s{colour}", name) for colour, name in enumerate(drawn) if name]
    legend += (key(flag, meaning) for flag, meaning in FLAGS.items() if any(stop.flag == flag for stop in stops))
    notes = [f"It draws the first {MAX_SERIES} of {len(series):,}."] if len(series) > MAX_SERIES else []
    notes += [f"Each point is the highest of {length:,} saves."] if length > 1 else []
    return figure("plot", title, _svg(marks), legend, " ".join(notes))


def distribution(
    title: str, x_title: str, y_title: str, histogram: Histogram, notes: Mapping[str, float], *, is_log: bool
) -> str:
    """The bins are of one width, on a logarithmic scale if `is_log`. `notes` are named values to mark."""
    edges, counts = histogram
    if not any(counts):
        return ""
    tallest, width = max(counts), 100 / len(counts)

    def up(count: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * count / tallest, 1)

    axis = Axis(math.log10(edges[0]), math.log10(edges[-1]), True) if is_log else Axis(edges[0], edges[-1])
    if is_log:
        x_ticks = [(round(100 * axis.share(x), 2), number(x)) for x in axis.ticks()]
    else:
        x_ticks = [(i * width, number(edges[i])) for i in sorted({0, len(counts) // 2, len(counts)})]
    marks = [_level("grid", up(y), rounded(int(y), ("", "K", "M", "B", "T"))) for y in even_ticks(0, tallest, 1)]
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
