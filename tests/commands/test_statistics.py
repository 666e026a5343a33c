"""Every field of every dtype, on each device, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck
from tensorcheck.dtypes import SAFETENSORS_DTYPES
from tests.files import NUMPY, PACKED_BITS, WITH_NAN, planted, save, save_sparse, weights
from tests.oracle import assert_statistics, widen

SMALL = [name for name, kind in NUMPY.items() if np.dtype(kind).itemsize <= 2 and name != "BOOL"]


def check(path, device, tensors, misalign=0):
    report = tensorcheck.scan(save(path, tensors, misalign), device=device)
    assert [tensor.name for tensor in report.files[0].tensors] == list(tensors)
    for tensor in report.files[0].tensors:
        assert_statistics(tensor, tensors[tensor.name])
    return report


def patterns(dtype):
    width = np.dtype(NUMPY[dtype]).itemsize
    return np.arange(2 ** PACKED_BITS.get(dtype, 8 * width), dtype=f"u{width}").view(NUMPY[dtype])


def test_the_tests_cover_all_22_dtypes():
    assert SAFETENSORS_DTYPES.keys() == NUMPY.keys()
    assert len(SAFETENSORS_DTYPES) == 22


@pytest.mark.parametrize("dtype", SMALL)
def test_every_bit_pattern_has_the_value_that_ml_dtypes_gives_it(path, device, dtype):
    each = patterns(dtype)
    report = tensorcheck.scan(save(path, {str(i): each[i : i + 1].repeat(4) for i in range(each.size)}), device=device)
    tensors, expected = report.files[0].tensors, widen(each).astype(float)
    decoded = [np.nan if t.nan else np.inf if t.posinf else -np.inf if t.neginf else t.min for t in tensors]
    np.testing.assert_array_equal(decoded, expected)
    np.testing.assert_array_equal([t.nan + t.posinf + t.neginf for t in tensors], 4 * ~np.isfinite(expected))
    np.testing.assert_array_equal([t.zeros for t in tensors], 4 * (expected == 0))
    np.testing.assert_array_equal([t.l1 for t in tensors], np.where(np.isfinite(expected), 4 * np.abs(expected), 0))


@pytest.mark.parametrize("dtype", SMALL)
def test_every_bit_pattern_counts_in_the_vector_loops(path, device, dtype):
    """Neighbouring patterns have like magnitudes, so each one shows in the sums of its group."""
    groups = patterns(dtype).reshape(-1, 128 if np.dtype(NUMPY[dtype]).itemsize == 2 else 1)
    tensors = {str(i): np.tile(group, 4096 // group.size) for i, group in enumerate(groups)}
    for i in range(0, len(groups), 3):  # zeros among them bring the mean down, as in real weights
        tensors[f"sparse {i}"] = np.concatenate([tensors[str(i)], np.zeros(4096, "u1").view(groups.dtype)])
    check(path, device, tensors)


@pytest.mark.parametrize("dtype", NUMPY)
def test_random_values_of_awkward_sizes_at_unaligned_offsets(path, device, dtype):
    step = 4 if dtype in PACKED_BITS else 1
    sizes = [0, 1, 3, 15, 17, 255, 257, 4095, 8193, 40_001, 300_007]
    tensors = {"odd byte": np.ones(1, np.uint8)} | {str(n): weights(n * step, dtype, seed=n) for n in sizes}
    assert check(path, device, tensors, misalign=3).passed


def test_scalars_and_empty_tensors(path, device):
    tensors = {"scalar": np.array(2.5, np.float32), "none": np.zeros((3, 0, 2), np.float32), "nan": np.array(np.nan)}
    found = [(f.severity, f.tensor, f.index) for f in check(path, device, tensors).findings]
    assert found == [("error", "nan", ()), ("note", "none", None)]


@pytest.mark.parametrize("dtype", WITH_NAN)
def test_one_nan_is_found_first_last_and_at_every_edge(device, dtype):
    """Vector, block, read and task edges all lie at powers of two."""
    x = np.resize(weights(100_003, dtype), (17 << 20) // np.dtype(NUMPY[dtype]).itemsize + 5)
    edges = {edge + side for power in range(2, 25) for edge in (2**power, 3 * 2**power) for side in (-1, 0)}
    for position in sorted({0, x.size - 1} | {edge for edge in edges if edge < x.size}):
        kept, x[position] = x[position], np.nan
        report = tensorcheck.scan({"x": x}, device=device)
        x[position] = kept
        assert [(f.rule, f.index) for f in report.findings] == [("nan", (position,))]
        assert report.files[0].tensors[0].nan == 1


@pytest.mark.parametrize("position", [0, 8191, 8192, 131_071, 131_072, 2**23 - 1, 2**23, 2**23 + 76])
def test_one_nan_is_found_at_the_edges_of_a_files_reads(path, device, position):
    report = tensorcheck.scan(save_sparse(path, "BF16", 2**23 + 77, [(position, np.nan)]), device=device)
    assert [(f.rule, f.index) for f in report.findings] == [("nan", (position,))]


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F32", "F64", "F8_E5M2"])
def test_statistics_cover_the_finite_values_only(path, device, dtype):
    x = weights(100_000, dtype)
    x[5::7], x[40_000:70_000], x[99_000::9], x[[77, 90_001]] = np.nan, -np.nan, np.inf, -np.inf
    tensors = {"mixed": x, "nan": np.full(50_000, np.nan, x.dtype), "inf": np.full(50_000, -np.inf, x.dtype)}
    tensors["nan but one"] = planted(tensors["nan"], 20_000, -1)
    found = [(f.rule, f.tensor, f.index) for f in check(path, device, tensors).findings]
    assert found[:4] == [("nan", "mixed", (5,)), ("inf", "mixed", (77,)), ("nan", "nan", (0,)), ("inf", "inf", (0,))]


def test_either_part_of_a_complex_value_counts(path, device):
    x = np.array([3 + 4j, complex(1, np.nan), complex(np.inf, np.nan), complex(0, np.inf), complex(-np.inf, 1), 0])
    (t,) = tensorcheck.scan(save(path, {"x": x.astype(np.complex64)}), device=device).files[0].tensors
    assert (t.count, t.nan, t.posinf, t.neginf, t.zeros, t.min, t.max, t.l2) == (6, 2, 1, 1, 1, 0, 5, 5)


def test_a_complex_value_with_both_infinities_is_not_taken_for_a_mask(device):
    x = np.array([complex(np.inf, -np.inf), complex(-np.inf, np.inf)], np.complex64)
    report = tensorcheck.scan({"mask": x}, device=device)
    assert (report.verdict, report.files[0].tensors[0].posinf) == ("fail", 2)


def test_any_byte_but_zero_is_true(path, device):
    x = np.tile(np.array([0, 1, 2, 255], np.uint8), 1000)
    (t,) = tensorcheck.scan(save(path, {"x": x.view(bool)}), device=device).files[0].tensors
    assert (t.zeros, t.min, t.max, t.l1) == (1000, 0, 1, 3000)


def test_accuracy_where_float32_sums_fail(path, device):
    noise = weights(1_000_000, "F64")
    signs = np.where(np.arange(noise.size) % 2, 1, -1)
    tensors = {
        "constant": np.full(2**24, 0.1, np.float32),
        "constant magnitude": (signs * 0.1).astype(np.float32),
        "mean far above the spread": (1000 + 0.1 * noise).astype(np.float32),
        "mean twice the spread": (1.99 + noise).astype(np.float32),
        "negative": (-1000 + 0.1 * noise).astype(np.float32),
        "one step in a constant": planted(np.ones(500_000, np.float32), 250_000, 1 + 2**-23),
        "squares overflow": (noise * 3e37).astype(np.float32),
        "squares underflow": (noise * 1e-30).astype(np.float32),
        "subnormal": (noise * 1e-43).astype(np.float32),
        "one giant": planted(noise.astype(np.float32), 777_777, 3e38),
        "BF16 beside one +Inf": planted(noise, 5, np.inf).astype(NUMPY["BF16"]),
        "F32 beside one -Inf": planted(noise, 5, -np.inf).astype(np.float32),
        "F64 giants": noise * 1e300,
        "F64 at its limit": signs * np.finfo(float).max,
        "F64 dwarfs": noise * 1e-300,
        "F64 subnormal": noise * 1e-310,
        "F64 of every size": noise * np.logspace(-300, 300, noise.size),
        "F64 far from zero": 1e8 + noise,
        "I64 past 2^53": np.array([2**63 - 1, -(2**63) + 1, 2**53 + 1] * 999),
        "U64 past 2^63": np.array([2**64 - 1, 2**63 + 1] * 999, np.uint64),
    }
    check(path, device, tensors)


@settings(max_examples=120)
@given(
    dtype=st.sampled_from(["BF16", "F16", "F32", "F64"]),
    pieces=st.lists(
        st.tuples(st.integers(1, 30_000), st.floats(-1, 1), st.sampled_from([0, 1, 3, -30, 1e4])),
        min_size=1,
        max_size=4,
    ),
    seed=st.integers(0, 99),
)
def test_pieces_of_any_size_magnitude_and_offset(path, device, dtype, pieces, seed):
    reach = {"F16": 6, "F64": 300}.get(dtype, 40)
    parts = [(weights(n, "F64", seed) + offset) * 10 ** (power * reach) for n, power, offset in pieces]
    with np.errstate(over="ignore"):
        x = np.concatenate(parts).astype(NUMPY[dtype])
    check(path, device, {"x": x}, misalign=seed % 8)


def test_a_tensor_of_more_than_2_to_the_32_values(path, device):
    count, far = 2**32 + 4099, 2**32 + 7
    report = tensorcheck.scan(save_sparse(path, "F8_E4M3", count, [(far, np.nan), (count - 1, -3)]), device=device)
    (t,) = report.files[0].tensors
    assert (t.count, t.nan, t.zeros, t.min, t.max, t.l1) == (count, 1, count - 2, -3, 0, 3)
    assert t.mean == pytest.approx(-3 / (count - 1))
    assert report.findings[0].index == (far,)


def test_thousands_of_small_tensors_of_mixed_dtypes(path, device):
    dtypes = ["BF16", "U8", "F32"]
    check(path, device, {f"t{i}": weights(i % 37, dtypes[i % 3], i) for i in range(4000)}, misalign=1)
