"""Takes the hashes that seals and checksums call for. Most are taken as the values are read, and the rest here."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile, Expected
from tensorcheck.checkpoints.checksums import Checksum, of_a_download
from tensorcheck.checkpoints.names.seals import is_document
from tensorcheck.checkpoints.select import SKIPPED, Selection, path_matcher
from tensorcheck.devices.base import READ_BYTES, Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.runtime.buffers import thread_buffer, view
from tensorcheck.dtypes import U8
from tensorcheck.errors import ReadError
from tensorcheck.execution import plan
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.plan import FileRead, Hashings, Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.formats.seal import SealedFile
from tensorcheck.records.tensors import Extent, Hashes, Hashing, Source, Tensor
from tensorcheck.storage.base import FileVersion
from tensorcheck.storage.hashing import start_hash
from tensorcheck.words import joined

REMEMBERED_BYTES = 1 << 20  # from which on a file's sums are kept for its other names

# The reasons for not hashing all of a file, as a report lists them.
HEADER_ONLY = "the seal's hashes, since only headers were read"
CACHED = "the seal's hashes, since the result is from the cache"
SELECTED = "the seal's hashes of what --include or --exclude leaves out"


@dataclass
class HashedFile:
    """A file, what is expected of it, and the hashes that were found. It has no version if it was not opened."""

    expected: Expected
    version: FileVersion | None = None
    checksums: Sequence[Checksum] = ()  # the expected ones and those of its download, with --verify
    owner: CheckpointFile | None = None  # whose tensors lie in it
    skip_reason: str | None = None
    found: Hashes = field(default_factory=dict)
    error: ReadError | None = None

    @property
    def path(self) -> str:
        return self.expected.location.path

    @property
    def size(self) -> int:
        return self.version.size if self.version else 0

    @property
    def as_sealed(self) -> Hashing | None:
        """The hashing that its seal calls for. Of a file that has shrunk, only whole blocks can be compared."""
        if not (sealed := self.expected.sealed):
            return None
        size = sealed.size if self.size >= sealed.size else self.size - self.size % sealed.block_bytes
        return Hashing(self.path, "XXH3-128", size, sealed.block_bytes)

    @property
    def for_a_new_seal(self) -> Hashing | None:
        block_bytes = self.expected.new_block_bytes
        return Hashing(self.path, "XXH3-128", self.size, block_bytes) if block_bytes else None

    def as_summed(self, checksum: Checksum) -> Hashing:
        return Hashing(self.path, checksum.algorithm, self.size, max(self.size, 1))

    @property
    def hashings(self) -> list[Hashing]:
        every = self.as_sealed, self.for_a_new_seal, *map(self.as_summed, self.checksums)
        return [hashing for hashing in dict.fromkeys(every) if hashing and hashing.size]

    def digest(self, checksum: Checksum) -> bytes:
        hashing = self.as_summed(checksum)
        return self.found[hashing][0] if hashing.size else start_hash(hashing).digest()

    def sealed_as(self, name: str) -> SealedFile:
        hashing = self.for_a_new_seal
        assert hashing
        hashes = b"".join(self.found[hashing][block] for block in hashing.blocks)
        return SealedFile(name, self.size, hashing.block_bytes, hashes)

    def changed_blocks(self) -> list[range]:
        """Gives the bytes of each block that was hashed, and is not as it was sealed."""
        sealed, hashing = self.expected.sealed, self.as_sealed
        hashes = self.found.get(hashing, {}) if hashing else {}
        return [sealed.span(block) for block in sorted(hashes) if sealed and hashes[block] != sealed.hash_of(block)]

    @property
    def is_hashed_in_full(self) -> bool:
        hashing = self.as_sealed
        return hashing is not None and len(self.found.get(hashing, {})) == len(hashing.blocks)

    @property
    def is_damaged(self) -> bool:
        sealed = self.expected.sealed
        if not self.version or self.error:
            return False
        breaks_the_seal = sealed and (self.size != sealed.size or self.changed_blocks())
        return bool(breaks_the_seal) or any(self.digest(checksum) != checksum.digest for checksum in self.checksums)

    def places(self, tensors: Iterable[Tensor]) -> dict[str, list[range]]:
        """Gives the bytes that each tensor has in this file."""
        places = defaultdict(list)
        for tensor in tensors:
            for source, span in map(tensor.bytes_in, tensor.extents):
                if source is self.version:
                    places[tensor.name].append(span)
        return places

    def wanted_blocks(self, hashing: Hashing) -> Iterable[int]:
        """Gives the blocks to hash. With a selection, they are those of the header and of the selected tensors."""
        if self.skip_reason is None:
            return hashing.blocks
        if self.skip_reason != SELECTED or not self.owner:
            return ()
        starts = (span.start for spans in self.places(self.owner.header.tensors).values() for span in spans)
        chosen = (span for spans in self.places(self.owner.selected).values() for span in spans)
        spans, size = joined((range(min(starts, default=0)), *chosen)), hashing.block_bytes
        return {number for span in spans for number in hashing.blocks[span.start // size : -(-span.stop // size)]}


class Hasher:
    """Call `plan` before a checkpoint is read, give the reader the `hashings`, and call `finish` afterwards."""

    def __init__(self, reader: Reader, cache: Cache, selection: Selection, header_only: bool, verify: bool) -> None:
        self.reader, self.cache, self.verify = reader, cache, verify
        self.leaves_out = path_matcher(selection.skip_files)
        is_selective = (selection.include or selection.exclude) and not verify
        self.skip_reason = HEADER_ONLY if header_only else SELECTED if is_selective else None
        self.sums: dict[tuple[Hashable, str], dict[int, bytes]] = {}  # by a file's identity, and the algorithm
        self.for_a_new_seal: list[HashedFile] = []

    def plan(self, checkpoint: Checkpoint, cached: Sequence[CheckpointFile]) -> list[HashedFile]:
        """Opens the files that are not the checkpoint's own. `cached` are those of its own that will not be read."""
        owners = {version.path: (version, file) for file in checkpoint.files for version in file.versions}
        planned = []
        for expected in checkpoint.expected:
            version, owner = owners.get(expected.location.path, (None, None))
            if self.leaves_out(expected.location.path):
                planned.append(HashedFile(expected, skip_reason=SKIPPED))
            elif version and owner:
                is_due = len(owner.selected) == len(owner.header.tensors)
                planned.append(self._planned(expected, version, owner, is_due, any(owner is file for file in cached)))
            else:
                planned.append(self._opened(expected))
        return planned

    def _opened(self, expected: Expected) -> HashedFile:
        if not (expected.sealed or expected.new_block_bytes or self.verify):
            return HashedFile(expected)
        try:
            with expected.location.open() as file:
                version = file.version
        except ReadError as error:
            return HashedFile(expected, error=error.with_traceback(None))
        return self._planned(expected, version, None, is_document(expected.location.path), may_be_cached=True)

    def _planned(
        self, expected: Expected, version: FileVersion, owner: CheckpointFile | None, is_due: bool, may_be_cached: bool
    ) -> HashedFile:
        """A file that `is_due` is hashed whatever is selected. The cache answers only if it matched this seal."""
        reason = None if is_due and self.skip_reason == SELECTED else self.skip_reason
        sealed = expected.sealed
        if may_be_cached and sealed and reason != HEADER_ONLY and self.cache.has_verified(version, sealed):
            reason = CACHED
        sums = (*expected.checksums, *of_a_download(expected.location, version)) if self.verify else ()
        return HashedFile(expected, version, list(dict.fromkeys(sums)), owner, reason)

    def hashings(self, file: CheckpointFile, planned: Sequence[HashedFile]) -> Hashings:
        """Gives those to take as a file is read. Sums wait if tensors are spread over files, and so out of order."""
        hashings: dict[Source, list[Hashing]] = {}
        for own in (own for own in planned if own.owner is file):
            wanted = [hashing for hashing in own.hashings if not (hashing.is_sequential and file.header.companions)]
            if own.version and wanted:
                hashings[own.version] = wanted
        return hashings

    def finish(self, planned: Sequence[HashedFile], failed: Sequence[CheckpointFile] = ()) -> list[HashedFile]:
        """Hashes what the reader has not. It leaves out the files that hold the tensors of those that `failed`."""
        files = [own for own in planned if not any(own.owner is file for file in failed)]
        opened, hashes = [own for own in files if own.version], self.reader.hashes
        for own in opened:
            for hashing in (hashing for hashing in own.hashings if hashing.is_sequential):
                hashes[hashing] |= self.sums.get(_key_of(own, hashing), {})
        self._complete(opened)
        for own in planned:
            own.found = {hashing: hashes.pop(hashing, {}) for hashing in own.hashings}
        for own in (own for own in opened if not own.error):
            self._remember(own)
        return files

    def _remember(self, own: HashedFile) -> None:
        if own.for_a_new_seal:
            self.for_a_new_seal.append(replace(own, owner=None))
        for hashing, found in own.found.items():
            if hashing.is_sequential and hashing.size >= REMEMBERED_BYTES:
                self.sums[_key_of(own, hashing)] = found
        if own.version and own.expected.sealed and (own.is_hashed_in_full or own.is_damaged):
            self.cache.note_verified(own.version, own.expected.sealed, not own.is_damaged)

    def _complete(self, files: Sequence[HashedFile]) -> None:
        """Reads the blocks that no work on values has met: those of headers, documents and files that are not read."""
        reads, size, reader = [], 0, self.reader
        for own in files:
            assert own.version
            lacking = {h: [h.span(n) for n in own.wanted_blocks(h) if n not in reader.hashes[h]] for h in own.hashings}
            if spans := joined(span for spans in lacking.values() for span in spans):
                hashings = [hashing for hashing in lacking if lacking[hashing]]
                reads.append(FileRead(own, _tiles(own.version, spans), hashings={own.version: hashings}))
                size += sum(map(len, spans))
        reader.counter.total += size
        reader = replace(reader, device=Cpu())
        if size <= plan.JOB_BYTES and all(own.expected.location.is_local for own in files):
            reader = replace(reader, threads=0, cluster=None)
        with closing(reader.stream(_read, reads, plan.JOB_BYTES)) as stream:
            for own, results in stream:
                try:
                    for _ in results:
                        pass
                    reader.confirm(filter(None, [own.version]))
                except ReadError as error:
                    own.error = error.with_traceback(None)


def _key_of(own: HashedFile, hashing: Hashing) -> tuple[Hashable, str]:
    return own.version and own.version.identity, hashing.algorithm


def _tiles(version: FileVersion, spans: Sequence[range]) -> Iterator[Tile]:
    for span in spans:
        as_bytes = Tensor(version.path, U8, (len(span),), (Extent(version, span.start),))
        yield from plan.flat(as_bytes, tile_bytes=plan.JOB_BYTES)


def _read(device: Device, values: Values, tiles: list[Tile]) -> list[None]:
    """Reads the bytes only so that they pass through their hashes."""
    buffer = view(thread_buffer(READ_BYTES), READ_BYTES)
    for tile in tiles:
        source, offset, _, _ = tile.tensors[0].extents[0]
        for done in range(0, tile.size, READ_BYTES):
            values.fill(source, buffer[: tile.size - done], offset + tile.first + done)
    return [None] * len(tiles)
