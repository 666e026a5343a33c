"""Hashes the blocks of a file from the reads that other work makes of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorcheck.records.tensors import Hashes, Hashing
from tensorcheck.storage.base import File

STEP, REMOTE_STEP = 512 << 10, 8 << 20  # bytes that are read at once, of those that the work leaves out


class Hashed(File):
    """A file whose reads pass through hashes.

    The hashes of two pieces cannot be joined. So whoever reads the first byte of a block hashes all of that block, and
    reads for this what its work leaves out. Reads may thus come in any order, and overlap.
    """

    def __init__(self, file: File, hashings: Sequence[Hashing]) -> None:
        self.file, self.version, self.size = file, file.version, file.size
        self.hashers = [_BlockHasher(file, hashing) for hashing in hashings]

    def fill(self, buffer: memoryview, offset: int) -> None:
        for hasher in self.hashers:  # first reads what is skipped, so that a remote file is fetched in order
            hasher.catch_up(offset // hasher.hashing.block_bytes, offset)
        self.file.fill(buffer, offset)
        self.see(offset, buffer)

    def close(self) -> None:
        self.file.close()

    def see(self, offset: int, data: memoryview) -> None:
        """Takes in bytes that were read from the file in another way."""
        for hasher in self.hashers:
            hasher.see(offset, data)

    def finish(self) -> Hashes:
        """Completes each block that was begun."""
        return {hasher.hashing: hasher.finish() for hasher in self.hashers}


@dataclass(slots=True)
class _Block:
    state: Any  # as hashlib has them
    done: int  # the offset of the next byte that it needs
    stop: int


class _BlockHasher:
    def __init__(self, file: File, hashing: Hashing) -> None:
        self.file, self.hashing = file, hashing
        self.hashes: dict[int, bytes] = {}
        self.begun = {0: _Block(start_hash(hashing), 0, hashing.size)} if hashing.is_sequential else {}
        self.spare = bytearray()

    def see(self, offset: int, data: memoryview) -> None:
        """Hashes bytes that were read. It runs for each half megabyte of a scan, so it makes few calls."""
        _, _, size, block_bytes = self.hashing
        end = min(offset + len(data), size)
        for start in range(offset - offset % block_bytes, end, block_bytes):
            number = start // block_bytes
            block = self.begun.get(number)
            if not block:
                if start < offset or number in self.hashes:
                    continue
                block = self.begun[number] = _Block(start_hash(self.hashing), start, min(start + block_bytes, size))
            if block.done < offset:
                self.catch_up(number, offset)
            if block.done < end:
                self._add(number, block, data[block.done - offset : block.stop - offset])

    def catch_up(self, number: int, offset: int) -> None:
        """If the block has been begun, reads it up to the offset."""
        step = REMOTE_STEP if self.file.version.is_remote else STEP
        block = self.begun.get(number)
        while block and block.done < min(offset, block.stop):
            size = min(min(offset, block.stop) - block.done, step)
            if len(self.spare) < size:
                self.spare = bytearray(size)
            data = memoryview(self.spare)[:size]
            self.file.fill(data, block.done)
            self._add(number, block, data)

    def finish(self) -> dict[int, bytes]:
        for number in list(self.begun):
            self.catch_up(number, self.hashing.size)
        return self.hashes

    def _add(self, number: int, block: _Block, data: memoryview) -> None:
        block.state.update(data)
        block.done += len(data)
        if block.done == block.stop:
            self.hashes[number] = self.begun.pop(number).state.digest()


def start_hash(hashing: Hashing) -> Any:
    if hashing.algorithm == "SHA-256":
        return hashlib.sha256()
    if hashing.algorithm == "Git SHA-1":
        return hashlib.sha1(b"blob %d\0" % hashing.size, usedforsecurity=False)
    assert hashing.algorithm == "XXH3-128"
    import xxhash

    return xxhash.xxh3_128()
