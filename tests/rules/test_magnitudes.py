import numpy as np
import pytest

import tensorcheck
from tests.files import NUMPY, alarms, planted, save, weights

WARNING, ERROR = ["warning huge-value"], ["error huge-value"]


@pytest.mark.parametrize(
    ("name", "dtype", "value", "expected"),
    [
        ("fc.weight", "F32", 1e6, []),
        ("fc.weight", "F32", -1.000001e6, WARNING),
        ("fc.weight", "F64", 1e30, WARNING),
        ("fc.weight", "F64", -1e300, ERROR),
        ("fc.weight_scale", "BF16", 1e38, ERROR),
        ("fc.weight", "C64", 1e7j, WARNING),
        ("mask.weight", "F32", -1e38, ERROR),
        ("attn.c_attn.bias", "F32", -1e38, ERROR),
        ("attn.masked_bias", "F32", -1e38, []),
        ("state.0.step", "F32", 2e6, []),
        ("time_step.weight", "F32", 2e6, WARNING),
        ("ids", "I64", 1 << 62, []),
        ("scales", "F8_E8M0", 2.0**120, []),
        ("bn.running_var", "F32", 9e11, []),
        ("fc.weight.exp_avg_sq", "F32", 2e12, WARNING),
        ("bn.running_var", "F32", 1e38, WARNING),
        ("bn.running_var", "F64", 1e61, ERROR),
    ],
)
def test_what_counts_as_huge(name, dtype, value, expected):
    assert alarms({name: planted(np.ones(4, NUMPY[dtype]), 2, value)}) == expected


@pytest.mark.parametrize("source", ["file", "dense", "transposed"])
def test_the_second_look_counts_and_locates(path, device, source):
    x = weights((3000, 1001), "BF16")
    x[[2999, 700, 700, 1500], [1000, 9, 3, 0]] = [3e7, -4e8, 2e6, 1e7]
    x[5, 5], x[6, 6] = np.inf, np.nan
    target = {"file": save(path, {"x": x}, misalign=1), "dense": {"x": x}, "transposed": {"x": x.T.copy().T}}[source]
    *_, huge = tensorcheck.scan(target, device=device).findings
    assert huge.index == (700, 3)
    assert huge.problem.startswith("4 magnitudes over 1e+06 in 3,003,000 values, the first at [700, 3]; the largest")


def test_an_error_points_at_the_value_that_makes_it_one():
    (finding,) = tensorcheck.scan({"x": np.float32([1e7, 0, 1e35])}).findings
    assert (finding.severity, finding.index) == ("error", (2,))


@pytest.mark.parametrize(
    ("name", "dtype", "value", "fires"),
    [
        ("fc.weight", "F16", 65504, True),
        ("fc.bias", "F16", -65504, True),
        ("fc.weight", "F16", 65472, False),
        ("to_mask", "F16", -65504, True),
        ("fc.weight", "F32", 65504, False),
        ("fc.weight", "F8_E4M3", 448, False),
        ("fc.weight", "F8_E5M2", -57344, False),
    ],
)
def test_saturation(name, dtype, value, fires):
    assert alarms({name: planted(weights(8, dtype), 7, value)}) == ["warning saturated"] * fires


@pytest.mark.parametrize("name", ["bn.running_var", "state.3.exp_avg_sq", "exp_avg_sq.fc.weight", "bn/moving_variance"])
@pytest.mark.parametrize(("dtype", "value"), [("F32", -1e-45), ("BF16", -0.5), ("F64", -5e-324)])
def test_a_negative_variance(name, dtype, value):
    x = np.array([1, -0.0, value, 0], NUMPY[dtype])
    assert [(f.rule, f.index) for f in tensorcheck.scan({name: x}).findings] == [("negative-variance", (2,))]
    assert alarms({name: x[:2], "bn.running_mean": x}) == []


@pytest.mark.parametrize(
    ("scales", "packed", "fires"),
    [
        ("down_proj_scales", "down_proj_blocks", True),
        ("mlp1_weight.scales", "mlp1_weight.blocks", True),
        ("fc.weight_scale", "fc.weight_packed", True),
        ("down_proj_scales", "up_proj_blocks", False),
    ],
)
def test_a_nan_byte_in_mxfp4_scales(scales, packed, fires):
    blocks, exponents = weights((8, 4, 16), "U8"), np.full((8, 4), 254, np.uint8)
    assert alarms({packed: blocks, scales: exponents}) == []
    findings = tensorcheck.scan({packed: blocks, scales: planted(exponents, (5, 1), 255)}).findings
    assert [(f.rule, f.index) for f in findings] == [("bad-scale", (5, 1))] * fires


@pytest.mark.parametrize(
    ("name", "value", "fires"),
    [
        ("fc.input_scale", 0, True),
        ("attn.k_scale", -0.0, True),
        ("v_scale", [1, 0], True),
        ("experts.w13_input_scale", 0, True),
        ("fc.input_scale", -0.5, False),
        ("fc.weight_scale", [1, 0], False),
        ("block_scale", 0, False),
    ],
)
def test_a_zero_divisor(name, value, fires):
    assert alarms({name: np.array(value, np.float32)}) == ["error bad-scale"] * fires
