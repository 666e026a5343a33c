"""Bytes that are read by offset, as a stream for the libraries that want a file object."""

import io


class PositionedStream(io.RawIOBase):
    """Keeps the position in `size` bytes. A subclass adds `readinto`, which moves it on."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self.position = position
        return position
