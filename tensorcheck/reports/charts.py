"""Small charts in characters."""

import math
from collections.abc import Iterator, Sequence

from tensorcheck.records.comparisons import Histogram
from tensorcheck.words import number, table

LEVELS, WIDTH = "▁▂▃▄▅▆▇█", 60


def sparkline(values: Sequence[float | None]) -> str:
    """On a logarithmic scale that spans a tenth at least, so that noise stays flat. What is not finite is a `!`."""
    step = -(-len(values) // WIDTH) or 1
    parts = ([x for x in values[i : i + step] if x is not None] for i in range(0, len(values), step))
    peaks = [max(part, key=lambda x: x if x == x else math.inf) if part else None for part in parts]
    logs = [math.log(x) for x in peaks if x and math.isfinite(x)] or [0]
    low, span = min(logs), max(max(logs) - min(logs), 0.1)

    def mark(x: float | None) -> str:
        if x is None or not math.isfinite(x):
            return " " if x is None else "!"
        return LEVELS[round((math.log(x) - low) / span * (len(LEVELS) - 1)) if x else 0]

    return "".join(map(mark, peaks))


def bars(histogram: Histogram) -> Iterator[str]:
    """A bin that is not empty always shows."""
    edges, counts = histogram
    labels = list(map(number, edges))
    if len(set(labels)) < len(set(edges)):
        labels = [f"{edge:.9g}" for edge in edges]
    rows = [(labels[i], "to", labels[i + 1], f"{count:,}") for i, count in enumerate(counts)]
    for line, count in zip(table(rows, text_columns=0), counts, strict=True):
        yield f"{line}  {'█' * round(40 * count / max(counts)) or '▏' * bool(count)}".rstrip()
