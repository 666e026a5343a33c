"""From a tensor's storage to its plain values in row-major order. Every command's values come this way."""

import ctypes
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, cast

from tensorcheck.devices.base import OnRead, Origin, Segment, Task
from tensorcheck.devices.cpu.device import fill
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import blank, thread_buffer, view
from tensorcheck.devices.workspace import Box, Coded, Workspace
from tensorcheck.dtypes import BYTE_GROUP, F16, F32, DType
from tensorcheck.encodings.matrix import Matrix, Part
from tensorcheck.encodings.quantised import SLACK_BYTES, Quantised
from tensorcheck.encodings.views import Derived
from tensorcheck.errors import ReadError
from tensorcheck.execution.plan import Hashings, Tile, loaded
from tensorcheck.formulas import COPY
from tensorcheck.records.tensors import Codec, CrcPiece, Hashes, Member, Source, Tensor, member_of
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.base import File, FileVersion
from tensorcheck.storage.files import LocalFile

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tensorcheck.storage.chunks import Chunks
    from tensorcheck.storage.hashing import Hashed

MAX_OPEN_FILES = 8
LINE_BYTES, MIN_CODED_BYTES = 64, 16 << 20
REGROUP_BYTES = 8 << 20  # a smaller tensor is gone over only a few times, however it lies
REGROUP_PART_BYTES = 32 << 10  # the same for the parts of a quantised weight, whose tiles hold few bytes

Pieces = defaultdict[Member, list[CrcPiece]]


class Values:
    """Reads for one task, whose tiles say what to fetch of a remote file. Files stay open until the `with` block ends.

    What is read of an archive's member passes through its CRC, and `pieces` keeps the results for `Reader.verify`.
    What is read of a file passes through its `hashings`.
    """

    def __init__(
        self, tiles: Sequence[Tile] = (), hashings: Hashings | None = None, fetched: Mapping[Source, File] | None = None
    ) -> None:
        self.tiles, self.hashings, self.fetched = tiles, hashings or {}, fetched or {}
        self.files: dict[Source, File] = {}
        self.hashed: dict[Source, Hashed] = {}  # of those files, the ones that have hashings
        self.hashes: Hashes = {}
        self.pieces: Pieces = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self.files:
            self.files.popitem()[1].close()

    def finish_hashes(self) -> Hashes:
        while self.hashed:
            self._finish(next(iter(self.hashed)))
        return self.hashes

    def origin(self, tensor: Tensor, gives_crcs: bool = False, shows_reads: bool = False) -> Origin | None:
        """Gives that from which a device can read the tensor by itself, at `start_of`. This is the fast path.

        A device that reads a member must take its CRCs, for `note_crcs`, and must show its reads to any `on_read`.
        """
        source, _, strides, _ = tensor.extents[0]
        if isinstance(source, Memory):
            return source if strides is None else source.array(tensor)
        if not tensor.is_plain or source.is_remote:
            return None
        if source.checked and not gives_crcs:
            return None
        while member := member_of(source):
            if not member.is_plain or source in self.hashings:
                return None
            source = member.file
        file = self._opened(source)
        if hashed := self.hashed.get(source):
            return cast(LocalFile, hashed.file) if shows_reads else None
        return cast(LocalFile, file)

    def offset_of(self, origin: Origin | None, tensor: Tensor, first: int, count: int, buffer: int) -> int:
        """Says where a device finds some values: in their `origin`, or else in the buffer, into which they are read."""
        if origin:
            return start_of(tensor, first)
        self.read(tensor, first, count, buffer)
        return buffer

    def task(
        self, origin: Origin | None, dtype: DType, segments: list[Segment], names: list[str], wants_crcs: bool = False
    ) -> Task:
        """Gives the task for segments whose offsets `offset_of` gave."""
        if origin:
            return Task(origin, dtype, segments, names, wants_crcs, self.on_read(origin))
        return Task(Memory(None, None), dtype, segments, names)

    def on_read(self, origin: Origin | None) -> OnRead | None:
        return next((hashed.see for hashed in self.hashed.values() if hashed.file is origin), None)

    def note_crcs(self, tiles: Sequence[Tile], crcs: Sequence[int]) -> None:
        for tile, crc in zip(tiles, crcs, strict=True):
            (tensor,) = tile.tensors
            source, offset, _, _ = tensor.extents[0]
            piece = CrcPiece(offset + tensor.bytes_for(tile.first), tile.size, crc)
            self.pieces[cast(Member, source.checked)].append(piece)

    def tile(self, tile: Tile, tensor: Tensor, address: int, decoder: Workspace | None = None) -> Array:
        """Puts one side of a tile at `address`, unless `decoder` has it in its own memory, or decodes it to there."""
        dtype, runs = loaded(tensor.dtype), tile.runs()
        out = Array(address, dtype, (tile.length,), (dtype.size(1),), None, None, tensor.name)
        if decoder and isinstance(tensor.encoding, Quantised) and len(runs) == 1 and tile.length:
            return decoder.decode(self.coded(tensor, runs[0])[0], out)
        source = tensor.extents[0].source
        is_whole_run = tensor.is_dense and dtype is tensor.dtype and len(runs) == 1
        if decoder and isinstance(source, Memory) and source.gpu == decoder.gpu and is_whole_run:
            return replace(out, address=start_of(tensor, tile.first), gpu=source.gpu)
        read = self.read if dtype is tensor.dtype else self._spread
        for number, run in enumerate(runs):
            read(tensor, run.start, len(run), address + dtype.size(number * len(run)))
        return out

    def read(self, tensor: Tensor, first: int, count: int, address: int) -> None:
        """Puts values at `address`, in the tensor's dtype. Those of F4 and F6 must fill whole bytes."""
        size, encoding = tensor.dtype.size(count), tensor.encoding
        if not count:
            return
        if origin := self.origin(tensor):
            _copy(address, origin, start_of(tensor, first), size)
        elif isinstance(encoding, Derived):
            encoding.make(partial(self._read_as, encoding.origin, tensor.dtype), first, view(address, size))
        elif isinstance(encoding, Quantised):
            out = Array(address, F32, (count,), (F32.size(1),), None, None)
            CpuWorkspace(1).decode(self.coded(tensor, range(first, first + count))[0], out)
        elif encoding:
            blocks = memoryview(bytearray(tensor.bytes_for(count)))
            self.fill_blocks(tensor, first, blocks)
            encoding.decode(blocks, view(address, size))
        else:
            self.fill_blocks(tensor, first, view(address, size))

    def coded(self, tensor: Tensor, positions: range) -> tuple[Coded, int]:
        """Reads all that decodes these values into the thread's buffer, after a table of numbers and offsets.

        It also gives the address that the first of the tensor's codes would have.
        """
        encoding = cast(Quantised, tensor.encoding)
        numbers, spans = encoding.numbers(tensor), encoding.spans(tensor, positions)
        sizes = [8 * (len(numbers) + len(spans)), *(part.dtype.size(len(span)) for part, span in spans)]
        *starts, size = accumulate((size + SLACK_BYTES + -size % LINE_BYTES for size in sizes), initial=0)
        is_outer = any(isinstance(part.encoding, Quantised) for part, _ in spans)  # scales may be quantised themselves
        buffer = thread_buffer(max(1 << size.bit_length(), MIN_CODED_BYTES), "outer codes" if is_outer else "codes")
        for (part, span), start in zip(spans, starts[1:], strict=True):
            self.read(part, span.start, len(span), buffer + start)
            numbers.append(start - part.dtype.size(span.start))
        view(buffer, sizes[0])[:] = array("q", numbers).tobytes()
        return Coded(encoding.decoder, buffer, size, positions), buffer + numbers[-len(spans)]

    def regrouped(self, tensor: Tensor) -> Tensor:
        """Gives the tensor, or a temporary copy if each range of its rows would be spread over all of its bytes."""
        from tensorcheck.storage.extents import regroup

        def in_order(part: Part) -> Part:
            is_slow = is_scattered(part.tensor, REGROUP_PART_BYTES)
            return replace(part, tensor=regroup(self.fill, part.tensor)) if is_slow else part

        if isinstance(derived := tensor.encoding, Derived):
            return replace(tensor, encoding=replace(derived, origin=self.regrouped(derived.origin)))
        if isinstance(matrix := tensor.encoding, Matrix):
            parts = {role: in_order(part) for role, part in matrix.parts.items()}
            return replace(tensor, encoding=replace(matrix, parts=parts))
        return regroup(self.fill, tensor) if is_scattered(tensor) else tensor

    def fill(self, source: Source, buffer: memoryview, offset: int) -> None:
        try:
            if checked := source.checked:
                self.pieces[checked].append(self._fill_checked(source, buffer, offset))
            else:
                self._opened(source).fill(buffer, offset)
        except ReadError as error:
            raise error.at(source.path) from None

    def _fill_checked(self, source: Source, buffer: memoryview, offset: int) -> CrcPiece:
        from tensorcheck.storage import members

        if not isinstance(source, Member):
            self._opened(source).fill(buffer, offset)
            return members.piece_of(buffer, offset)
        if isinstance(source.packing, Codec):
            return self._chunks.fill(self._opened(source.file), source, source.packing, buffer, offset)
        return members.fill(self._opened(source.file), source, buffer, offset)

    @cached_property
    def _chunks(self) -> "Chunks":
        from tensorcheck.storage.chunks import Chunks

        return Chunks()

    def fill_blocks(self, tensor: Tensor, first: int, out: memoryview) -> None:
        """Fills `out` with values as they are stored, in row-major order."""
        if tensor.is_dense:
            self.fill(tensor.extents[0].source, out, tensor.extents[0].offset + tensor.bytes_for(first))
        else:
            from tensorcheck.storage.extents import gather

            gather(self.fill, tensor, first, out)

    def _read_as(self, tensor: Tensor, dtype: DType, first: int, out: "NDArray[Any]") -> None:
        if dtype is tensor.dtype:
            self.read(tensor, first, out.size, out.ctypes.data)
            return
        stored = blank(tensor.dtype, out.size)
        self.read(tensor, first, out.size, stored.address)
        target = Array(out.ctypes.data, dtype, (out.size,), (dtype.size(1),), None, None)
        CpuWorkspace(1).apply(COPY, [stored], Box.whole(stored), target)

    def _spread(self, tensor: Tensor, first: int, count: int, address: int) -> None:
        lead = first % BYTE_GROUP
        whole = min(lead + count + -(lead + count) % BYTE_GROUP, tensor.count - first + lead)
        packed, spread = blank(tensor.dtype, whole), blank(F16, whole)
        self.read(tensor, first - lead, whole, packed.address)
        CpuWorkspace(1).apply(COPY, [packed], Box.whole(packed), spread)
        ctypes.memmove(address, spread.address + F16.size(lead), F16.size(count))

    def _opened(self, source: Source) -> File:
        if source not in self.files:
            if len(self.files) == MAX_OPEN_FILES:
                self._finish(next(reversed(self.files)))
                self.files.popitem()[1].close()
            try:
                file = cast(FileVersion, source).reopen()
            except ReadError as error:
                raise error.at(source.path) from None
            if source.is_remote:
                file = self.fetched.get(source) or self._with_requests_joined(source, file)
            if source in self.hashings:
                from tensorcheck.storage.hashing import Hashed

                file = self.hashed[source] = Hashed(file, self.hashings[source])
            self.files[source] = file
        return self.files[source]

    def _with_requests_joined(self, source: Source, file: File) -> File:
        from tensorcheck.execution.fetching import requests_of
        from tensorcheck.storage.ahead import ReadAhead
        from tensorcheck.storage.prefetch import Prefetched

        if any(hashing.is_sequential for hashing in self.hashings.get(source, ())):
            return ReadAhead(file)
        hashings = {source: self.hashings.get(source, ())}
        return Prefetched(file, requests_of(self.tiles, hashings)[0].get(source, []))

    def _finish(self, source: Source) -> None:
        """Completes the hashes that the reads of a file have begun."""
        if source not in self.hashed:
            return
        try:
            for hashing, hashes in self.hashed.pop(source).finish().items():
                self.hashes.setdefault(hashing, {}).update(hashes)
        except ReadError as error:
            raise error.at(source.path) from None


def _copy(address: int, origin: Origin, offset: int, size: int) -> None:
    if isinstance(origin, LocalFile) or origin.gpu is None:
        fill(address, origin, offset, size)
    else:
        from tensorcheck.devices.cuda.device import fetch

        fetch(address, origin, offset, size)


def start_of(tensor: Tensor, first: int) -> int:
    """Gives the offset of a tensor's value at the position `first` in its `origin`."""
    source, offset, strides, _ = tensor.extents[0]
    while member := member_of(source):
        source, offset = member.file, member.offset + offset
    return (offset if strides is None else 0) + tensor.dtype.size(first)


def is_scattered(tensor: Tensor, least_bytes: int = REGROUP_BYTES) -> bool:
    """Whether it is a large tensor of a file, whose rows lie closer together than the values in one of them."""
    if isinstance(tensor.encoding, Derived):
        return is_scattered(tensor.encoding.origin)
    if isinstance(tensor.encoding, Matrix):
        return any(is_scattered(part.tensor, REGROUP_PART_BYTES) for part in tensor.encoding.parts.values())
    if len(tensor.extents) > 1 or not tensor.extents[0].strides or tensor.path is None or tensor.size <= least_bytes:
        return False
    strides = [stride for length, stride in zip(tensor.shape, tensor.extents[0].strides, strict=True) if length > 1]
    return any(stride > strides[0] for stride in strides)
