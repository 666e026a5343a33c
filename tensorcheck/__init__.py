"""Reads every value of a checkpoint, and says what is wrong and where.

The names below are the public API. Every submodule that is not listed in docs/python.md is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensorcheck.errors import CheckFailedError, DeviceError, PolicyError, RunStoppedError, TensorcheckError
from tensorcheck.printing import Printable as _Printable
from tensorcheck.version import __version__

if TYPE_CHECKING:
    from tensorcheck import npu, ops
    from tensorcheck.api.files import repair, seal, show
    from tensorcheck.api.guard import Guard, GuardResult
    from tensorcheck.api.measuring import diff, kl, norm
    from tensorcheck.api.probing import probe
    from tensorcheck.api.scanning import scan, timeline
    from tensorcheck.api.supervisor import Supervisor
    from tensorcheck.api.tracer import Tracer, TraceResult
    from tensorcheck.records import (
        CheckpointReport,
        FileReport,
        Finding,
        NotChecked,
        NpuReport,
        ScanReport,
        Suppressed,
        TensorReport,
    )
    from tensorcheck.records.comparisons import (
        CloseUp,
        DiffReport,
        KlReport,
        KlSummary,
        Step,
        TensorDiff,
        TimelineReport,
        TreeReport,
    )
    from tensorcheck.records.operators import NormReport, TensorNorm
    from tensorcheck.records.probing import Ending, Layer, ProbeReport
    from tensorcheck.records.repairs import RepairReport
    from tensorcheck.records.seals import SealReport
    from tensorcheck.records.tracing import ModuleStatistics, Origin
else:
    _API = {
        "files": ("repair", "seal", "show"),
        "guard": ("Guard", "GuardResult"),
        "measuring": ("diff", "kl", "norm"),
        "probing": ("probe",),
        "scanning": ("scan", "timeline"),
        "supervisor": ("Supervisor",),
        "tracer": ("Tracer", "TraceResult"),
    }
    _RECORDS = "", ".comparisons", ".operators", ".probing", ".repairs", ".seals", ".tracing"

    def __getattr__(name):
        """Imports a name on its first use, so that the command is soon ready for Ctrl-C."""
        if name not in __all__:
            raise AttributeError(f"module 'tensorcheck' has no attribute {name!r}")
        if name in ("npu", "ops"):
            return import_module(f"tensorcheck.{name}")
        for module, names in _API.items():
            if name in names:
                return getattr(import_module(f"tensorcheck.api.{module}"), name)
        records = (import_module(f"tensorcheck.records{module}") for module in _RECORDS)
        return next(getattr(module, name) for module in records if hasattr(module, name))

    def __dir__():
        return __all__


def _render(report: Any, form: Any) -> str:
    from tensorcheck.reports import display

    return display.render(report, form)


_Printable._render = _render

__all__ = [
    "CheckFailedError",
    "CheckpointReport",
    "CloseUp",
    "DeviceError",
    "DiffReport",
    "Ending",
    "FileReport",
    "Finding",
    "Guard",
    "GuardResult",
    "KlReport",
    "KlSummary",
    "Layer",
    "ModuleStatistics",
    "NormReport",
    "NotChecked",
    "NpuReport",
    "Origin",
    "PolicyError",
    "ProbeReport",
    "RepairReport",
    "RunStoppedError",
    "ScanReport",
    "SealReport",
    "Step",
    "Supervisor",
    "Suppressed",
    "TensorDiff",
    "TensorNorm",
    "TensorReport",
    "TensorcheckError",
    "TimelineReport",
    "TraceResult",
    "Tracer",
    "TreeReport",
    "__version__",
    "diff",
    "kl",
    "norm",
    "npu",
    "ops",
    "probe",
    "repair",
    "scan",
    "seal",
    "show",
    "timeline",
]
