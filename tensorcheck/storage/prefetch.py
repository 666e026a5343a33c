"""Joins the reads of a remote file into few requests, which may be made ahead of those reads."""

import ctypes
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from tensorcheck.storage.base import File

MAX_GAP = 64 << 10  # bytes that are fetched for nothing, to save a request
MAX_REQUEST = 4 << 20


def requests_for(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and span.start - joined[-1].stop <= MAX_GAP:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        elif span:
            joined.append(span)
    return [request for span in joined for request in _in_equal_parts(span)]


def _in_equal_parts(span: range) -> list[range]:
    size = math.ceil(len(span) / math.ceil(len(span) / MAX_REQUEST))
    return [span[start : start + size] for start in range(0, len(span), size)]


class Prefetched(File):
    """A file of which `requests` are about to be read. `reply` gives the bytes of one, or else it is sent then."""

    def __init__(
        self, file: File, requests: Sequence[range], reply: Callable[[range], memoryview] | None = None
    ) -> None:
        self.file, self.version, self.size, self.requests = file, file.version, file.size, requests
        self.reply = reply or lru_cache(4)(lambda span: memoryview(bytearray(file.read(span.start, len(span)))))

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            place = bisect_right(self.requests, offset, key=lambda span: span.stop)
            request = self.requests[place] if place < len(self.requests) else range(offset + len(buffer), 0)
            if offset < request.start:
                part = buffer[: request.start - offset]
                self.file.fill(part, offset)
            else:
                part = self.reply(request)[offset - request.start :][: len(buffer)]
                ctypes.memmove(_address(buffer), _address(part), len(part))  # which lets other threads run
            buffer, offset = buffer[len(part) :], offset + len(part)


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
