"""How many requests a server is sent at once. The number grows while the rate does, and halves if the server asks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from threading import Condition
from typing import TypeVar

from tensorcheck.storage.base import MAX_REQUESTS

Result = TypeVar("Result")

FIRST_LIMIT = 16
MIN_GAIN = 1.1
REQUEST_BYTES = 64 << 10  # what a reply counts for, besides its body


@dataclass
class _Round:
    """A period over which the rate is measured. It lasts until as many requests have ended as may run at once."""

    started: float = field(default_factory=time.perf_counter)
    ended: int = 0
    size: int = 0
    was_full: bool = False
    was_refused: bool = False


class Throttle:
    def __init__(self) -> None:
        self.limit, self.running, self.turn = FIRST_LIMIT, 0, Condition()
        self.rate = 0.0  # of the last round
        self.was_ever_refused = False
        self.round = _Round()

    def run(self, request: Callable[[], Result]) -> Result:
        with self.turn:
            while self.running >= self.limit:
                self.round.was_full = True
                self.turn.wait(1)  # since on Windows, Ctrl-C does not end a wait
            self.running += 1
        size = REQUEST_BYTES
        try:
            result = request()
            size += len(result) if isinstance(result, bytes | memoryview) else 0
            return result
        finally:
            self._end(size)

    def back_off(self) -> None:
        """Halves the limit, once in a round, since its requests are refused together."""
        with self.turn:
            if not self.round.was_refused:
                self.limit = max(self.limit // 2, 1)
            self.round.was_refused = self.was_ever_refused = True

    def _end(self, size: int) -> None:
        with self.turn:
            this = self.round
            self.running, this.ended, this.size = self.running - 1, this.ended + 1, this.size + size
            if this.ended >= self.limit:
                self.round = _Round()
                before, self.rate = self.rate, this.size / max(self.round.started - this.started, 1e-9)
                if this.was_full and not this.was_refused:
                    may_double = self.rate > MIN_GAIN * before and not self.was_ever_refused
                    self.limit = min(2 * self.limit if may_double else self.limit + 1, MAX_REQUESTS)
            self.turn.notify(max(self.limit - self.running, 0))


@cache
def throttle_of(server: str) -> Throttle:
    return Throttle()
