"""Each block type of GGUF, with the gguf package as the oracle."""

import gguf
import numpy as np
import pytest

from tensorcheck.checkpoints.pair import load_side
from tensorcheck.encodings.ggml import TYPES
from tensorcheck.execution.values import Values
from tests.gguf_files import random_blocks, write_gguf

NAMES = [blocks.name for blocks in TYPES.values()]


def test_the_table_has_every_type_that_the_package_decodes():
    theirs = {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.quants._type_traits}
    del theirs[gguf.GGMLQuantizationType.BF16]
    assert {number: (b.name, b.block_values, b.block_bytes) for number, b in TYPES.items()} == theirs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_random_bytes_decode_to_the_same_values(tmp_path, name):
    blocks, x = random_blocks(name, (40, 768), is_finite=False)
    (tensor,) = load_side(str(write_gguf(tmp_path / "m.gguf", {"w": blocks}))).tensors.values()
    if name == "MXFP4":  # whose scale 255 the package takes for a number
        x[np.repeat(blocks[0][:, ::17] == 255, 32, axis=1)] = np.nan
    with Values() as values:
        for first, count in (0, x.size), (1, 1), (31, 2), (300, 1000), (x.size - 3, 3):
            ours = np.frombuffer(values.copy(tensor, first, count), np.float32)
            np.testing.assert_array_equal(ours, x.ravel()[first : first + count])
