"""Finds the ends of a hole, which is a run of one byte in a file."""

from collections.abc import Iterator

from tensorcheck.commands.repair.copies import read_at

STEP = 1 << 16
PROBE_BYTES = 32


def run_at(path: str, offset: int, byte: int) -> range:
    """Gives the bytes of this value on both sides of an offset."""
    fill, start, stop = bytes([byte]), offset, offset
    while before := read_at(path, range(max(start - STEP, 0), start)):
        start -= len(before) - len(rest := before.rstrip(fill))
        if rest:
            break
    while after := read_at(path, range(stop, stop + STEP)):
        stop += len(after) - len(rest := after.lstrip(fill))
        if rest:
            break
    return range(start, stop)


def long_runs(path: str, span: range, least: int) -> Iterator[tuple[range, int]]:
    """Gives each run of at least so many bytes that reaches into the span, with its byte."""
    stop = 0
    for probe in range(max(span.start - least, 0), span.stop + least, least // 2):
        data = read_at(path, range(probe, probe + PROBE_BYTES)) if probe >= stop else b""
        if len(set(data)) == 1:
            stop = (run := run_at(path, probe, data[0])).stop
            if len(run) >= least and overlap(run, span):
                yield run, data[0]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
