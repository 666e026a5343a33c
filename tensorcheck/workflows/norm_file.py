"""Saves norms as safetensors: F64 tensors of the same names, with the total and the settings as metadata."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from tensorcheck.dtypes import F64
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats.safetensors import encode_header, read_layout
from tensorcheck.records import NormReport
from tensorcheck.storage.files import is_binary, open_file
from tensorcheck.storage.folders import is_among
from tensorcheck.storage.outputs import Abandoned, write_atomically

MARK = {"tensorcheck": "norm"}


@contextlib.contextmanager
def norm_file(path: str | None, inputs: Sequence[str]) -> Iterator[Callable[[NormReport], None]]:
    """Opened before the work, so that a bad path is refused at once. Only the norms of a whole input are saved."""
    reports: list[NormReport] = []
    if path is None:
        yield reports.append
        return
    if is_among(path, inputs):
        raise TensorcheckError(f"will not write norms over {path}, which is an input")
    if os.path.realpath(path).lower().endswith(".json"):
        raise TensorcheckError(f"will not write safetensors to {path}; for JSON, use -o")
    if is_binary(path) and not _holds_norms(path):
        raise TensorcheckError(f"will not write norms over {path}, which may be a checkpoint; delete it first")
    with contextlib.suppress(Abandoned), write_atomically(path) as file:
        yield reports.append
        (report,) = reports
        if not report.is_whole:
            raise Abandoned
        settings = {"p": report.p, "squared": report.squared, "axis": report.axis, "total": report.total}
        metadata = MARK | {key: str(value).lower() for key, value in settings.items()}
        file.write(encode_header(((norm.tensor.name, F64, norm.shape) for norm in report.tensors), metadata))
        for norm in report.tensors:
            file.writelines(norm.values())


def _holds_norms(path: str) -> bool:
    with contextlib.suppress(ReadError), open_file(path) as file:
        return MARK.items() <= read_layout(file.read, file.size).metadata.items()
    return False
