"""The pool for jobs that read URLs. Requests run ahead of the threads that compute, within a bound on memory."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition
from typing import cast

from tensorcheck.devices.runtime.threads import Result, in_order
from tensorcheck.errors import ReadError
from tensorcheck.execution.fetching import requests_of
from tensorcheck.execution.plan import is_sequential
from tensorcheck.execution.pools import Job
from tensorcheck.records.tensors import Source
from tensorcheck.storage.base import MAX_REQUESTS, File, FileVersion
from tensorcheck.storage.prefetch import MAX_REQUEST, Prefetched

MIN_BYTES, BYTES_PER_WORKER = 192 << 20, 32 << 20  # that may be on their way, or waiting to be used
MIN_WAITERS = 8


@dataclass
class _Started:
    job: Job = field(default_factory=list)
    replies: list[Future[memoryview]] = field(default_factory=list)
    buffers: list[bytearray] = field(default_factory=list)
    has_all: bool = True  # or else it will make requests of its own


class Downloads:
    """A waiter hands a job to a worker once its replies have come. A job that must ask for more it does itself."""

    def __init__(self, workers: int) -> None:
        self.workers, self.room = workers, max(MIN_BYTES, workers * BYTES_PER_WORKER)
        self.held, self.freed = 0, Condition()
        self.spare: list[bytearray] = []  # since fresh pages take as long as the download itself
        self.requests = ThreadPoolExecutor(MAX_REQUESTS, "tensorcheck")
        self.computing = ThreadPoolExecutor(workers, "tensorcheck")

    def job_bytes(self, wanted: int, left: int) -> int:
        return wanted

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        def finish(started: _Started) -> Result:
            try:
                wait(started.replies)
                return self.computing.submit(work, started.job).result() if started.has_all else work(started.job)
            finally:
                self._release(started)

        try:
            waiters = max(MIN_WAITERS, 2 * self.workers)
            yield from in_order(finish, map(self._start, jobs), waiters, ahead=2 * MAX_REQUESTS)
        finally:
            self.requests.shutdown(wait=False, cancel_futures=True)
            self.computing.shutdown(wait=False, cancel_futures=True)

    def _start(self, job: Job) -> _Started:
        needs = [
            ({}, False) if is_sequential(item.hashings) else requests_of(item.tiles, item.hashings) for item in job
        ]
        size = sum(_room_for(span) for requests, _ in needs for own in requests.values() for span in own)
        with self.freed:
            while self.held and self.held + size > self.room:
                self.freed.wait(0.1)  # since on Windows, Ctrl-C does not end a wait
            self.held += size
        started = _Started(has_all=all(has_all for _, has_all in needs))
        for item, (requests, _) in zip(job, needs, strict=True):
            files = {source: self._fetch(source, own, started) for source, own in requests.items()}
            started.job.append(item._replace(fetched=files))
        return started

    def _fetch(self, source: Source, requests: list[range], started: _Started) -> File:
        """Sends a file's requests. A small file is verified at once, so that those of a store need not take turns."""

        def fetch(span: range, buffer: bytearray) -> memoryview:
            data = memoryview(buffer)[: len(span)]
            file.fill(data, span.start)
            if file.size <= MAX_REQUEST and span is requests[-1]:
                with suppress(ReadError):  # the reader will ask again, and report it
                    file.version.verify()
            return data

        file, replies = cast(FileVersion, source).reopen(), {}
        for span in requests:
            is_large = _room_for(span) == MAX_REQUEST
            started.buffers.append(self.spare.pop() if is_large and self.spare else bytearray(_room_for(span)))
            replies[span] = self.requests.submit(fetch, span, started.buffers[-1])
        started.replies += replies.values()
        return Prefetched(file, requests, lambda span: replies[span].result())

    def _release(self, started: _Started) -> None:
        with self.freed:
            self.held -= sum(map(len, started.buffers))
            self.spare += (buffer for buffer in started.buffers if len(buffer) == MAX_REQUEST)
            self.freed.notify()
        for own in started.job, started.replies, started.buffers:
            own.clear()


def _room_for(request: range) -> int:
    return MAX_REQUEST if len(request) > MAX_REQUEST // 2 else len(request)
