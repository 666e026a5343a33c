"""A decoder for each block type of GGUF. The codebooks are the gguf package's.

Each splits its block into members, by their sizes in bytes. A block has a `scale` in F16. Its groups of 16 or 32
values may each have a small integer of their own, which makes that scale their `step`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorcheck.devices.jit.codec import BYTE
from tensorcheck.devices.jit.fields import Bytes, numbers_in
from tensorcheck.devices.jit.lanes import F32, Lanes, joined
from tensorcheck.dtypes import F8_E4M3, F8_E8M0
from tensorcheck.encodings.ggml import Blocks
from tensorcheck.encodings.matrix import E2M1
from tensorcheck.encodings.quantised import UNIT


def unit_values(blocks: Blocks) -> int:
    return max(UNIT, blocks.block_values)


def row_decoder(blocks: Blocks, inputs: Bytes, row: Lanes) -> Callable[[Lanes], Lanes]:
    return partial(decode_unit, blocks, inputs.at(inputs.number(1)))


def decode_unit(blocks: Blocks, data: Bytes, unit: Lanes) -> Lanes:
    decode, size = globals()[blocks.name.lower()], unit_values(blocks) // blocks.block_values * blocks.block_bytes
    return joined(decode(data.at(unit * size + offset)) for offset in range(0, size, blocks.block_bytes))


def q1_0(block: Bytes) -> Lanes:
    scale, signs = block.split(2, 16)
    return scale.half() * (signs.planes(128, 1) * 2 - 1)


def q2_0(block: Bytes) -> Lanes:
    scale, codes = block.split(2, 16)
    return scale.half() * (codes.planes(64, 2) - 1)


def q4_0(block: Bytes) -> Lanes:
    scale, codes = block.split(2, 16)
    return scale.half() * (codes.planes(32, 4, 16) - 8)


def q4_1(block: Bytes) -> Lanes:
    scale, least, codes = block.split(2, 2, 16)
    return scale.half() * codes.planes(32, 4, 16) + least.half()


def q5_0(block: Bytes) -> Lanes:
    scale, top_bits, codes = block.split(2, 4, 16)
    return scale.half() * ((codes.planes(32, 4, 16) | top_bits.planes(32, 1) << 4) - 16)


def q5_1(block: Bytes) -> Lanes:
    scale, least, top_bits, codes = block.split(2, 2, 4, 16)
    return scale.half() * (codes.planes(32, 4, 16) | top_bits.planes(32, 1) << 4) + least.half()


def q8_0(block: Bytes) -> Lanes:
    scale, codes = block.split(2, 32)
    return scale.half() * codes.words(32).signed_bytes()


def q2_k(block: Bytes) -> Lanes:
    groups, codes, scale, low_scale = block.split(16, 64, 2, 2)
    steps, lows = scale.half() * groups.words(16).low_bits(4), low_scale.half() * (groups.words(16) >> 4)
    return steps.repeat(16) * codes.planes(256, 2, 32) - lows.repeat(16)


def q3_k(block: Bytes) -> Lanes:
    top_bits, codes, groups, group_tops, scale = block.split(32, 64, 8, 4, 2)
    steps = scale.half() * ((groups.planes(16, 4, 8) | group_tops.planes(16, 2, 4) << 4) - 32)
    return steps.repeat(16) * ((codes.planes(256, 2, 32) | top_bits.planes(256, 1, 32) << 2) - 4)


def q4_k(block: Bytes) -> Lanes:
    head, codes = block.split(16, 128)
    return _with_steps_and_lows(head, codes.planes(256, 4, 32))


def q5_k(block: Bytes) -> Lanes:
    head, top_bits, codes = block.split(16, 32, 128)
    return _with_steps_and_lows(head, codes.planes(256, 4, 32) | top_bits.planes(256, 1, 32) << 4)


def _with_steps_and_lows(head: Bytes, codes: Lanes) -> Lanes:
    """Twelve bytes hold eight of each, of 6 bits. The last four keep their top 2 bits above the first four."""
    scale, low_scale, first_groups, last_groups = head.split(2, 2, 8, 4)
    first = first_groups.words(8)
    last = last_groups.planes(8, 4, 4) | first >> 6 << 4
    factors = joined([scale.half().repeat(4), low_scale.half().repeat(4)] * 2)
    numbers = joined([first.low_bits(6), last]) * factors  # four steps, four lows, four steps and four lows
    places = [i // 128 * 8 + i // 32 % 4 for i in range(256)]
    return numbers.take(places) * codes - numbers.take(place + 4 for place in places)


def q6_k(block: Bytes) -> Lanes:
    codes, top_bits, groups, scale = block.split(128, 64, 16, 2)
    steps = scale.half() * groups.words(16).signed_bytes()
    return steps.repeat(16) * ((codes.planes(256, 4, 64) | top_bits.planes(256, 2, 32) << 4) - 32)


def tq1_0(block: Bytes) -> Lanes:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    fractions, scale = block.split(52, 2)
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)  # the first byte, the number of bytes, and the digits in each
    places = [(start + i, 3**digit) for start, size, digits in runs for digit in range(digits) for i in range(size)]
    shifted = (fractions.fields([8 * byte for byte, _ in places], 8) * [power for _, power in places]).low_bits(8)
    return scale.half() * ((shifted * 3 >> 8) - 1)


def tq2_0(block: Bytes) -> Lanes:
    codes, scale = block.split(64, 2)
    return scale.half() * (codes.planes(256, 2, 32) - 1)


def mxfp4(block: Bytes) -> Lanes:
    """The scale 255 is NaN, as in the MX standard. llama.cpp takes it for 2 to the 128th, which overflows."""
    scale, codes = block.split(1, 16)
    return numbers_in(scale.words(1), F8_E8M0) * _levels(E2M1, codes.planes(32, 4, 16))


def nvfp4(block: Bytes) -> Lanes:
    """As in llama.cpp, a scale has no sign, and E4M3's NaN stands for 0, or with the sign bit for 480."""
    groups, codes = block.split(4, 32)
    words = groups.words(4)
    magnitudes = words.choose("==", BYTE.magnitude, 0, words & BYTE.magnitude)
    steps = words.choose("==", BYTE.sign | BYTE.magnitude, 480.0, numbers_in(magnitudes, F8_E4M3))
    return steps.repeat(16) * _levels(E2M1, codes.planes(64, 4, 8))


def iq4_nl(block: Bytes) -> Lanes:
    scale, codes = block.split(2, 16)
    return scale.half() * _levels(_package_type("IQ4_NL").kvalues, codes.planes(32, 4, 16))


def iq4_xs(block: Bytes) -> Lanes:
    scale, group_tops, groups, codes = block.split(2, 2, 4, 128)
    steps = scale.half() * ((groups.planes(8, 4) | group_tops.planes(8, 2) << 4) - 32)
    return steps.repeat(32) * _levels(_package_type("IQ4_NL").kvalues, codes.planes(256, 4, 16))


def iq2_xxs(block: Bytes) -> Lanes:
    """Each 32 values take a word whose four bytes choose rows, and a word of signs and a step."""
    scale, groups = block.split(2, 64)
    words = groups.words(16, 4)
    rows, signs_and_steps = words.take(range(0, 16, 2)), words.take(range(1, 16, 2))
    steps = scale.half() * ((signs_and_steps >> 28) + 0.5) * 0.25
    magnitudes = _grid("IQ2_XXS", _four_fields(rows, 8))
    return steps.repeat(32) * _with_even_signs(magnitudes, _four_fields(signs_and_steps, 7))


def iq2_xs(block: Bytes) -> Lanes:
    """A word of 16 bits has 9 that choose a row, and 7 signs."""
    scale, rows_and_signs, groups = block.split(2, 64, 8)
    words, steps = rows_and_signs.words(32, 2), scale.half() * (groups.planes(16, 4) + 0.5) * 0.25
    return steps.repeat(16) * _with_even_signs(_grid("IQ2_XS", words.low_bits(9)), words >> 9)


def iq2_s(block: Bytes) -> Lanes:
    scale, rows, signs, row_tops, groups = block.split(2, 32, 32, 8, 8)
    steps = scale.half() * (groups.planes(16, 4) + 0.5) * 0.25
    magnitudes = _grid("IQ2_S", rows.words(32) | row_tops.planes(32, 2) << 8)
    return steps.repeat(16) * _with_signs(magnitudes, signs.planes(256, 1))


def iq3_xxs(block: Bytes) -> Lanes:
    scale, rows, groups = block.split(2, 64, 32)
    signs_and_steps = groups.words(8, 4)
    steps, signs = scale.half() * ((signs_and_steps >> 28) + 0.5) * 0.5, _four_fields(signs_and_steps, 7)
    return steps.repeat(32) * _with_even_signs(_grid("IQ3_XXS", rows.words(64)), signs)


def iq3_s(block: Bytes) -> Lanes:
    scale, rows, row_tops, signs, groups = block.split(2, 64, 8, 32, 4)
    steps = scale.half() * (groups.planes(8, 4) * 2 + 1)
    magnitudes = _grid("IQ3_S", rows.words(64) | row_tops.planes(64, 1) << 8)
    return steps.repeat(32) * _with_signs(magnitudes, signs.planes(256, 1))


def iq1_s(block: Bytes) -> Lanes:
    """A word for each 32 values holds the top bits of their four rows, a step, and the sign of a shift."""
    scale, rows, groups = block.split(2, 32, 16)
    words = groups.words(8, 2)
    steps, shifts = scale.half() * ((words >> 12).low_bits(3) * 2 + 1), (words >> 15).choose("==", 0, 0.125, -0.125)
    return steps.repeat(32) * (_grid("IQ1_S", rows.words(32) | _four_fields(words, 3) << 8) + shifts.repeat(32))


def iq1_m(block: Bytes) -> Lanes:
    """The scale is spread over the top bits of the four words that hold the steps. A row's top has a shift's sign."""
    rows, row_tops, groups = block.split(32, 16, 8)
    a, b, c, d = (groups.at(2 * i).words(1, 2) >> 12 << 4 * i for i in range(4))
    steps = (a | b | c | d).as_halves() * (_four_fields(groups.words(4, 2), 3) * 2 + 1)
    tops = row_tops.planes(32, 4)
    numbers, shifts = rows.words(32) | tops.low_bits(3) << 8, (tops >> 3).choose("==", 0, 0.125, -0.125)
    return steps.repeat(16) * (_grid("IQ1_S", numbers) + shifts.repeat(8))


def _four_fields(words: Lanes, bits: int) -> Lanes:
    """Gives the four lowest fields of each word."""
    return (words.repeat(4) >> [0, bits, 2 * bits, 3 * bits] * len(words)).low_bits(bits)


def _levels(levels: tuple[float, ...], codes: Lanes) -> Lanes:
    return codes.constants(levels, F32).pick(codes)


def _grid(name: str, rows: Lanes) -> Lanes:
    """Gives the rows of a codebook, each of which has 4 or 8 values."""
    kind = _package_type(name)
    kind.init_grid()
    table = Bytes.constant(rows.builder, f"grid_{name}", kind.grid.astype(np.int8).tobytes())
    return table.rows(rows, kind.grid_shape[1]).signed_bytes()


def _with_signs(magnitudes: Lanes, signs: Lanes) -> Lanes:
    return signs.choose("==", 0, magnitudes, magnitudes * -1)


def _with_even_signs(magnitudes: Lanes, sevens: Lanes) -> Lanes:
    """Of each eight signs seven are stored, and the last makes the number of minus signs even."""
    parity = sevens
    for shift in 4, 2, 1:
        parity ^= parity >> shift
    eights = sevens | parity.low_bits(1) << 7
    return _with_signs(magnitudes, (eights.repeat(8) >> list(range(8)) * 32).low_bits(1))


def _package_type(name: str) -> Any:
    from gguf import quants

    return getattr(quants, name)
