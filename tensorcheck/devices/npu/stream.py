"""The NPU's queue of work, its status register, and the record of both."""

import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tensorcheck.devices.npu.primitives import NpuSettings, Work
from tensorcheck.records import TraceEvent
from tensorcheck.reports import trace as rendering
from tensorcheck.storage.arrays import Array
from tensorcheck.storage.outputs import write_file

MAX_QUEUED, MAX_QUEUED_BYTES = 256, 8 << 20


@dataclass(frozen=True, repr=False)
class Trace:
    """The latest `events`, after `dropped` earlier ones. `host_waits` and `first_set` cover the dropped ones too."""

    events: tuple[TraceEvent, ...]
    dropped: int
    host_waits: int
    first_set: TraceEvent | None  # the operation that first set the flag

    def __repr__(self) -> str:
        return "\n".join(rendering.table_lines(self.events, self.first_set))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As Chrome's trace JSON, which Perfetto opens."""
        with write_file(os.fspath(path)) as file:
            file.writelines(f"{line}\n".encode() for line in rendering.chrome_lines(self.events, self.first_set))


class _Queued(NamedTuple):
    operation: str
    inputs: tuple[Array, ...]
    work: Work
    label: str
    is_wait: bool

    @property
    def size(self) -> int:
        return self.work.out.dtype.size(self.work.out.count)


class NpuStream:
    """Work is done in order, when the host waits for it or the queue is full."""

    def __init__(self, settings: NpuSettings, trace_limit: int) -> None:
        self.settings, self.register = settings, False
        self._queue: deque[_Queued] = deque()
        self._queued_bytes = self._done = self._waits = 0
        self._events: deque[TraceEvent] = deque(maxlen=trace_limit)
        self._first_set: TraceEvent | None = None
        self._lock, self._started = threading.RLock(), time.perf_counter()

    def put(self, operation: str, inputs: tuple[Array, ...], work: Work, label: str, is_wait: bool = False) -> None:
        with self._lock:
            queued = _Queued(operation, inputs, work, label, is_wait)
            self._queue.append(queued)
            self._queued_bytes += queued.size
            if is_wait or len(self._queue) > MAX_QUEUED or self._queued_bytes > MAX_QUEUED_BYTES:
                self._drain()

    def trace(self) -> Trace:
        with self._lock:
            self._drain()
            return Trace(tuple(self._events), self._done - len(self._events), self._waits, self._first_set)

    def _drain(self) -> None:
        while self._queue:
            self._do(self._queue[0])  # it stays queued if Ctrl-C interrupts it
            self._queue.popleft()
        self._queued_bytes = 0

    def _do(self, queued: _Queued) -> None:
        start = time.perf_counter()
        overflowed = queued.work.do(self.settings)
        event = TraceEvent(
            number=self._done + 1,
            operation=queued.operation,
            inputs=tuple(map(describe, queued.inputs)),
            output=describe(queued.work.out),
            label=queued.label,
            overflowed=overflowed,
            set_flag=overflowed and not self.register,
            host_wait=queued.is_wait,
            start=start - self._started,
            seconds=time.perf_counter() - start,
        )
        self._events.append(event)
        self._done, self._waits = self._done + 1, self._waits + queued.is_wait
        if overflowed:
            self.register, self._first_set = True, self._first_set or event


def describe(array: Array) -> str:
    return f"{array.dtype.name} {list(array.shape)}"
