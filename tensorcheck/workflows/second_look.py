"""Reads a tensor again for a rule that it has tripped. That is rare, so the CPU does it whatever the device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tensorcheck import engine
from tensorcheck.devices.buffers import thread_buffer, view
from tensorcheck.devices.cpu.device import Cpu, fill
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import BOOL
from tensorcheck.formulas.bands import IN_BANDS
from tensorcheck.records import Measurement, Tensor
from tensorcheck.rules.subjects import Matches
from tensorcheck.sources import Array, Memory, Source
from tensorcheck.sources.arrays import dense_strides

PIECE = 1 << 18  # values


@dataclass
class SecondLook:
    source: Source
    threads: int
    _latest: tuple[Tensor, Source, int] | None = None

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        (source, offset), dtype, count = self._on_host(tensor), tensor.dtype, tensor.count
        bands = low, high, *((-high, -low) if either_sign else (low, high))

        def look(first: int) -> Matches:
            length = min(PIECE, count - first)
            values = Array(thread_buffer(8 * PIECE), dtype, (length,), (dtype.size(1),), None, None)
            marks = Array(thread_buffer(PIECE, "marks"), BOOL, (length,), (1,), None, None)
            fill(values.address, source, offset + dtype.size(first), dtype.size(length))
            Cpu().workspace(1).apply(IN_BANDS, [values], Box.whole(values), marks, bands)
            text = bytes(view(marks.address, length))
            return Matches(text.count(1, place), first + place) if (place := text.find(1)) >= 0 else Matches(0, count)

        pieces = engine.in_order(look, range(0, count, PIECE), self.threads if count > 8 * PIECE else 0)
        numbers, firsts = zip(*pieces, strict=True)
        return Matches(sum(numbers), min(firsts))

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterator[Measurement]:
        source, offset = self._on_host(tensor)
        parts = (replace(tensor, shape=(len(span),), offset=offset + tensor.dtype.size(span.start)) for span in spans)
        return engine.measure(source, parts, Cpu(), 0)

    def _on_host(self, tensor: Tensor) -> tuple[Source, int]:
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
