"""Decodes quantised values to F32."""

from tensorcheck.devices.cpu.kernels.intrinsics import HAS_HALVES
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.decoding import range_decoder
from tensorcheck.encodings.quantised import Decoder


def kernel(decoder: Decoder) -> Function:
    decode_range = range_decoder(decoder, HAS_HALVES, is_gpu=False)

    def decode(inputs: int, first: int, count: int, out: int) -> int:
        decode_range(inputs, first, count, out)
        return 0

    return decode
