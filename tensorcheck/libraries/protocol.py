"""What passes between the program and a helper process: plain values, each after its length."""

import faulthandler
import marshal
import sys
from typing import IO, Any

from tensorcheck.streams import PositionedStream

PATIENCE = 10  # seconds for which a library may work on one item
MAX_READ_BYTES = 16 << 20


def send(pipe: IO[bytes], value: Any) -> None:
    data = marshal.dumps(value)
    pipe.write(len(data).to_bytes(8))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other side has gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8))))


def note_progress() -> None:
    """Ends the helper unless it is called again in time. The timer needs no lock that a stuck library could hold."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)


class AskedStream(PositionedStream):
    """The bytes that a helper was called with, which it asks the program for."""

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._ask(MAX_READ_BYTES), b""))

    def readinto(self, buffer: Any) -> int:
        data = self._ask(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _ask(self, size: int) -> bytes:
        if self.position >= self.size:
            return b""
        faulthandler.cancel_dump_traceback_later()  # a server may take long
        send(sys.stdout.buffer, ("read", (self.position, min(size, MAX_READ_BYTES, self.size - self.position))))
        data: bytes = receive(sys.stdin.buffer)
        note_progress()
        self.position += len(data)
        return data
