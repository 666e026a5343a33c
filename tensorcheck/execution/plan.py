"""Cuts tensors into tiles that fit a buffer, and deals the tiles into jobs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F16, DType
from tensorcheck.records.tensors import Hashing, Source, Tensor, file_of
from tensorcheck.storage.base import File, FileVersion

TILE_BYTES = 4 << 20  # of all its sides together
MAX_SLOTS = 1 << 15  # results of one tile
JOB_BYTES = 16 << 20  # of tiles, for which it pays to open their files
SLOT_BYTES = JOB_BYTES // MAX_SLOTS  # a job is charged this for each result, if that is more than it reads
MAX_ITEMS, MAX_TENSORS = 128, 1024  # in a job, and so in memory for each job that is under way

Sides = tuple[Tensor, ...]  # that have one shape, and are read side by side
Hashings = Mapping[Source, Sequence[Hashing]]  # through which the reads of each file are to pass
Key = TypeVar("Key")


class Tile(NamedTuple):
    """The part `box` of tensors that as a whole are the box `frame`. It starts at the row-major position `first`."""

    tensors: Sides
    frame: Box
    box: Box
    first: int
    length: int  # values of each side
    size: int  # stored bytes of all sides

    @property
    def name(self) -> str:
        return self.tensors[0].name

    @property
    def is_last(self) -> bool:
        """Whether it reaches the end of the reduced axis, so that no later tile adds to its results."""
        _, length, inner = self.frame
        return not length or self.first // inner % length + self.box.length == length

    def runs(self) -> list[range]:
        """Gives its positions, as the fewest ranges."""
        if self.box.inner == self.frame.inner:
            return [range(self.first, self.first + self.length)]
        starts = range(self.first, self.first + self.box.length * self.frame.inner, self.frame.inner)
        return [range(start, start + self.box.inner) for start in starts]


def loaded(dtype: DType) -> DType:
    """Gives the dtype in a tile. A row of F4 or F6 may start inside a byte, so those become F16, which is exact."""
    return F16 if dtype.bits < 8 else dtype


def room(tensors: Sides, tile_bytes: int = 0) -> int:
    """Says how many values of each side fit a tile."""
    return (tile_bytes or TILE_BYTES) // len(tensors) // max(loaded(tensor.dtype).size(1) for tensor in tensors)


def cut(tensors: Sides, frame: Box, most: int, most_slots: int = 0, start: int = 0) -> Iterator[Tile]:
    """Gives tiles of at most `most` values, of a frame that begins at the position `start`.

    Tiles that share slots follow each other, and the slots come in row-major order.
    """
    most_slots = most_slots or MAX_SLOTS
    per_256 = sum([tensor.bytes_for(256) for tensor in tensors])  # bytes; so many values fill whole blocks
    slots = frame.slots
    if 0 < slots <= most_slots and (length := slots * frame.length) <= most:  # as most tensors are
        yield Tile(tensors, frame, frame, start, length, length * per_256 // 256)
        return
    width = max(min(frame.inner, most_slots), 1)
    rows = max(min(frame.length, most // width), 1)
    depth = min(most // (rows * width), most_slots // width) if rows >= frame.length and width == frame.inner else 1
    for outer in range(0, frame.outer if frame.inner else 0, depth):
        for left in range(0, frame.inner, width):
            for top in range(0, frame.length or 1, rows):
                box = Box(
                    min(depth, frame.outer - outer), min(rows, frame.length - top), min(width, frame.inner - left)
                )
                first = start + (outer * frame.length + top) * frame.inner + left
                length = box.slots * box.length
                yield Tile(tensors, frame, box, first, length, length * per_256 // 256)


def flat(*tensors: Tensor, tile_bytes: int = 0) -> Iterator[Tile]:
    """Cuts tensors into ranges of positions. An empty tensor has none."""
    count = tensors[0].count
    return cut(tensors, Box(1, count, 1), room(tensors, tile_bytes)) if count else iter(())


@dataclass(eq=False, repr=False)
class FileRead(Generic[Key]):
    """Tiles whose results stand or fall together, as those of one file do."""

    key: Key
    tiles: Iterable[Tile]
    tensors: int = 0  # that the key holds in memory, besides those of the tiles
    hashings: Hashings = field(default_factory=dict)
    is_cancelled: bool = False


class WorkItem(NamedTuple):
    """What one job holds of a read, as a worker is told it."""

    tiles: list[Tile]
    hashings: Hashings
    is_last: bool
    fetched: Mapping[Source, File] = {}  # remote files whose requests have been sent


def deal(
    reads: Iterable[FileRead[Key]], job_bytes: Callable[[int], int]
) -> Iterator[list[tuple[FileRead[Key], WorkItem]]]:
    """Deals reads into jobs: small ones share one, and a large one fills many. `job_bytes` is told what is dealt."""
    job = _OpenJob[Key](job_bytes)
    for read in reads:
        tiles: list[Tile] = []
        may_split = not is_sequential(read.hashings)
        for tile in read.tiles:
            more = max(tile.size, tile.box.slots * SLOT_BYTES)
            if job.held and not job.has_room_for(more) and may_split and not _goes_on(tiles, tile):
                if tiles:
                    job.items.append((read, WorkItem(tiles, read.hashings, False)))
                    tiles = []
                yield job.close()
                if read.is_cancelled:  # on a dead disk or server, each further tile would wait for its own timeout
                    break
            tiles.append(tile)
            job.size += more
            job.held += 1
        job.items.append((read, WorkItem(tiles, read.hashings, True)))
        job.held += read.tensors
        # A request takes long whatever its size, so no other file waits behind it.
        if not job.has_room_for(1) or len(job.items) == MAX_ITEMS or is_remote(tiles):
            yield job.close()
    if job.items:
        yield job.items


class _OpenJob(Generic[Key]):
    """The job that is being filled, with its bytes, and how many tiles and tensors it holds."""

    def __init__(self, job_bytes: Callable[[int], int]) -> None:
        self.items: list[tuple[FileRead[Key], WorkItem]] = []
        self.job_bytes, self.most = job_bytes, job_bytes(0)
        self.dealt = self.size = self.held = 0

    def has_room_for(self, size: int) -> bool:
        return self.size + size <= self.most and self.held < MAX_TENSORS

    def close(self) -> list[tuple[FileRead[Key], WorkItem]]:
        """Gives its items, and begins the next job."""
        items, self.dealt = self.items, self.dealt + self.size
        self.items, self.size, self.held, self.most = [], 0, 0, self.job_bytes(self.dealt)
        return items


def _goes_on(tiles: list[Tile], tile: Tile) -> bool:
    """Whether a tile may need a chunk that the one before it has begun, which another job would decode anew."""
    is_of_the_same = bool(tiles) and tiles[-1].tensors == tile.tensors
    return is_of_the_same and any(tensor.is_decoded_in_chunks for tensor in tile.tensors)


def is_sequential(hashings: Hashings) -> bool:
    """Whether one job must read the whole file, from its start to its end."""
    return bool(hashings) and any(hashing.is_sequential for own in hashings.values() for hashing in own)


def is_remote(tiles: list[Tile]) -> bool:
    """Whether they take requests. All of a small file has come with its header."""
    files = (file_of(tensor.extents[0].source) for tile in tiles[:1] for tensor in tile.tensors)
    return any(isinstance(file, FileVersion) and file.is_remote and file.held < file.size for file in files)
