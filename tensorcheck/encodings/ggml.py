"""The block types of GGUF. Each block carries its own scales."""

from dataclasses import dataclass, replace
from functools import lru_cache

from tensorcheck.dtypes import U8
from tensorcheck.encodings.quantised import UNIT, Decoder, Quantised, Span
from tensorcheck.records.tensors import Extent, Tensor


@dataclass(frozen=True)
class Blocks(Quantised):
    name: str
    block_values: int
    block_bytes: int

    @property
    def decoder(self) -> Decoder:
        return Decoder("ggml", self)

    def numbers(self, tensor: Tensor) -> list[int]:
        return [tensor.count]  # as one long row

    def spans(self, tensor: Tensor, positions: range) -> list[Span]:
        start = positions.start - positions.start % max(UNIT, self.block_values)
        stop = positions.stop + -positions.stop % self.block_values
        return [Span(bytes_of(tensor), range(tensor.bytes_for(start), tensor.bytes_for(stop)))]


@lru_cache(16)
def bytes_of(tensor: Tensor) -> Tensor:
    """Gives the stored bytes of a tensor of blocks, as a tensor of U8."""

    def in_bytes(extent: Extent) -> Extent:
        """Counts its last axis in bytes. A box always holds whole rows."""
        strides, box = extent.strides, extent.box
        return extent._replace(strides=strides and (*strides[:-1], 1), box=box and (*box[:-1], range(row)))

    row = tensor.bytes_for(tensor.shape[-1])
    extents = tuple(map(in_bytes, tensor.extents))
    return replace(tensor, dtype=U8, shape=(*tensor.shape[:-1], row), extents=extents, encoding=None)


TYPES = {  # by their numbers in a file
    2: Blocks("Q4_0", 32, 18),
    3: Blocks("Q4_1", 32, 20),
    6: Blocks("Q5_0", 32, 22),
    7: Blocks("Q5_1", 32, 24),
    8: Blocks("Q8_0", 32, 34),
    10: Blocks("Q2_K", 256, 84),
    11: Blocks("Q3_K", 256, 110),
    12: Blocks("Q4_K", 256, 144),
    13: Blocks("Q5_K", 256, 176),
    14: Blocks("Q6_K", 256, 210),
    16: Blocks("IQ2_XXS", 256, 66),
    17: Blocks("IQ2_XS", 256, 74),
    18: Blocks("IQ3_XXS", 256, 98),
    19: Blocks("IQ1_S", 256, 50),
    20: Blocks("IQ4_NL", 32, 18),
    21: Blocks("IQ3_S", 256, 110),
    22: Blocks("IQ2_S", 256, 82),
    23: Blocks("IQ4_XS", 256, 136),
    29: Blocks("IQ1_M", 256, 56),
    34: Blocks("TQ1_0", 256, 54),
    35: Blocks("TQ2_0", 256, 66),
    39: Blocks("MXFP4", 32, 17),
    40: Blocks("NVFP4", 64, 36),
    41: Blocks("Q1_0", 128, 18),
    42: Blocks("Q2_0", 64, 18),
}
