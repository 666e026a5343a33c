"""The names of tensors that a command can write to a file."""

import re
from collections.abc import Iterable

from tensorcheck.errors import TensorcheckError
from tensorcheck.formats.base import Format
from tensorcheck.formats.registry import SAFETENSORS
from tensorcheck.formats.safetensors import METADATA


def check_names(names: Iterable[str], written: Format) -> None:
    """Refuses a name that is not valid Unicode, or that the format keeps for itself."""
    for name in names:
        if re.search("[\ud800-\udfff]", name) or (written is SAFETENSORS and name == METADATA):
            raise TensorcheckError(f"{written.name} cannot hold a tensor named {name!r}")
