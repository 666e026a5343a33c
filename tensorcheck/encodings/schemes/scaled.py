"""FP8 and INT8, with a scale for the tensor, each row or each block. With scales that are bytes, it is MXFP8."""

from tensorcheck.dtypes import F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8, U8
from tensorcheck.encodings.matrix import Matrix, Part
from tensorcheck.encodings.schemes.layer import SCALE_DTYPES, Layer, Scheme, UnknownError, as_exponents, rank_at_least_2
from tensorcheck.encodings.schemes.packed import zero_points
from tensorcheck.records.tensors import Tensor

SCALES = "_scale_inv", "_scale"  # despite its name, the first multiplies too


def fold(layer: Layer) -> Tensor | None:
    if not (codes := layer.get("")) or codes.dtype not in (F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8):
        return None
    if not layer.config.method and not layer.stem.endswith("weight"):  # optimizers and caches have their own layouts
        return None
    *_, rows, columns = rank_at_least_2(layer.take("codes", ""))
    scales = layer.take("scales", next(filter(layer.get, SCALES)), U8, *SCALE_DTYPES)
    if codes.dtype is I8 and layer.config.method == "fp8":
        raise UnknownError("FP4 in int8")
    parts = {"codes": Part(codes), "scales": layer.grid(as_exponents(scales), codes.shape)}
    if zeros := zero_points(layer, "_zero_point", parts["scales"], 0):
        parts["zeros"] = zeros
    name = "INT8" if codes.dtype is I8 else "MXFP8" if scales.dtype is U8 and parts["scales"].width == 32 else "FP8"
    return layer.weight("", codes.shape, Matrix(name, rows, columns, parts))


SCHEME = Scheme(("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp8", "modelopt", "auto-round"), SCALES, fold)
