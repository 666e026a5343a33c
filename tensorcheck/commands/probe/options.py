"""What `probe` is asked to do."""

from dataclasses import dataclass
from typing import Any

from tensorcheck.dtypes import BF16, F16, F32, DType, dtype_named
from tensorcheck.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    adapter: str | None
    dtype: DType
    text: str | None
    max_mean: float | None
    inputs: Any = None

    def __post_init__(self) -> None:
        if self.text is not None and not self.text.strip():
            raise OptionError("--text holds no text")
        if self.text is not None and self.inputs is not None:
            raise OptionError("text cannot go with inputs")


def running_dtype(name: str) -> DType:
    dtype = dtype_named(name)
    if not dtype or dtype not in (F32, BF16, F16):
        raise OptionError(f"--dtype must be F32, BF16 or F16, and not {name!r}")
    return dtype
