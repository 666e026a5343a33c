"""Finds the call in which the first NaN or Inf was born."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorcheck.dtypes import F16
from tensorcheck.execution.tracing.log import Call, Log, Reading, Way, has_one_magnitude, is_a_mask, peak_of
from tensorcheck.formulas.statistics import Summary
from tensorcheck.records.tensors import Tensor
from tensorcheck.records.tracing import Origin

FORWARD = Way.INPUT, Way.OUTPUT
# These modules mask nothing, so in F16 their -Inf is an overflow.
PRODUCTS = {"Linear", "Conv1D", *(f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3))}


@dataclass(frozen=True)
class _Fault:
    place: int  # among the log's crossings
    reading: Reading
    summary: Summary


def first_faults(log: Log, has_ranks: bool) -> Iterator[Origin]:
    """Gives the first fault of the forward passes and that of the backward passes, in the order in which they came."""
    if not log.is_finite:
        faults = filter(None, (_forward_fault(log), _backward_fault(log)))
        yield from (_origin(log, fault, has_ranks) for fault in sorted(faults, key=lambda fault: fault.place))


def _backward_fault(log: Log) -> _Fault | None:
    for place, (way, _, _, readings) in enumerate(log.crossings):
        for reading, summary in log.measured(() if way in FORWARD else readings):
            if not summary.is_finite:
                return _Fault(place, reading, summary)
    return None


def _forward_fault(log: Log) -> _Fault | None:
    """A NaN or +Inf is always a fault. -Inf may be how a place is masked, so it is judged by what comes of it.

    It is under suspicion until a call that made or took it ends with sound outputs. A fault in a call that took it is
    traced back to it. Inside the model, only a crossing's first tensor is suspected, since the others are masks, biases
    and the like.
    """
    suspects: dict[Reading, _Fault] = {}
    seen: set[Reading] = set()
    starts: dict[Call, int] = {}
    for place, (way, maker, taker, readings) in enumerate(log.crossings):
        if way not in FORWARD:
            continue
        leaves_the_model = way is Way.OUTPUT and taker.caller is None
        for reading, summary in log.measured(x for x in readings if leaves_the_model or x not in seen):
            has_overflowed = way is Way.OUTPUT and reading.dtype is F16 and maker.site.kind in PRODUCTS
            if summary.census.nan or summary.census.posinf or (summary.census.neginf and has_overflowed):
                took_a_suspect = any(given in suspects for _, given in _taken_by(log, maker, place))
                return next(iter(suspects.values())) if took_a_suspect else _Fault(place, reading, summary)
            if (
                summary.census.neginf
                and (leaves_the_model or reading is readings[0])
                and not is_a_mask(reading, summary)
            ):
                suspects.setdefault(reading, _Fault(place, reading, summary))
        seen.update(readings)
        if way is Way.INPUT:
            starts[taker] = place
        elif suspects and suspects.keys().isdisjoint(readings):
            start = starts.get(maker, 0)
            inputs = log.crossings[start][3]
            suspects = {x: fault for x, fault in suspects.items() if fault.place < start and x not in inputs}
    return next((fault for fault in suspects.values() if not _masks_scores(log, fault)), None)


def _masks_scores(log: Log, fault: _Fault) -> bool:
    """Whether a -Inf that has left the model masks some scores: those of a parent's children, or a second output."""
    _, maker, _, readings = log.crossings[fault.place]
    has_children = any(way is Way.INPUT and caller is maker for way, caller, _, _ in log.crossings)
    are_scores = fault.summary.moments.finite > 0 and (has_children or fault.reading is not readings[0])
    if not are_scores:
        return False
    taken = (x for _, x in _taken_by(log, maker, fault.place) if x.shape == fault.reading.shape)
    like = [summary for reading, summary in log.measured(taken) if not is_a_mask(reading, summary)]
    own = fault.summary.census
    ranges = [(other.census.low, other.census.high) for other in like]
    keeps_an_extremum = any(own.low == low != 0 or own.high == high != 0 for low, high in ranges)
    if not keeps_an_extremum and _may_be_a_logarithm_of_zero(fault, like):
        return False
    was_filled_in = any(low <= own.low and own.high <= high for low, high in ranges)
    return was_filled_in or not _may_have_overflowed(fault, like)


def _may_have_overflowed(fault: _Fault, like: list[Summary]) -> bool:
    """Whether its other values are near their limit, or a product of like tensors that its maker took would pass it."""
    largest = fault.reading.dtype.largest
    return peak_of(fault.summary) > largest / 4 or any(peak_of(other) > math.sqrt(largest) for other in like)


def _may_be_a_logarithm_of_zero(fault: _Fault, like: list[Summary]) -> bool:
    """Whether a like tensor had a zero for each -Inf, or lay so far apart that its softmax would have some."""
    own, lowest = fault.summary.census, math.log(fault.reading.dtype.smallest)
    if any(other.census.zeros == own.neginf and not has_one_magnitude(other) for other in like):
        return True
    are_logarithms_of_probabilities = lowest - 1 < own.low and own.high <= 0
    return are_logarithms_of_probabilities and any(other.census.low - other.census.high < lowest for other in like)


def _taken_by(log: Log, call: Call, before: int) -> Iterator[tuple[Call, Reading]]:
    """Gives what a call had taken in one pass before a crossing, with the call that it came from."""
    is_forward = log.crossings[before][0] in FORWARD
    for way, maker, taker, readings in log.crossings[:before]:
        if taker is call and (way in FORWARD) == is_forward:
            yield from ((maker, reading) for reading in readings)


def _origin(log: Log, fault: _Fault, has_ranks: bool) -> Origin:
    (way, maker, taker, _), reading, census = log.crossings[fault.place], fault.reading, fault.summary.census
    is_from_outside = maker.site.parent is None
    site = (taker if is_from_outside else maker).site
    return Origin(
        module=site.name,
        kind=site.kind,
        phase="forward" if way in FORWARD else "backward",
        place=_place(way, maker, taker),
        dtype=reading.dtype.name,
        shape=tuple(reading.shape),
        nan=census.nan,
        posinf=census.posinf,
        neginf=census.neginf,
        index=_index(reading, min(census.first_nan, census.first_posinf, census.first_neginf)),
        given=_given(log, maker, fault.place),
        is_inherited=is_from_outside or (has_ranks and way is Way.WEIGHT_GRADIENT),
    )


def _place(way: Way, maker: Call, taker: Call) -> str:
    """Says where the bad values lay, as the module that is named sees it."""
    other, is_from_outside = taker.site.name or taker.site.kind, maker.site.parent is None
    if way is Way.INPUT:
        return "its input" if is_from_outside else f"what it handed to {other}"
    if way is Way.OUTPUT:
        return "its output"
    if way is Way.WHOLE_GRADIENT:
        return "the gradient of its output" if is_from_outside else f"the gradient of the output of {other}"
    if taker.site.parent and not taker.site.kind:
        return f"the gradient of its {other}"
    return f"the gradient that it handed to {other}" if taker.caller is maker else "the gradient of its input"


def _given(log: Log, call: Call, before: int) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for source, given in _taken_by(log, call, before):
        where = f"from {source.site.name}" if source.caller is call else "from outside"
        for reading, summary in log.measured([given]):
            if not is_a_mask(reading, summary):
                peaks[where] = max(peaks.get(where, 0.0), peak_of(summary))
    return peaks


def _index(reading: Reading, position: int) -> tuple[int, ...]:
    """Gives the index of the value that lies at a position in memory."""
    order = reading.order or range(len(reading.shape))
    in_memory = Tensor("", reading.dtype, tuple(reading.shape[axis] for axis in order)).index(position)
    return tuple(index for _, index in sorted(zip(order, in_memory, strict=True)))
