"""A task together with the file that it reads, which whoever runs it opens for itself."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from tensorcheck import devices, engine
from tensorcheck.devices.base import Device, Partial, Task
from tensorcheck.errors import ReadError
from tensorcheck.records import Tensor
from tensorcheck.storage import LocalFile, Memory, Source
from tensorcheck.storage.base import Edition, File
from tensorcheck.storage.files import LocalEdition

MAX_GAP = 64 << 10  # bytes that are fetched for nothing, to save a request
UNOPENED = Memory(None, None)


class Chunk(NamedTuple):
    edition: Edition | None  # in place of the task's own source
    task: Task

    @property
    def size(self) -> int:
        return self.task.dtype.size(sum(segment.length for segment in self.task.segments))

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.edition, LocalEdition | None)

    @contextmanager
    def opened(self) -> Iterator[Task]:
        if self.edition is None:
            yield self.task
            return
        with self.edition.reopened() as file:
            yield self.task._replace(source=file) if isinstance(file, LocalFile) else _fetched(file, self.task)


def cut(
    origin: Edition | Source,
    tensors: Sequence[Tensor],
    size: int,
    want_rows: Callable[[Tensor], bool] = lambda tensor: False,
) -> Iterator[Chunk]:
    edition, source = (origin, UNOPENED) if isinstance(origin, Edition) else (None, origin)
    return (Chunk(edition, task) for task in engine.plan(source, tensors, size, want_rows))


def summarise(device: Device, chunk: Chunk) -> list[Partial]:
    with chunk.opened() as task:
        return device.summarise(task)


def summarise_all(device: Device | str, chunks: Iterable[Chunk]) -> list[list[Partial] | ReadError]:
    """A file that fails does not stop the others. Another machine is given the device by its name."""
    chosen = devices.select(device) if isinstance(device, str) else device
    results: list[list[Partial] | ReadError] = []
    for chunk in chunks:
        try:
            results.append(summarise(chosen, chunk))
        except ReadError as error:
            results.append(error.with_traceback(None))
    return results


def _fetched(file: File, task: Task) -> Task:
    """The task with its bytes in memory, side by side, which aligns them."""
    spans = [range(segment.offset, segment.offset + task.dtype.size(segment.length)) for segment in task.segments]
    parts: list[memoryview] = []
    for request in _requests(spans):
        start = request[0].start
        reply = memoryview(file.read(start, request[-1].stop - start))
        parts += (reply[span.start - start : span.stop - start] for span in request)
    data = parts[0].obj if len(parts) == 1 else b"".join(parts)
    first = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    addresses = accumulate(map(len, spans), initial=first)
    segments = [segment._replace(offset=address) for segment, address in zip(task.segments, addresses, strict=False)]
    return task._replace(source=Memory(None, data), segments=segments)


def _requests(spans: Iterable[range]) -> list[list[range]]:
    requests: list[list[range]] = []
    for span in spans:
        if requests and 0 <= span.start - requests[-1][-1].stop <= MAX_GAP:
            requests[-1].append(span)
        else:
            requests.append([span])
    return requests
