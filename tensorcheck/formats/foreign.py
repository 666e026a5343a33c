"""Files that are not read: weights in other formats, archives, and what is known to hold no tensors."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorcheck.errors import OtherFormatError
from tensorcheck.formats.base import has_tar_header
from tensorcheck.paths import slashed
from tensorcheck.patterns import regex


class FileKind(NamedTuple):
    name: str
    ending: str = r"(?!)"  # a pattern for the end of a file's name, which by default matches none
    signature: bytes = rb"(?!)"  # and one for its first bytes


NO_ARCHIVE = "a file that is only named as an archive"
UNKNOWN = "a file of an unknown format"
WEIGHT_KINDS = (
    FileKind(NO_ARCHIVE, r"\.(keras|nemo)"),
    FileKind("a GGML file", r"\.ggml", rb"lmgg|fmgg|tjgg"),
    FileKind("a TFLite file", r"\.(tflite|litertlm)", rb"....TFL3"),
    FileKind("an ONNX Runtime file", r"\.ort", rb"....ORTM"),
    FileKind("an ExecuTorch file", r"\.pte", rb"....ET\d\d"),
    FileKind("a TensorRT engine", r"\.(engine|plan|trt)", rb"[fp]trt"),
    FileKind("a stray part of an Orbax checkpoint", r"\.ocdbt", rb"\x0c\xdb(\x3a\x2a|\x20\xde)"),
    FileKind("a part of a TensorFlow checkpoint", r"\.data-\d+-of-\d+"),
    FileKind("a TensorFlow graph", r"(model|graph|frozen)[^/]*\.pb"),
    FileKind("a Core ML model", r"\.mlmodel"),
    FileKind("a Caffe model", r"\.caffemodel"),
    FileKind("an MXNet file", r"-\d+\.params"),
    FileKind("a joblib file", r"\.joblib"),
    FileKind("OpenVINO's weights", r"openvino_[^/]*\.bin"),
    FileKind("the external data of an ONNX model", r"\.onnx[._]data(_\d+)?"),
)
LOGITS = FileKind("a file of llama.cpp's logits", signature=rb"_logits_")
ZIP = FileKind("a zip archive", signature=rb"PK\x03\x04")
TAR = FileKind("a tar archive", r"\.(pt|pth|ckpt)\.tar", rb".{257}ustar")
COMPRESSED = FileKind("a compressed file", signature=rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY")
KINDS, CONTAINERS = (*WEIGHT_KINDS, LOGITS, TAR, COMPRESSED), (ZIP, TAR, COMPRESSED)
OF_WEIGHTS = {kind.name for kind in WEIGHT_KINDS}
ENDINGS = "|".join(kind.ending for kind in KINDS)
# An archive of such a name is opened whatever its first members are.
MODEL_ARCHIVE = regex(
    r"(?is).*\.(keras|nemo|(pt|pth|ckpt)\.tar)"
    r"|(.*[._-])?(model|weights|adapter|checkpoint|ckpt)([._-]?\d+)*\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)"
)

# A file with one of these suffixes is not opened, so that a folder of a million pictures stays quick.
SPARED_SUFFIXES = frozenset(
    """
    avif bmp dcm exr gif heic ico jpeg jpg png psd svg tga tif tiff webp
    aac avi flac m4a mid mkv mov mp3 mp4 ogg opus wav webm
    arrow csv db feather jsonl ndjson orc parquet sqlite tfrecord tsv xls xlsx
    bib doc docx htm html ipynb log md pdf pptx rst tex ttf txt woff woff2
    cfg conf ini jinja json lock sarif seal sha256 tiktoken toml xml yaml yml gitattributes gitignore
    bat c cc cpp css cu cuh dll dylib exe go h hpp jar java js o py pyc pyd pyi rs sh so ts whl
    """.split()  # noqa: SIM905
)
NO_TENSORS = regex(
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8|RIFF|%PDF|\x7fELF|PAR1|ARROW1|SQLite format"
    rb"|\0\0\0\x01Bud1|\xff\xfe|\xfe\xff"  # macOS's .DS_Store, and text in UTF-16
    rb"|\n.\n.[^\0]{1,40}\x15"  # a SentencePiece model
    rb"|.{12,40}brain\.Event"  # TensorBoard's log
    rb"|[^\0-\x06\x0e-\x1a]*\Z"  # text
)
# What the keys near the start of a file say of it.
WEIGHT_KEYS = regex(rb"[./_](weight|bias|kernel)\b|\.weight|state_dict|model_weights|layer_names|keras|params")
OPTIMIZER_KEYS = regex(rb"param_groups|exp_avg|momentum|square_avg|optimizer|opt_state")


def is_spared(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in SPARED_SUFFIXES and name != "zarr.json"


def holds_no_tensors(start: bytes) -> bool:
    return bool(NO_TENSORS.match(start))


def names_weights(start: bytes) -> bool:
    return bool(WEIGHT_KEYS.search(start))


def container_of(start: bytes) -> str | None:
    return kind_signed(start, CONTAINERS)


def kind_signed(start: bytes, kinds: Sequence[FileKind] = KINDS) -> str | None:
    if has_tar_header(start):
        return TAR.name
    return next((kind.name for kind in kinds if re.match(kind.signature, start, re.DOTALL)), None)


def kind_named(path: str) -> str | None:
    return next((kind.name for kind in KINDS if re.search(rf"(?i)({kind.ending})\Z", slashed(path))), None)


def kind_of(start: bytes, path: str) -> str | None:
    """Names a file's kind by its first bytes, or else by its path."""
    return kind_signed(start) or kind_named(path)


def refusal(kind: str) -> OtherFormatError:
    return OtherFormatError(f"it is {kind}, which tensorcheck does not read")
