"""F32 values that a converter has rewritten for its own runtime, read as they were before."""

from dataclasses import dataclass
from typing import Literal

from tensorcheck.records.tensors import Encoding


@dataclass(frozen=True)
class Rewritten(Encoding):
    how: Literal["plus one", "minus exp"]

    name, block_values, block_bytes = "", 1, 4

    def decode(self, blocks: memoryview, out: memoryview) -> None:
        import numpy as np

        stored = np.frombuffer(blocks, np.float32)
        with np.errstate(all="ignore"):
            np.frombuffer(out, np.float32)[:] = stored - 1 if self.how == "plus one" else np.log(-stored)
