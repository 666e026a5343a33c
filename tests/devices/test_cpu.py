"""The machine code itself."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tensorcheck
from tensorcheck.devices import cache
from tensorcheck.devices.cpu import compiler, loader
from tensorcheck.devices.kernel import Kernel
from tensorcheck.dtypes import DTYPES
from tests.files import planted, weights
from tests.oracle import assert_statistics

pytestmark = pytest.mark.skipif(not loader.LOADS_OBJECTS, reason="this platform does not load cached machine code")


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F8_E4M3"])
def test_the_hot_loops_are_vectorised(dtype):
    kernel = compiler.compile_kernel(Kernel("cpu.kernels.scan:kernel", (DTYPES[dtype],)).define(), [int] * 6)
    code = str(compiler.standalone_module(kernel))
    assert re.search(rf"call <\d+ x i{DTYPES[dtype].bits}> @llvm\.umax", code)
    assert len(re.findall(r"fadd [a-z ]*<16 x float>", code)) >= 45  # three sums of 16 values
    assert re.search(r"<\d+ x double> @llvm\.minnum", code)  # the exact census


def test_a_kernel_that_needs_numbas_runtime_is_never_stored():
    def raises(x):
        return len(range(0, 9, x))

    with pytest.raises(AssertionError, match="numba_"):
        compiler.object_code(compiler.compile_kernel(raises, [int]))


def test_the_path_for_other_platforms_gives_the_same_results(monkeypatch):
    arrays = {"x": planted(weights(50_000, "BF16"), 30_000, np.nan)}
    expected = tensorcheck.scan(arrays)
    monkeypatch.setattr(loader, "LOADS_OBJECTS", False)
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(cache, "fetch", None)
    assert tensorcheck.scan(arrays) == expected
    assert_statistics(expected.files[0].tensors[0], arrays["x"])


def test_a_cpu_with_nothing_past_sse2_is_as_accurate():
    tests = "tests/workflows/test_statistics.py", "tests/ops/test_scaling.py"
    chosen = "(bit_pattern and cpu-F16) or (float32_sums_fail and cpu) or (rounded_once and cpu- and -F16)"
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen]
    done = subprocess.run(command, cwd=cache.PACKAGE.parent, env=environment, capture_output=True, text=True)
    assert "9 passed" in done.stdout
    assert done.returncode == 0
