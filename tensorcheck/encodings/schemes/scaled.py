"""FP8 and INT8, with a scale for the tensor, each row or each block. With scales that are bytes, it is MXFP8."""

from tensorcheck.dtypes import ARITHMETIC, F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8, U8
from tensorcheck.encodings.matrix import Matrix, Part
from tensorcheck.encodings.schemes.layer import (
    SCALE_DTYPES,
    LayerTensors,
    Scheme,
    UnknownError,
    as_exponents,
    rank_at_least_2,
)
from tensorcheck.encodings.schemes.packed import zero_points
from tensorcheck.records.tensors import Tensor

CODES = F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8
SCALES = "_scale_inv", "_scale"  # despite its name, the first multiplies too, unless the config says that it divides


def fold(layer: LayerTensors) -> Tensor | None:
    codes, is_weight = layer.get(""), layer.stem.endswith("weight")
    if not codes or codes.dtype not in CODES:
        is_another_schemes = layer.get("_packed") or layer.get("_shape") or (codes and codes.dtype not in ARITHMETIC)
        is_simulated = layer.config.settings.get("quantization_status", "compressed") != "compressed"
        if is_another_schemes or is_simulated or not is_weight or not layer.config.method:
            return None
    if not layer.config.method and not is_weight:  # optimizers and caches have their own layouts
        return None
    *_, rows, columns = rank_at_least_2(layer.take("codes", "", *CODES))
    scales = layer.take("scales", next(filter(layer.get, SCALES)), U8, *SCALE_DTYPES)
    codes = layer.taken["codes"]
    if codes.dtype is I8 and layer.config.method == "fp8":
        raise UnknownError("FP4 in int8")
    parts = {"codes": Part(codes), "scales": layer.grid(as_exponents(scales), codes.shape)}
    if zeros := zero_points(layer, "_zero_point", parts["scales"], 0):
        parts["zeros"] = zeros
    divides = any(str(value).lower() == "inverse" for value in layer.config.values("weight_scale_semantics"))
    name = "INT8" if codes.dtype is I8 else "MXFP8" if scales.dtype is U8 and parts["scales"].width == 32 else "FP8"
    return layer.weight("", codes.shape, Matrix(name, rows, columns, parts, divides=divides))


SCHEME = Scheme(
    ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp8", "modelopt", "auto-round"), SCALES, ("", "_zero_point"), fold
)
