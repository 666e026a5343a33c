"""AWQ in its GEMM layout: codes and zeros of 4 bits, packed along the outputs in an order of their own."""

from tensorcheck.dtypes import I32
from tensorcheck.encodings.matrix import Matrix, Part
from tensorcheck.encodings.schemes.gptq import is_awq
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    LayerTensors,
    Scheme,
    UnknownError,
    expect,
    rank_at_least_2,
)
from tensorcheck.records.tensors import Tensor

ORDER = 0, 4, 1, 5, 2, 6, 3, 7


def fold(layer: LayerTensors) -> Tensor | None:
    if not is_awq(layer):
        return None
    settings = layer.config.settings
    version, bits = str(settings.get("version") or "gemm").lower(), settings.get("bits", settings.get("w_bit", 4))
    if version != "gemm" or bits != 4:
        raise UnknownError(f"the layout {version} with {bits} bits")
    codes, zeros = layer.take("codes", "qweight", I32), layer.take("zeros", "qzeros", I32)
    scales = layer.take("scales", "scales", *SCALE_DTYPES)
    (inputs, words), (count, _) = rank_at_least_2(codes, False), rank_at_least_2(scales, False)
    if not layer.config.method and scales.shape == (inputs, scales.shape[1]) != (count, 8 * words):
        raise UnknownError("the layout gemv")
    size = layer.block(expect(scales, (count, 8 * words)), count, inputs)
    parts = {
        "codes": Part(codes, bits=4, order=ORDER),
        "scales": Part(scales, size),
        "zeros": Part(expect(zeros, (count, words)), size, bits=4, order=ORDER),
    }
    return layer.weight("weight", (inputs, 8 * words), Matrix("AWQ4", inputs, 8 * words, parts)).transposed()


SCHEME = Scheme(("awq", "auto-round"), ("qweight", "qzeros"), ("scales",), fold)
