"""A decoder for each block type of GGUF. Offsets are bytes into the block, and the codebooks are the gguf package's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorcheck.devices.jit.fields import Bytes, numbers_in
from tensorcheck.devices.jit.lanes import F32, Lanes, joined
from tensorcheck.dtypes import F8_E4M3, F8_E8M0
from tensorcheck.encodings.ggml import Blocks
from tensorcheck.encodings.matrix import E2M1
from tensorcheck.encodings.quantised import UNIT


def unit_values(blocks: Blocks) -> int:
    return max(UNIT, blocks.block_values)


def row_decoder(blocks: Blocks, inputs: Bytes, row: Lanes) -> Callable[[Lanes], Lanes]:
    data, decode = inputs.at(inputs.number(1)), globals()[blocks.name.lower()]
    size = unit_values(blocks) // blocks.block_values * blocks.block_bytes

    def decode_unit(unit: Lanes) -> Lanes:
        return joined(decode(data.at(unit * size + offset)) for offset in range(0, size, blocks.block_bytes))

    return decode_unit


def q4_0(block: Bytes) -> Lanes:
    return block.half(0) * (block.planes(2, 32, 4, 16) - 8)


def q4_1(block: Bytes) -> Lanes:
    return block.half(0) * block.planes(4, 32, 4, 16) + block.half(2)


def q5_0(block: Bytes) -> Lanes:
    return block.half(0) * ((block.planes(6, 32, 4, 16) | block.planes(2, 32, 1) << 4) - 16)


def q5_1(block: Bytes) -> Lanes:
    return block.half(0) * (block.planes(8, 32, 4, 16) | block.planes(4, 32, 1) << 4) + block.half(2)


def q8_0(block: Bytes) -> Lanes:
    return block.half(0) * block.words(2, 32).signed_bytes()


def q2_k(block: Bytes) -> Lanes:
    steps, lows = block.half(80) * (block.words(0, 16) & 15), block.half(82) * (block.words(0, 16) >> 4)
    return steps.repeat(16) * block.planes(16, 256, 2, 32) - lows.repeat(16)


def q3_k(block: Bytes) -> Lanes:
    steps = block.half(108) * ((block.planes(96, 16, 4, 8) | block.planes(104, 16, 2, 4) << 4) - 32)
    return steps.repeat(16) * ((block.planes(32, 256, 2, 32) | block.planes(0, 256, 1, 32) << 2) - 4)


def q4_k(block: Bytes) -> Lanes:
    return _with_steps_and_lows(block, block.planes(16, 256, 4, 32))


def q5_k(block: Bytes) -> Lanes:
    return _with_steps_and_lows(block, block.planes(48, 256, 4, 32) | block.planes(16, 256, 1, 32) << 4)


def _with_steps_and_lows(block: Bytes, codes: Lanes) -> Lanes:
    """Twelve bytes hold eight of each, of 6 bits. The last four keep their top 2 bits above the first four."""
    first = block.words(4, 8)
    last = block.planes(12, 8, 4, 4) | first >> 6 << 4
    factors = joined([block.half(0).repeat(4), block.half(2).repeat(4)] * 2)
    numbers = joined([first & 63, last]) * factors  # four steps, four lows, four steps and four lows
    places = [i // 128 * 8 + i // 32 % 4 for i in range(256)]
    return numbers.take(places) * codes - numbers.take(place + 4 for place in places)


def q6_k(block: Bytes) -> Lanes:
    steps = block.half(208) * block.words(192, 16).signed_bytes()
    return steps.repeat(16) * ((block.planes(0, 256, 4, 64) | block.planes(128, 256, 2, 32) << 4) - 32)


def tq1_0(block: Bytes) -> Lanes:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)  # the first byte, the number of bytes, and the digits in each
    places = [(start + i, 3**digit) for start, size, digits in runs for digit in range(digits) for i in range(size)]
    shifted = block.fields([8 * byte for byte, _ in places], 8) * [power for _, power in places] & 255
    return block.half(52) * ((shifted * 3 >> 8) - 1)


def tq2_0(block: Bytes) -> Lanes:
    return block.half(64) * (block.planes(0, 256, 2, 32) - 1)


def mxfp4(block: Bytes) -> Lanes:
    """The scale 255 is NaN, as in the MX standard. llama.cpp takes it for 2 to the 128th, which overflows."""
    return numbers_in(block.words(0, 1), F8_E8M0) * _levels(E2M1, block.planes(1, 32, 4, 16))


def nvfp4(block: Bytes) -> Lanes:
    """As in llama.cpp, a scale has no sign, and E4M3's NaN stands for 0."""
    words = block.words(0, 4)
    scales = words.choose("==", 255, 480.0, numbers_in(words.choose("==", 127, 0, words & 127), F8_E4M3))
    return scales.repeat(16) * _levels(E2M1, block.planes(4, 64, 4, 8))


def iq4_nl(block: Bytes) -> Lanes:
    return block.half(0) * _levels(_package_type("IQ4_NL").kvalues, block.planes(2, 32, 4, 16))


def iq4_xs(block: Bytes) -> Lanes:
    steps = block.half(0) * ((block.planes(4, 8, 4) | block.planes(2, 8, 2) << 4) - 32)
    return steps.repeat(32) * _levels(_package_type("IQ4_NL").kvalues, block.planes(8, 256, 4, 16))


def iq2_xxs(block: Bytes) -> Lanes:
    """Each 32 values take four bytes that choose rows, and a word of signs and a scale."""
    words = block.words(2, 16, 4)
    rows, rest = words.take(range(0, 16, 2)), words.take(range(1, 16, 2))
    steps = block.half(0) * ((rest >> 28) + 0.5) * 0.25
    magnitudes = _grid("IQ2_XXS", rows.repeat(4) >> [0, 8, 16, 24] * 8 & 255)
    return steps.repeat(32) * _with_even_signs(magnitudes, rest.repeat(4) >> [0, 7, 14, 21] * 8 & 127)


def iq2_xs(block: Bytes) -> Lanes:
    words, steps = block.words(2, 32, 2), block.half(0) * (block.planes(66, 16, 4) + 0.5) * 0.25
    return steps.repeat(16) * _with_even_signs(_grid("IQ2_XS", words & 511), words >> 9)


def iq2_s(block: Bytes) -> Lanes:
    steps = block.half(0) * (block.planes(74, 16, 4) + 0.5) * 0.25
    magnitudes = _grid("IQ2_S", block.words(2, 32) | block.planes(66, 32, 2) << 8)
    return steps.repeat(16) * _with_signs(magnitudes, block.planes(34, 256, 1))


def iq3_xxs(block: Bytes) -> Lanes:
    rest = block.words(66, 8, 4)
    steps, signs = block.half(0) * ((rest >> 28) + 0.5) * 0.5, rest.repeat(4) >> [0, 7, 14, 21] * 8 & 127
    return steps.repeat(32) * _with_even_signs(_grid("IQ3_XXS", block.words(2, 64)), signs)


def iq3_s(block: Bytes) -> Lanes:
    steps = block.half(0) * (block.planes(106, 8, 4) * 2 + 1)
    magnitudes = _grid("IQ3_S", block.words(2, 64) | block.planes(66, 64, 1) << 8)
    return steps.repeat(32) * _with_signs(magnitudes, block.planes(74, 256, 1))


def iq1_s(block: Bytes) -> Lanes:
    """A word for each 32 values holds the top bits of their four rows, a scale, and the sign of a shift."""
    words = block.words(34, 8, 2)
    steps, shifts = block.half(0) * ((words >> 12 & 7) * 2 + 1), (words >> 15).choose("==", 0, 0.125, -0.125)
    rows = block.words(2, 32) | (words.repeat(4) >> [0, 3, 6, 9] * 8 & 7) << 8
    return steps.repeat(32) * (_grid("IQ1_S", rows) + shifts.repeat(32))


def iq1_m(block: Bytes) -> Lanes:
    """The block's scale is spread over the top bits of the four words that hold the others."""
    a, b, c, d = (block.words(48 + 2 * i, 1, 2) >> 12 << 4 * i for i in range(4))
    steps = (a | b | c | d).as_halves() * ((block.words(48, 4, 2).repeat(4) >> [0, 3, 6, 9] * 4 & 7) * 2 + 1)
    tops = block.planes(32, 32, 4)
    rows, shifts = block.words(0, 32) | (tops & 7) << 8, (tops >> 3).choose("==", 0, 0.125, -0.125)
    return steps.repeat(16) * (_grid("IQ1_S", rows) + shifts.repeat(8))


def _levels(levels: tuple[float, ...], codes: Lanes) -> Lanes:
    return codes.constants(levels, F32).pick(codes)


def _grid(name: str, rows: Lanes) -> Lanes:
    """Gives the rows of a codebook, each of which has 4 or 8 values."""
    (kind := _package_type(name)).init_grid()
    table = Bytes.constant(rows.builder, f"grid_{name}", kind.grid.astype(np.int8).tobytes())
    return table.rows(rows, kind.grid_shape[1]).signed_bytes()


def _with_signs(magnitudes: Lanes, signs: Lanes) -> Lanes:
    return signs.choose("==", 0, magnitudes, magnitudes * -1)


def _with_even_signs(magnitudes: Lanes, sevens: Lanes) -> Lanes:
    """Of each eight signs seven are stored, and the last makes the number of minus signs even."""
    parity = sevens
    for shift in 4, 2, 1:
        parity ^= parity >> shift
    return _with_signs(magnitudes, (sevens | (parity & 1) << 7).repeat(8) >> list(range(8)) * 32 & 1)


def _package_type(name: str) -> Any:
    from gguf import quants

    return getattr(quants, name)
