"""Decodes quantised values to F32."""

from tensorcheck.devices.cpu.compiler import target
from tensorcheck.devices.cpu.kernels.intrinsics import HAS_HALVES
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.decoding import range_decoder
from tensorcheck.devices.jit.lanes import Machine
from tensorcheck.encodings.quantised import Decoder


def kernel(decoder: Decoder) -> Function:
    features = target()[1].split(",")
    has_short_tables = "+avx2" in features and "+avx512f" not in features
    decode_range = range_decoder(
        decoder, Machine(is_gpu=False, has_halves=HAS_HALVES, has_short_tables=has_short_tables)
    )

    def decode(inputs: int, first: int, count: int, out: int) -> int:
        decode_range(inputs, first, count, out)
        return 0

    return decode
