"""Big-endian values."""

from tensorcheck.dtypes import DType
from tensorcheck.records.tensors import Encoding


class BigEndian(Encoding):
    name = ""

    def __init__(self, dtype: DType) -> None:
        self.block_values, self.block_bytes = 1, dtype.size(1)
        self.word = dtype.real.size(1)

    def decode(self, blocks: memoryview, out: memoryview) -> None:
        import numpy as np

        np.frombuffer(out, f"<u{self.word}")[:] = np.frombuffer(blocks, f">u{self.word}")
