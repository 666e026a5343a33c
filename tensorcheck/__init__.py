"""Reads every value of a checkpoint, and says what is wrong and where.

The names below are the public API. Every submodule that is not listed in docs/python.md is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorcheck.errors import DeviceError, PolicyError, TensorcheckError
from tensorcheck.version import __version__

if TYPE_CHECKING:
    from tensorcheck import npu, ops
    from tensorcheck.commands.scan import scan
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
else:

    def __getattr__(name):
        """Imports wait for their first use, so that the command is soon ready for Ctrl-C."""
        if name not in __all__:
            raise AttributeError(f"module 'tensorcheck' has no attribute {name!r}")
        if name in ("npu", "ops"):
            return import_module(f"tensorcheck.{name}")
        return getattr(import_module("tensorcheck.commands.scan" if name == "scan" else "tensorcheck.records"), name)

    def __dir__():
        return __all__


__all__ = [
    "CheckpointReport",
    "DeviceError",
    "FileReport",
    "Finding",
    "NotChecked",
    "NpuReport",
    "PolicyError",
    "ScanReport",
    "Suppressed",
    "TensorReport",
    "TensorcheckError",
    "__version__",
    "npu",
    "ops",
    "scan",
]
