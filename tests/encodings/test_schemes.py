"""Weights that each quantiser wrote, beside what it decodes them to. scripts/fixtures/quantised/ makes both."""

from pathlib import Path

import numpy as np
import pytest

import tensorcheck
from tensorcheck.checkpoints.pair import load_side
from tensorcheck.execution.values import Values

FIXTURES = Path(__file__).parent / "fixtures"
NOT_DECODED = ["ct-pack-3bit-padded-words", "gptq-planar-3bit"]
CASES = sorted({folder.name for folder in FIXTURES.iterdir()} - set(NOT_DECODED))


def expected(case):
    return dict(np.load(FIXTURES / case / "expected.npz"))


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_of_the_library(case):
    tensors = load_side(str(FIXTURES / case / "model.safetensors")).tensors
    for name, x in expected(case).items():
        with Values() as values:
            ours = np.frombuffer(values.copy(tensors[name], 0, x.size), np.float32).reshape(tensors[name].shape)
        np.testing.assert_allclose(ours, x, rtol=3e-7, atol=2e-7 * np.abs(x).max() * case.startswith("mlx"))


@pytest.mark.parametrize("case", CASES)
def test_a_scan_passes_with_the_statistics_of_both_forms(case, device):
    report = tensorcheck.scan(FIXTURES / case / "model.safetensors", device=device, strict=True)
    assert (report.verdict, report.findings, report.not_checked) == ("pass", (), ())
    assert {found.name for found in report.files[0].decoded} == expected(case).keys()
