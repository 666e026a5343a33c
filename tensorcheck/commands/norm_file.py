"""Saves norms as safetensors: F64 tensors of the same names, with the total and the settings as metadata."""

import contextlib
from collections.abc import Callable

from tensorcheck import system
from tensorcheck.checkpoints import protected
from tensorcheck.commands.names import check_names
from tensorcheck.dtypes import F64
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.execution.run import Reader
from tensorcheck.formats import safetensors
from tensorcheck.formats.registry import SAFETENSORS, read_header
from tensorcheck.records.operators import NormReport, by_unique_name
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.files import open_file
from tensorcheck.storage.location import Neighbours, locate
from tensorcheck.storage.outputs import Abandoned, write_file

MARK = {"tensorcheck": "norm"}


def saving_norms(path: str, work: Callable[[Reader], NormReport], reader: Reader) -> NormReport:
    """Does the work and saves its norms, if the input was whole. A bad path is refused before the work."""
    if system.real_path(path).lower().endswith(".json"):
        raise TensorcheckError(f"will not write safetensors to {path}; for JSON, use -o")
    if reason := protected.as_a_part(path):
        raise TensorcheckError(f"will not write norms to {path}, which {reason}")
    if protected.start_of(path) and not _holds_norms(path):
        raise TensorcheckError(
            f"will not write norms over {path}, which may be a checkpoint or another input; delete it first"
        )
    with contextlib.suppress(Abandoned), write_file(path) as file:
        report = work(reader)
        if not report.is_whole:
            raise Abandoned
        settings = {"p": report.p, "squared": report.squared, "axis": report.axis, "total": report.total}
        metadata = MARK | {key: str(value).lower() for key, value in settings.items()}
        norms = by_unique_name(report.tensors)
        check_names(norms, SAFETENSORS)
        tensors = [Tensor(name, F64, norm.shape) for name, norm in norms.items()]
        safetensors.write(file, tensors, lambda tensor: norms[tensor.name].pieces(), metadata)
    return report


def _holds_norms(path: str) -> bool:
    with contextlib.suppress(ReadError), open_file(path) as file:
        return MARK.items() <= read_header(file, path, Neighbours(locate(path)))[1].metadata.items()
    return False
