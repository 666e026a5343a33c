"""The slow and obvious statistics, by NumPy in the widest float that it has."""

import numpy as np
import pytest


def widen(x):
    with np.errstate(invalid="ignore"):
        if x.dtype.kind == "c":
            return np.abs(x.astype(np.clongdouble))
        return (x if x.dtype.kind in "iu" else x.astype(np.float64)).astype(np.longdouble)


def close(expected, rel, floor=5e-324):
    with np.errstate(over="ignore"):
        return pytest.approx(float(expected), rel=rel, abs=float(floor))


def assert_statistics(report, x):
    """Holds a TensorReport to the documented accuracy."""
    values = widen(x).ravel()
    finite = values[np.isfinite(values)]
    assert (report.shape, report.count) == (x.shape, x.size)
    counts = np.isnan(values).sum(), np.isposinf(values).sum(), np.isneginf(values).sum(), (values == 0).sum()
    assert (report.nan, report.posinf, report.neginf, report.zeros) == counts
    if not finite.size:
        assert (report.min, report.max, report.mean, report.std, report.l1, report.l2) == (None,) * 4 + (0, 0)
        return
    if x.dtype.kind in "iub":
        assert (report.min, report.max) == (int(x.min()), int(x.max()))
        assert type(report.min) is int
    elif x.dtype.kind == "c":
        assert (report.min, report.max) == (close(finite.min(), 1e-15), close(finite.max(), 1e-15))
    else:
        assert (report.min, report.max) == (float(finite.min()), float(finite.max()))
    tolerance = 1e-12 if x.dtype in (np.float64, np.complex128) else 1e-6
    exponent = np.frexp(np.abs(finite).max())[1]
    scaled = np.ldexp(finite, -exponent)  # so that nothing overflows where the widest float has 64 bits
    sums = np.abs(scaled).sum(), np.sqrt(np.square(scaled).sum())
    with np.errstate(over="ignore"):
        l1, l2, mean, size, std = np.ldexp(
            [*sums, scaled.mean(), np.abs(scaled).mean(), (scaled - scaled[0]).std()], exponent
        )
    assert (report.l1, report.l2) == (close(l1, tolerance), close(l2, tolerance))
    assert report.mean == close(mean, 0, max(1e-6 * size, 5e-324))
    assert report.std == close(std, 1e-5)


def zero_runs(x):
    """Every run of zeros, as a range."""
    edges = np.flatnonzero(np.diff(np.concatenate([[False], widen(x).ravel() == 0, [False]])))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2)]
