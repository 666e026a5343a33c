"""Blocks are hashed from reads that come in any order."""

import hashlib
import random

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from tensorcheck.records.tensors import Hashing
from tensorcheck.storage import ahead
from tensorcheck.storage.base import File
from tensorcheck.storage.hashing import Hashed

DATA = random.Random(0).randbytes(100)
READS = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 40)), max_size=8)


class Bytes(File):
    size, is_remote = len(DATA), False

    def __init__(self):
        self.version, self.fetched = self, 0

    def fill(self, buffer, offset):
        self.fetched += len(buffer)
        buffer[:] = DATA[offset : offset + len(buffer)]


@given(READS, st.integers(1, 100), st.sampled_from([1, 8, 32, 128]), st.booleans())
def test_each_block_whose_first_byte_is_read_gets_its_hash(reads, size, block_bytes, is_shown):
    blocks, whole = Hashing("", "XXH3-128", size, block_bytes), Hashing("", "SHA-256", 100, 100)
    file = Hashed(Bytes(), [blocks, whole])
    for offset, length in reads:
        if is_shown:
            file.see(offset, memoryview(DATA[offset : offset + length]))
        else:
            assert file.read(offset, length) == DATA[offset : offset + length]
    starts = [at for at in range(0, size, block_bytes) if any(0 <= at - offset < length for offset, length in reads)]
    expected = {at // block_bytes: xxhash.xxh3_128_digest(DATA[:size][at : at + block_bytes]) for at in starts}
    assert file.finish() == {blocks: expected, whole: {0: hashlib.sha256(DATA).digest()}}


def test_reads_in_order_fetch_each_byte_once():
    file = Hashed(plain := Bytes(), [Hashing("", "XXH3-128", 100, 16), Hashing("", "SHA-256", 100, 100)])
    for offset in range(0, 100, 10):
        file.fill(memoryview(bytearray(10)), offset)
    file.finish()
    assert plain.fetched == 100


@given(READS)
def test_reading_ahead_gives_the_same_bytes(reads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ahead, "CHUNK_BYTES", 7)
        file = ahead.ReadAhead(Bytes())
        assert [file.read(*read) for read in reads] == [DATA[offset:][:length] for offset, length in reads]
        file.close()
