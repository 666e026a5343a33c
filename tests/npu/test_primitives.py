import numpy as np
import pytest

from tensorcheck.npu import VirtualNPU
from tests.files import NUMPY, weights
from tests.ops.oracle import assert_rounded, kl_terms, wide

FLOATS = ["F16", "BF16", "F32"]
ARITHMETIC = {
    "Add": (np.add, 2, {}),
    "Sub": (np.subtract, 2, {}),
    "Mul": (np.multiply, 2, {}),
    "Div": (np.divide, 2, {}),
    "Pow": (np.power, 2, {}),
    "Muls": (lambda x: x * 0.3, 1, {"value": 0.3}),
    "Log": (np.log, 1, {}),
    "Log1p": (np.log1p, 1, {}),
    "Exp": (np.exp, 1, {}),
    "Abs": (np.abs, 1, {}),
    "Sign": (np.sign, 1, {}),
    "ClipByValue": (lambda x: np.clip(x, -1, 2.5), 1, {"min": -1, "max": 2.5}),
}


def compute(operation, *inputs, mode="inf-nan", **attributes):
    """The result, and whether the register was set."""
    npu = VirtualNPU(mode)
    result = npu.run(operation, *map(npu.to_device, inputs), **attributes)
    status = npu.to_host(npu.run("NPUGetFloatStatus", npu.run("NPUAllocFloatStatus"))).tolist()
    assert status in ([0] * 8, [1] * 8)
    return npu.to_host(result), bool(status[0])


def patterns(dtype):
    """Every 16-bit pattern, or for F32 every sign and exponent."""
    bits = np.arange(2**16, dtype=np.uint16)
    return (bits.astype(np.uint32) * 0x10001 & 0xFFFFFFFE if dtype == "F32" else bits).view(NUMPY[dtype])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operation", ARITHMETIC)
@np.errstate(all="ignore")
def test_arithmetic_rounds_once_and_sets_the_register_on_what_is_not_finite(operation, dtype):
    reference, arity, attributes = ARITHMETIC[operation]
    edges = np.array([0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan], NUMPY[dtype])
    x = np.concatenate([patterns(dtype), np.repeat(edges, edges.size)])
    y = np.concatenate([np.random.default_rng(0).permutation(patterns(dtype)), np.tile(edges, edges.size)])
    inputs = [x, y][:arity]
    result, _ = compute(operation, *inputs, **attributes)
    assert_rounded(result, reference(*map(wide, inputs)), x.dtype)

    clean = np.all([np.isfinite(values) for values in (*inputs, result)], axis=0)
    assert not compute(operation, *(values[clean] for values in inputs), **attributes)[1]
    for i in (*np.flatnonzero(~clean)[::499], *range(x.size - edges.size**2, x.size)):
        assert compute(operation, *(values[i] for values in inputs), **attributes)[1] != clean[i]

    saturated, was_set = compute(operation, *inputs, mode="saturate", **attributes)
    largest = wide(patterns(dtype)[np.isfinite(patterns(dtype))]).max() if dtype != "F32" else np.finfo("f4").max
    np.testing.assert_array_equal(wide(saturated), np.nan_to_num(wide(result), posinf=largest, neginf=-largest))
    assert was_set


@pytest.mark.parametrize(
    ("operation", "inputs", "dtype", "ieee", "saturated", "sets"),
    [
        ("Div", (0, 0), "F32", np.nan, 0, True),
        ("Div", (1, 0), "F32", np.inf, np.finfo("f4").max, True),
        ("Div", (1, 1), "F32", 1, 1, False),
        ("Add", (50000, 50000), "F16", np.inf, 65504, True),
        ("Exp", (12,), "F16", np.inf, 65504, True),
        ("Exp", (-30,), "F16", 0, 0, False),
        ("Div", (1, np.inf), "F32", 0, 0, True),
    ],
)
def test_the_documented_cases(operation, inputs, dtype, ieee, saturated, sets):
    for mode, expected in (("inf-nan", ieee), ("saturate", saturated)):
        result = compute(operation, *(np.array([x], NUMPY[dtype]) for x in inputs), mode=mode)
        np.testing.assert_equal(result, ([expected], sets))


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize(("target", "spelled"), [("F16", "fp16"), ("BF16", "bfloat16"), ("F32", np.float32)])
@np.errstate(all="ignore")
def test_casts(source, target, spelled):
    x = patterns(source)
    x = x[np.isfinite(x)]
    result, was_set = compute("Cast", x, dtype=spelled)
    assert_rounded(result, wide(x), NUMPY[target], slack=0)
    assert was_set == np.isinf(result).any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_moves_and_comparisons_neither_set_the_register_nor_saturate(dtype):
    x, y = (np.array(values, NUMPY[dtype]) for values in ([np.nan, np.inf, 1, -2], [1, np.inf, 2, -3]))
    mask = np.array([True, True, False, True])
    for operation, inputs, attributes, expected in (
        ("Select", (mask, x, y), {}, np.where(mask, x, y)),
        ("Select", (mask, x, y[:1]), {}, np.where(mask, x, y[0])),
        ("OnesLike", (x,), {}, np.ones_like(x)),
        ("BroadcastTo", (x[:, None],), {"shape": (2, 4, 3)}, np.broadcast_to(x[:, None], (2, 4, 3))),
        ("GreaterEqual", (x, y), {}, np.array([False, True, False, True])),
        ("Equal", (x, y), {}, np.array([False, True, False, False])),
    ):
        result, was_set = compute(operation, *inputs, mode="saturate", **attributes)
        np.testing.assert_array_equal(wide(result), wide(expected), strict=True)
        assert (result.dtype, was_set) == (expected.dtype, False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("operation", "reference"),
    [
        ("ReduceSumD", np.sum),
        ("ReduceMax", np.max),
        ("ReduceMin", np.min),
        ("SquareSumV1", lambda x, **options: np.sum(x * x, **options)),
    ],
)
def test_reductions_accumulate_wide_and_give_f32(dtype, operation, reference):
    x = (weights((40, 3, 500)) * 5000 + 20_000).astype(NUMPY[dtype])
    for axes, keep in ((None, False), ((0, -1), False), (1, True), ((), False)):
        result, was_set = compute(operation, x, axes=axes, keep_dims=keep)
        assert_rounded(result, reference(wide(x), axis=axes, keepdims=keep), np.float32)
        assert not was_set
    x[39, 2, 499] = np.nan
    np.testing.assert_equal(compute(operation, x), (np.nan, True))
    assert compute(operation, x, mode="saturate") == (0, True)


def test_a_reduction_sets_the_register_by_its_result_or_by_its_input():
    assert compute("ReduceSumD", np.float32([3e38, 3e38]), mode="saturate") == (np.finfo("f4").max, True)
    assert compute("ReduceMax", np.float32([-np.inf, 2])) == (2, True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_kl_div(dtype):
    x, target = weights((5, 40), dtype), weights((5, 40), dtype, seed=1)
    for reduction, divisor in (("sum", 1), ("mean", 200), ("batchmean", 5)):
        result, was_set = compute("KLDiv", x, target, reduction=reduction)
        assert_rounded(result, kl_terms(x, target, False).sum() / divisor, np.float32)
        assert not was_set


def test_an_overflow_in_any_threads_share_is_seen():
    for where in (0, 2**20 - 1, 2**20, 2**21):
        x = np.ones(2**21 + 1, np.float16)
        x[where] = 40_000
        result, was_set = compute("Add", x, x, mode="saturate")
        assert (was_set, result[where], np.count_nonzero(result != 2)) == (True, 65504, 1)
