"""GGUF's NVFP4 and FP8, which a tensor `.scale` multiplies. It is left out if it would be 1."""

from tensorcheck.dtypes import F8_E4M3, F32
from tensorcheck.encodings.ggml import Blocks, bytes_of
from tensorcheck.encodings.matrix import Matrix, Part
from tensorcheck.encodings.schemes.layer import LayerTensors, Scheme, rank_at_least_2
from tensorcheck.records.tensors import Tensor


def fold(layer: LayerTensors) -> Tensor | None:
    """Folds a weight with its scale. Beside a weight of another type, a `.scale` is a parameter of its own."""
    codes = layer.get("weight")
    if not codes or codes.type_name not in ("NVFP4", F8_E4M3.name):
        return None
    *_, rows, columns = rank_at_least_2(layer.take("codes", "weight"))
    scales = layer.take("scales", "scale", F32)
    part = Part(codes)
    if isinstance(codes.encoding, Blocks):
        part = Part(bytes_of(codes), blocks=codes.encoding)
        layer.taken["codes"] = part.tensor
    parts = {"codes": part, "scales": layer.per_matrix(scales, codes.shape)}
    return layer.weight("weight", codes.shape, Matrix("NVFP4" if part.blocks else "FP8", rows, columns, parts))


SCHEME = Scheme(("gguf",), ("scale",), ("weight",), fold)
