"""Joins the reads of a remote file into few requests."""

from bisect import bisect_right
from collections.abc import Callable, Iterable

from tensorcheck.storage.base import File

MAX_GAP = 64 << 10  # bytes that are fetched for nothing, to save a request
MAX_REQUEST = 16 << 20


class Prefetched(File):
    """A file of which the given spans are about to be read. It holds one reply at a time.

    `widen` may add to the end of each request.
    """

    def __init__(self, file: File, spans: Iterable[range], widen: Callable[[range], range] | None = None) -> None:
        self.file, self.version, self.size = file, file.version, file.size
        self.requests = [range(0)]
        for span in sorted(spans, key=lambda span: span.start):
            last = self.requests[-1]
            if last and span.start - last.stop <= MAX_GAP and span.stop - last.start <= MAX_REQUEST:
                self.requests[-1] = range(last.start, max(last.stop, span.stop))
            else:
                self.requests.append(span)
        if widen:
            self.requests[1:] = map(widen, self.requests[1:])
        self.fetched, self.reply = range(0), memoryview(b"")

    def read(self, offset: int, size: int) -> bytes | bytearray:
        return self.file.read(offset, size)

    def fill(self, buffer: memoryview, offset: int) -> None:
        request = self.requests[bisect_right(self.requests, offset, key=lambda span: span.start) - 1]
        if offset + len(buffer) > request.stop:
            self.file.fill(buffer, offset)
            return
        if request is not self.fetched:
            self.fetched, self.reply = request, memoryview(self.file.read(request.start, len(request)))
        buffer[:] = self.reply[offset - request.start :][: len(buffer)]
