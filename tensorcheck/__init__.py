"""Reads every value of a safetensors checkpoint, and says what is wrong and where.

The names below are the public API. Every submodule that is not listed in docs/python.md is internal.
"""

from tensorcheck.errors import DeviceError, TensorcheckError
from tensorcheck.records import FileReport, Finding, NotChecked, ScanReport, TensorReport
from tensorcheck.workflows.scan import scan

__version__ = "0.1.0"
__all__ = [
    "DeviceError",
    "FileReport",
    "Finding",
    "NotChecked",
    "ScanReport",
    "TensorReport",
    "TensorcheckError",
    "__version__",
    "scan",
]
