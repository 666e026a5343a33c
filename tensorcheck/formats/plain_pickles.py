"""A file that is one pickle, as Paddle's `.pdparams` and `.pdopt` are."""

from tensorcheck.dtypes import BF16, U16
from tensorcheck.formats import foreign, limits
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.contents import is_empty
from tensorcheck.formats.pickles.standins import fields
from tensorcheck.formats.pytorch import EMPTY_STATE_DICT, read_part

PADDLE_SUFFIXES = ".pdparams", ".pdopt", ".pdema", ".distcp"
PADDLE_NAMES = "StructuredToParameterName@@"  # the key of its table of internal names


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, pickle = read_part(FilePart.whole(file))
    is_safe = all(flaw.rule != "unsafe-pickle" for flaw in header.flaws)
    if is_safe and any(name.endswith("joblib.numpy_pickle.NumpyArrayWrapper") for name in pickle.names):
        raise foreign.refusal("a joblib file")  # whose arrays lie between the opcodes
    if (file.version.path or "").lower().endswith(PADDLE_SUFFIXES) or PADDLE_NAMES in fields(pickle.root):
        for tensor in header.tensors:
            if tensor.dtype is U16:  # NumPy has no BF16, so Paddle saves it as this
                tensor.dtype = BF16
    if is_empty(pickle.root) and not header.tensors:
        header.flaws.append(EMPTY_STATE_DICT)
    limits.check_views(header.tensors, file.size)
    return header
