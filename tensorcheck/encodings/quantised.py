"""What all quantised tensors have in common: a kernel decodes them to F32, from the bytes that they name."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from tensorcheck.records.tensors import Encoding, Tensor

UNIT = 128  # a kernel decodes at least so many values of a row at once, from a column that is a multiple of it
SLACK_BYTES = 1024  # after each span, since a unit may reach past the end of its row


class Decoder(NamedTuple):
    """What a decoding kernel is compiled for."""

    family: str  # a module of `devices.jit`
    options: Hashable


class Span(NamedTuple):
    """Stored values that a kernel reads."""

    tensor: Tensor
    positions: range


class Quantised(Encoding):
    @property
    @abstractmethod
    def decoder(self) -> Decoder: ...

    @abstractmethod
    def numbers(self, tensor: Tensor) -> list[int]:
        """Gives the sizes that the kernel needs. The first is the length of a row."""

    @abstractmethod
    def spans(self, tensor: Tensor, positions: range) -> list[Span]:
        """Gives all that the kernel reads to decode these values, with the codes first."""

    def tile_values(self, most_bytes: int) -> int:
        """Says how many values to take at once, so that no word of codes is split."""
        return max(most_bytes // self.block_bytes, 1) * self.block_values
