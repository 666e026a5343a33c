"""What a tracer finds in a running model."""

import math
from dataclasses import dataclass
from typing import Literal

from tensorcheck.dtypes import Kind, dtype_named
from tensorcheck.records import JobReport

Phase = Literal["forward", "backward"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """The innermost module that was given sound values and made bad ones. The model's own name is empty."""

    module: str
    kind: str  # the module's class
    phase: Phase
    place: str  # of the bad values, such as "its output"
    dtype: str
    shape: tuple[int, ...]
    nan: int
    posinf: int
    neginf: int
    index: tuple[int, ...]  # of the bad value that lies first in memory
    given: dict[str, float]  # the largest magnitude that went in, by where it came from
    is_inherited: bool = False  # the values may be none of its making: a model's input, or a sum over all ranks


@dataclass(frozen=True, slots=True, kw_only=True)
class ModuleStatistics:
    """Of the finite values in all of a module's calls, apart from masks. A figure is None if it had no such floats."""

    name: str
    kind: str
    calls: int
    peak: float | None  # the largest magnitude in its outputs
    norm: float | None  # the L2 norm of all its outputs as one vector
    inner_peak: float | None  # the largest magnitude that it made and handed to a child
    gradient_peak: float | None  # these two are of the gradients of its outputs
    gradient_norm: float | None

    def headroom(self, dtype: str = "F16") -> float:
        """Gives the factor by which what it makes in the forward pass could grow and still fit a float dtype."""
        found = dtype_named("e4m3" if dtype.strip().lower() in ("fp8", "f8") else dtype)
        if not found or found.kind is not Kind.FLOAT:
            raise ValueError(f"{dtype!r} is no float dtype; try F16, F8_E4M3 or F8_E5M2")
        peak = max(self.peak or 0, self.inner_peak or 0)
        return found.largest / peak if peak else math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceReport(JobReport):
    model: str  # its class
    calls: int  # of all modules
    origin: Origin | None
    skipped: Origin | None  # of an overflow for which a loss scaler skips the step
    modules: tuple[ModuleStatistics, ...]
