"""Reads, writes and searches ranges of bytes in the files of the copy."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tensorcheck.formats.parts import FilePart
from tensorcheck.storage.files import open_file

PIECE = 1 << 20
STEP, PROBE_BYTES = 1 << 16, 32  # read at once to find the end of a run of one byte, and to test for one


def pieces_of(path: str, without: Sequence[range] = (), start: int = 0) -> Iterator[bytearray]:
    """Gives a file's bytes from `start` on, but for some ranges, which come in their order."""
    size = os.path.getsize(path)
    for cut in (*without, range(size, size)):
        for offset in range(start, cut.start, PIECE):
            yield read_at(path, range(offset, min(offset + PIECE, cut.start)))
        start = cut.stop


def cut_out(path: str, spans: Sequence[range]) -> None:
    end = spans[0].start
    for piece in pieces_of(path, spans, end):
        write_at(path, end, piece)
        end += len(piece)
    os.truncate(path, end)


def write_at(path: str, offset: int, data: bytes | bytearray | memoryview) -> None:
    with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as file:
        file.seek(offset)
        file.write(data)


def read_at(path: str, span: range) -> bytearray:
    with open(path, "rb") as file:
        file.seek(span.start)
        return bytearray(file.read(len(span)))


def contents(path: str) -> bytes:
    """Gives a small file's bytes, or none if it is absent."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return b""


@contextmanager
def whole(path: str) -> Iterator[FilePart]:
    """Opens a file for a format to read. It must not be edited meanwhile."""
    with open_file(path) as file:
        yield FilePart.whole(file)


def run_at(path: str, offset: int, byte: int) -> range:
    """Gives the run of this byte that reaches an offset, from either side."""
    fill, start, stop = bytes([byte]), offset, offset
    while before := read_at(path, range(max(start - STEP, 0), start)):
        rest = before.rstrip(fill)
        start -= len(before) - len(rest)
        if rest:
            break
    while after := read_at(path, range(stop, stop + STEP)):
        rest = after.lstrip(fill)
        stop += len(after) - len(rest)
        if rest:
            break
    return range(start, stop)


def long_runs(path: str, span: range, least: int) -> Iterator[tuple[range, int]]:
    """Gives each run of at least so many bytes that reaches into the span, with its byte."""
    stop = 0
    for probe in range(max(span.start - least, 0), span.stop + least, least // 2):
        data = read_at(path, range(probe, probe + PROBE_BYTES)) if probe >= stop else b""
        if len(set(data)) == 1:
            run = run_at(path, probe, data[0])
            stop = run.stop
            if len(run) >= least and overlap(run, span):
                yield run, data[0]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
