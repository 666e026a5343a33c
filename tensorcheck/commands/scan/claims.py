"""What a seal and checksums say of one file, and which of its bytes are hashed to test that."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.checksums import Checksum
from tensorcheck.checkpoints.ledger import Entry
from tensorcheck.records.tensors import Hashing, Member, Tensor
from tensorcheck.rules.checksums import Places
from tensorcheck.storage.base import FileVersion
from tensorcheck.words import joined

# The excuses, as a report lists them among what was not checked.
HEADER_ONLY = "the seal's hashes, since only headers were read"
CACHED = "the seal's hashes, since the result is from the cache"
SELECTED = "the seal's hashes of what --include or --exclude leaves out"


class Claim(NamedTuple):
    """What is said of a file that is there."""

    entry: Entry
    version: FileVersion
    checksums: Sequence[Checksum] = ()
    file: CheckpointFile | None = None  # whose tensors lie in it
    excuse: str | None = None  # for not hashing all of it

    @property
    def as_sealed(self) -> Hashing | None:
        """Of a file that has shrunk, only the whole blocks can be compared."""
        if not (sealed := self.entry.sealed):
            return None
        size = self.version.size
        size = sealed.size if size >= sealed.size else size - size % sealed.block_bytes
        return Hashing(self.version.path, "XXH3-128", size, sealed.block_bytes)

    @property
    def as_drafted(self) -> Hashing | None:
        draft = self.entry.draft
        return draft and Hashing(self.version.path, "XXH3-128", self.version.size, draft.block_bytes)

    def as_summed(self, checksum: Checksum) -> Hashing:
        return Hashing(self.version.path, checksum.algorithm, self.version.size, max(self.version.size, 1))

    @property
    def hashings(self) -> list[Hashing]:
        every = self.as_sealed, self.as_drafted, *map(self.as_summed, self.checksums)
        return [hashing for hashing in dict.fromkeys(every) if hashing and hashing.size]

    @property
    def is_uncovered(self) -> bool:
        """Whether some of the values that were asked for lie in this file, and nothing vouches for them."""
        if self.entry.sealed or self.entry.gap or self.checksums or not self.file:
            return False
        sources = (extent.source for tensor in self.file.selected if tensor.size for extent in tensor.extents)
        bare = (source.file if isinstance(source, Member) and source.crc is None else source for source in sources)
        return any(source is self.version for source in bare)

    def places(self, tensors: Iterable[Tensor]) -> Places:
        held = ((tensor.name, *tensor.bytes_in(extent)) for tensor in tensors for extent in tensor.extents)
        places = defaultdict(list)
        for name, source, span in held:
            if source is self.version:
                places[name].append(span)
        return places

    def wanted(self, hashing: Hashing) -> Iterable[int]:
        """Gives the blocks that are to be hashed. With a selection, they are those of the header and its tensors."""
        if self.excuse is None:
            return hashing.blocks
        if self.excuse != SELECTED or not self.file:
            return ()
        starts = (span.start for spans in self.places(self.file.header.tensors).values() for span in spans)
        chosen = (span for spans in self.places(self.file.selected).values() for span in spans)
        spans, size = joined((range(min(starts, default=0)), *chosen)), hashing.block_bytes
        return {number for span in spans for number in hashing.blocks[span.start // size : -(-span.stop // size)]}
