"""Reads the cache entries of releases 0.1.0 and 0.2.0, which held finished statistics in JSON."""

import math
from array import array
from typing import Any

from tensorcheck.dtypes import DTYPES, F32
from tensorcheck.execution.tables import NOT_COUNTED, Bands, spelled
from tensorcheck.formulas.statistics import (
    NEVER,
    NO_MOMENTS,
    Census,
    Moments,
    Summary,
    ZeroRuns,
    finish_moments,
    unit_for,
)
from tensorcheck.statistics import layout_for

UNKNOWN_FLAT = -1  # which makes `filled-hole` look for itself


def from_version_1(record: dict[str, Any], row_norms: bytes, bands: Bands) -> tuple[dict[str, Any], bytes]:
    """Converts a record and its numbers. It counts the values in `bands` if it has a match for each tensor."""
    keys, summaries, with_rows, flushed = [], [], [], []
    counts = {(name, *band): number for (name, *_), band, (number, _) in record["matches"]}
    flats = record.get("flat") or [None] * len(record["tensors"])
    for row, ((name, dtype, shape, _), statistics, positions, (start, stop), rows) in enumerate(record["tensors"]):
        nan, posinf, neginf, zeros, low, high, *finished = statistics
        *firsts, leading, trailing = (NEVER if position is None else position for position in positions)
        count = math.prod(shape)
        finite, flat = count - nan - posinf - neginf, UNKNOWN_FLAT if flats[row] is None else flats[row]
        census = Census(nan, posinf, neginf, zeros, firsts[0], firsts[1], firsts[2], low or 0, high or 0)
        moments = _moments(finite, max(-low, high), finished) if finite else NO_MOMENTS
        summary = Summary(census, moments, ZeroRuns(count, leading, trailing, stop - start, start), flat)
        keys.append(f"{dtype} {name}")
        summaries.append(layout_for(DTYPES.get(dtype, F32)).pack(summary))
        with_rows += [] if rows is None else [[row, rows]]
        band = bands.get(DTYPES.get(dtype, F32))
        flushed.append(counts.get((name, *band, True), NOT_COUNTED) if band and (low or high) else 0)
    answers = [[[f"{dtype} {name}", *band], found] for (name, dtype, _, _), band, found in record["matches"]]
    answers += (
        [[f"{dtype} {name}", question], found] for (name, dtype, _, _), question, found in record.get("answers", ())
    )
    counted = bands if NOT_COUNTED not in flushed else {}
    numbers = b"".join([*summaries, array("q", flushed if counted else ()).tobytes(), row_norms])
    return {"keys": keys, "bands": spelled(counted), "row_norms": with_rows, "answers": answers}, numbers


def _moments(finite: int, peak: float, finished: list[float]) -> Moments:
    """Finds moments that finish as these statistics. The scatter is tried to within a few last bits."""
    (mean, std, l1, _), unit = finished, unit_for(peak)
    scatter = (std / unit) ** 2 * finite
    nearby = (scatter + steps * math.ulp(scatter) for steps in (0, 1, -1, 2, -2, 3, -3, 4, -4))
    candidates = [Moments(finite, unit, mean / unit, max(near, 0.0), l1 / unit) for near in nearby]
    return next((moments for moments in candidates if list(finish_moments(moments)) == finished), candidates[0])
