import ml_dtypes
import numpy as np
import pytest

import tensorcheck
from tensorcheck.dtypes import DTYPES
from tests.files import NUMPY, WITH_NAN, alarms, planted, save, weights

TARGETS = [name for name in NUMPY if "F" in name and name != "F8_E8M0"]


@pytest.mark.parametrize("name", TARGETS)
def test_the_range_of_each_dtype(name):
    info = ml_dtypes.finfo(NUMPY[name])
    assert (DTYPES[name].largest, DTYPES[name].smallest) == (float(info.max), float(info.smallest_subnormal))


@pytest.mark.parametrize("target", sorted(set(TARGETS) & set(WITH_NAN) - {"F64", "F32"}))
def test_the_counts_are_those_of_a_real_cast(target):
    patterns = (np.arange(1 << 21, dtype=np.uint32) << 11).view(np.float32)  # every tie is among them
    x = patterns[np.isfinite(patterns)]
    with np.errstate(all="ignore"):
        cast = x.astype(NUMPY[target]).astype(np.float32)
    lost, flushed = ~np.isfinite(cast), np.count_nonzero((cast == 0) & (x != 0))
    finding, summary = tensorcheck.scan({"x": x}, cast=target, ignore="huge-value").findings
    assert (finding.severity, finding.index) == ("error", (lost.argmax(),))
    assert finding.problem.startswith(f"{lost.sum():,} beyond {target}")
    assert finding.problem.endswith(f"; {flushed:,} would flush to zero")
    assert f"do not fit {target}" in summary.problem


@pytest.mark.parametrize("spelling", ["F16", "fp16", "float16", "torch.float16", "half"])
def test_weights_that_fit_are_never_called_safe(path, spelling):
    tensors = {"a": np.float32([65519, 1e-9, 0, -1e-8]), "b": np.float32([1e-9, 1, 1]), "count": np.array(10**9)}
    (note,) = tensorcheck.scan(save(path, tensors), cast=spelling).findings
    assert note.severity == "note"
    assert note.problem == (
        "Weights fit F16; activations not checked. 3 values in 2 tensors would flush to zero, at worst 50% of a"
    )


def test_a_part_is_not_said_to_be_the_whole():
    (note,) = tensorcheck.scan({"a": weights(4), "b": np.float32([1e5])}, cast="F16", include="a").findings
    assert note.problem.startswith("Of those that were read")


def test_a_mask_may_overflow_downwards():
    assert alarms({"masked_bias": np.float32([-1e9])}, cast="F16") == []
    assert alarms({"masked_bias": np.float32([1e5])}, cast="F16") == ["error cast-overflow"]


def test_packed_values(path):
    x = planted(np.ones((4, 6), NUMPY["F6_E3M2"]), (2, 5), 7)
    assert tensorcheck.scan(save(path, {"x": x}), cast="fp4").findings[0].index == (2, 5)


@pytest.mark.parametrize(
    ("name", "message"),
    [("fp8", "could be any of F8_E5M2, F8_E4M3"), ("int8", "I8 is not allowed"), ("bf61", "'BF16'")],
)
def test_a_dtype_that_is_no_target(name, message):
    with pytest.raises(tensorcheck.PolicyError, match=message):
        tensorcheck.scan({"x": weights(2)}, cast=name)
