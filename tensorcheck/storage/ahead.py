"""Keeps several requests under way for a remote file that one thread reads from its start to its end."""

from concurrent.futures import Future, ThreadPoolExecutor

from tensorcheck.storage.base import File

CHUNK_BYTES, REQUESTS = 4 << 20, 16


class ReadAhead(File):
    def __init__(self, file: File) -> None:
        self.file, self.version, self.size = file, file.version, file.size
        self.pool = ThreadPoolExecutor(REQUESTS, "tensorcheck")
        self.chunks: dict[int, Future[bytes | bytearray]] = {}  # by their offsets
        self.passed = 0  # the offset before which no chunk is held

    def fill(self, buffer: memoryview, offset: int) -> None:
        if offset < self.passed:
            self.file.fill(buffer, offset)
            return
        while buffer:
            self.passed = offset - offset % CHUNK_BYTES
            starts = range(self.passed, self.size, CHUNK_BYTES)[:REQUESTS]
            self.chunks = {
                at: self.chunks.get(at) or self.pool.submit(self.file.read, at, CHUNK_BYTES) for at in starts
            }
            part = memoryview(self.chunks[self.passed].result())[offset - self.passed :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
