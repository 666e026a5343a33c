"""Reads a tensor again for a rule that it has tripped. That is rare, so a CPU does it whatever the device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tensorcheck import engine
from tensorcheck.devices.cpu.device import GATHER_BYTES, TASK_BYTES, Cpu, fill
from tensorcheck.devices.runtime.buffers import thread_buffer, view
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import BOOL
from tensorcheck.engine import Result
from tensorcheck.formulas.bands import IN_BANDS
from tensorcheck.records import Measurement, Tensor
from tensorcheck.rules.subjects import Matches
from tensorcheck.storage import Array, Memory, Source
from tensorcheck.storage.arrays import dense_strides
from tensorcheck.storage.base import Edition
from tensorcheck.workflows.batch import chunks
from tensorcheck.workflows.batch.chunks import Chunk
from tensorcheck.workflows.batch.pools import Pool

PIECE = 1 << 18  # values


@dataclass
class SecondLook:
    source: Edition | Source
    pool: Pool
    _latest: tuple[Tensor, Source, int] | None = None

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        source, offset = self._on_host(tensor)
        bands = low, high, *((-high, -low) if either_sign else (low, high))
        parts = chunks.cut(source, [replace(tensor, offset=offset)], max(self.pool.grain(tensor.size), TASK_BYTES) // 4)
        found = list(chain.from_iterable(self._map(partial(_search, bands), parts)))
        return Matches(sum(one.number for one in found), found[0].first if found else tensor.count)

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterator[Measurement]:
        source, offset = self._on_host(tensor)
        parts = [replace(tensor, shape=(len(span),), offset=offset + tensor.dtype.size(span.start)) for span in spans]
        tasks = chunks.cut(source, parts, GATHER_BYTES if isinstance(source, Array) else TASK_BYTES)
        return engine.merge(parts, chain.from_iterable(self._map(partial(chunks.summarise, Cpu()), tasks)))

    def _map(self, work: Callable[[Chunk], Result], parts: Iterable[Chunk]) -> Iterator[Result]:
        jobs = list(parts)
        return self.pool.map(partial(_on_its_chunk, work), ([job] for job in jobs)) if jobs[1:] else map(work, jobs)

    def _on_host(self, tensor: Tensor) -> tuple[Edition | Source, int]:
        """Where the CPU finds the tensor. One that lies on a GPU is copied, and kept until the next is asked for."""
        source = self.source
        if not isinstance(source, Memory | Array) or source.gpu is None:
            return source, tensor.offset
        if not self._latest or self._latest[0] is not tensor:
            if isinstance(source, Memory):
                strides = dense_strides(tensor.shape, tensor.dtype)
                source = Array(tensor.offset, tensor.dtype, tensor.shape, strides, source.gpu, source)
            copy = Cpu().adopt(source)
            self._latest = (tensor, Memory(None, copy), copy.address) if copy.is_dense else (tensor, copy, 0)
        return self._latest[1:]


def _on_its_chunk(work: Callable[[Chunk], Result], job: list[Chunk]) -> Result:
    return work(*job)


def _search(bands: tuple[float, ...], chunk: Chunk) -> list[Matches]:
    """Of each piece that has any."""
    found = []
    with chunk.opened() as (source, dtype, (segment,), _):
        for start in range(0, segment.length, PIECE):
            length = min(PIECE, segment.length - start)
            values = Array(thread_buffer(8 * PIECE), dtype, (length,), (dtype.size(1),), None, None)
            marks = Array(thread_buffer(PIECE, "marks"), BOOL, (length,), (1,), None, None)
            fill(values.address, source, segment.offset + dtype.size(start), dtype.size(length))
            Cpu().workspace(1).apply(IN_BANDS, [values], Box.whole(values), marks, bands)
            text = bytes(view(marks.address, length))
            if (place := text.find(1)) >= 0:
                found.append(Matches(text.count(1, place), segment.first + start + place))
    return found
