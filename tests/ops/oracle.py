"""The operators in NumPy's extended precision, written from their definitions."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.files import NUMPY, weights

FLOATS = ["F16", "BF16", "F32", "F64"]
TO_THE_LAST_BIT = [*FLOATS[:-1], pytest.param("F64", marks=pytest.mark.long_double)]
ACCURACY = {"cpu": 1e-12, "cuda": 1e-12, "npu": 1e-5}


def wide(x):
    x = np.asarray(x)
    if x.dtype.kind == "c":
        return np.abs(x.astype(np.clongdouble))
    return (x if x.dtype.kind in "iu" else x.astype(np.float64)).astype(np.longdouble)


@np.errstate(all="ignore")
def norm(x, p, axis=None, keepdim=False):
    size, along = np.abs(wide(x)), {"axis": axis, "keepdims": True}
    if p == 0 or size.size == 0:
        result = (size != 0).sum(**along)
    else:
        result = peak = size.max(**along) if p > 0 else size.min(**along)
        if np.isfinite(p):
            scaled = ((size / peak) ** p).sum(**along) ** (1 / np.longdouble(p)) * peak
            result = np.where((peak > 0) & np.isfinite(peak), scaled, peak)
    return result if keepdim else result.squeeze(axis)


@np.errstate(all="ignore")
def norm_gradient(x, dout, p, axis=None):
    x, size = wide(x), norm(x, p, axis, keepdim=True)
    dout = wide(dout).reshape(size.shape) if np.size(dout) != 1 else wide(dout).reshape(())
    slope = 0 if p == 0 else np.abs(x) == size if np.isinf(p) else (np.abs(x) / size) ** (np.longdouble(p) - 1)
    return np.where((x == 0) | (size == 0), 0, dout * np.sign(x) * slope)


@np.errstate(all="ignore")
def kl_terms(x, target, log_target):
    x, t = wide(x), wide(target)
    return np.where(t == -np.inf, 0, np.exp(t) * (t - x)) if log_target else np.where(t <= 0, 0, t * (np.log(t) - x))


@np.errstate(all="ignore")
def assert_close(result, exact, device="cpu"):
    """For a reduction."""
    assert (result.dtype, result.shape) == (np.float64, np.shape(exact))
    np.testing.assert_allclose(result, np.asarray(exact).astype(np.float64), rtol=ACCURACY[device], atol=5e-324)


@np.errstate(all="ignore")
def assert_rounded(result, exact, dtype, slack=1e-12, floor=0):
    """No value of the dtype is nearer to the exact one, which itself may be off by `slack` of it and `floor`."""
    assert (result.dtype, result.shape) == (dtype, np.shape(exact))
    info, got, exact = ml_dtypes.finfo(dtype), wide(result), np.asarray(exact, np.longdouble)
    spacing = np.ldexp(np.longdouble(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    allowed = np.where(exact == 0, 0, spacing / 2 + slack * np.abs(exact) + floor)
    overflows = (
        np.isinf(got)
        & (np.sign(got) == np.sign(exact))
        & (np.abs(exact) + allowed >= 2 * wide(2.0) ** (info.maxexp - 1))
    )
    right = (np.abs(got - exact) <= allowed) | overflows | (got == exact) | (np.isnan(got) & np.isnan(exact))
    assert right.all(), (got[~right][:5], exact[~right][:5])


def assert_gradient(result, exact, dtype, device):
    """The NPU works in float32, whose steps may underflow."""
    assert_rounded(result, exact, dtype, ACCURACY[device], floor=2.0**-146 * (device == "npu"))


@st.composite
def arrays(draw, dtype, min_rank=0):
    """Finite values of any magnitude, with zeros and ties, in any layout."""
    lengths = st.sampled_from([0, 1, 1, 2, 3, 5, 8, 16, 33, 40, 130])
    shape = draw(st.lists(lengths, min_size=min_rank, max_size=4).filter(lambda shape: np.prod(shape) < 30_000))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 2, -1])) for _ in shape]
    base = [length * abs(step) for length, step in zip(shape, steps, strict=True)]
    seed, info = draw(st.integers(0, 999)), ml_dtypes.finfo(NUMPY[dtype])
    lowest, highest = info.minexp - info.nmant, info.maxexp - 4
    top = draw(st.sampled_from([0, 0, highest, info.minexp]) | st.integers(lowest, highest))
    spread = draw(st.sampled_from([0, 0, 8, highest - lowest]))
    exponents = top - np.random.default_rng(seed).integers(0, spread + 1, base)
    values = weights(base, "F64", seed)
    x = np.asarray(np.ldexp(np.round(values) if draw(st.booleans()) else values, exponents)).astype(NUMPY[dtype])
    x = x[(*(slice(None, None, step) for step in steps), ...)]
    return x.transpose(draw(st.permutations(range(x.ndim)))) if draw(st.booleans()) else x


def log_softmax(x):
    x = wide(x)
    with np.errstate(all="ignore"):
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logits_kl(x, y):
    p, q = log_softmax(x), log_softmax(y)
    with np.errstate(all="ignore"):
        return np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(-1).astype(np.float64)
