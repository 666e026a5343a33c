"""Formats of weights that are not read."""

import re
from typing import NamedTuple

from tensorcheck.errors import OtherFormatError


class Kind(NamedTuple):
    name: str
    ending: str  # a pattern for the end of a file's name
    signature: bytes = rb"(?!)"  # and one for its first bytes


KINDS = (
    Kind("a Keras archive", r"\.keras"),
    Kind("a NeMo archive", r"\.nemo"),
    Kind("a torch.export archive", r"\.pt2"),
    Kind("a GGML file", r"\.ggml", rb"lmgg|fmgg|tjgg"),
    Kind("an HDF5 file", r"\.(h5|hdf5)", rb"\x89HDF"),
    Kind("a Flax msgpack file", r"\.msgpack"),
    Kind("a TFLite file", r"\.(tflite|litertlm)", rb"....TFL3"),
    Kind("an ONNX Runtime file", r"\.ort", rb"....ORTM"),
    Kind("an ExecuTorch file", r"\.pte", rb"....ET\d\d"),
    Kind("a TensorRT engine", r"\.(engine|plan|trt)", rb"[fp]trt"),
    Kind("a part of an Orbax checkpoint", r"\.ocdbt|(\A|/)_CHECKPOINT_METADATA", rb"\x0c\xdb(\x3a\x2a|\x20\xde)"),
    Kind("a Zarr array", r"\.zarray"),
    Kind("a part of a TensorFlow checkpoint", r"\.data-\d+-of-\d+"),
    Kind("a TensorFlow graph", r"(model|graph|frozen)[^/]*\.pb"),
    Kind("a Core ML model", r"\.mlmodel"),
    Kind("a Caffe model", r"\.caffemodel"),
    Kind("an MXNet file", r"-\d+\.params"),
    Kind("a joblib file", r"\.joblib"),
    Kind("OpenVINO's weights", r"openvino_[^/]*\.bin"),
    Kind("the external data of an ONNX model", r"\.onnx[._]data(_\d+)?"),
    Kind("a tar archive", r"\.(pt|pth|ckpt)\.tar", rb".{257}ustar"),
    Kind("a compressed file", r"(?!)", rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY"),
)
ENDINGS = "|".join(kind.ending for kind in KINDS)


def kind_named(path: str) -> str | None:
    return next((kind.name for kind in KINDS if re.search(rf"(?i)({kind.ending})\Z", path)), None)


def kind_of(start: bytes, path: str) -> str | None:
    """A NeMo archive is a tar archive or a compressed file too, and its name says more."""
    signed = (kind.name for kind in KINDS if re.match(kind.signature, start, re.DOTALL))
    return kind_named(path) if path.lower().endswith(".nemo") else next(signed, None) or kind_named(path)


def refusal(kind: str) -> OtherFormatError:
    return OtherFormatError(f"it is {kind}, which tensorcheck does not read")
