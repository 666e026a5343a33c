import json
import subprocess
import sys
import tracemalloc
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

from tensorcheck import ops
from tensorcheck.npu import VirtualNPU
from tests.files import NUMPY, planted, weights


@pytest.fixture
def npu():
    return VirtualNPU()


def is_set(npu):
    return npu.to_host(npu.run("NPUGetFloatStatus", npu.run("NPUAllocFloatStatus"))).sum() >= 1


def overflow(npu):
    x = npu.to_device(np.float16([50_000]))
    return npu.run("Add", x, x)


def test_the_register_is_sticky_until_it_is_cleared(npu):
    overflow(npu)
    status = npu.run("NPUAllocFloatStatus")
    npu.run("Abs", status)
    assert npu.to_host(status).tolist() == [0] * 8
    assert is_set(npu)
    assert is_set(npu)
    npu.run("NPUClearFloatStatus", status)
    assert not is_set(npu)


def test_a_status_shows_the_register_at_its_place_in_the_stream(npu):
    before, after = npu.run("NPUAllocFloatStatus"), npu.run("NPUAllocFloatStatus")
    npu.run("NPUGetFloatStatus", before)
    overflow(npu)
    total = npu.run("ReduceSumD", after)
    npu.run("NPUGetFloatStatus", after)
    assert [npu.to_host(x).sum() for x in (before, total, after)] == [0, 0, 8]


def test_device_memory_is_apart_from_the_hosts(npu):
    host = weights((4, 6))
    x = npu.to_device(host.T[::2])
    y = npu.run("Abs", x)
    host[:] = np.nan
    npu.to_host(y)[:] = np.nan
    np.testing.assert_array_equal(npu.to_host(y), np.abs(weights((4, 6)).T[::2]), strict=True)
    for leak in (np.asarray, bool):
        with pytest.raises(TypeError, match="to_host"):
            leak(x)


@pytest.mark.parametrize("dtype", ["BOOL", "F16", "F32"])
def test_a_large_copy_is_whole_on_any_number_of_threads(dtype):
    host = weights((1501, 1499), dtype)
    for npu, x in product([VirtualNPU(threads=1), VirtualNPU(threads=3)], [host, host.T, host[::-1]]):
        np.testing.assert_array_equal(npu.to_host(npu.to_device(x)), x, strict=True)


def test_two_npus_share_nothing(npu):
    other = VirtualNPU()
    overflow(other)
    assert (npu.trace.events, is_set(npu), is_set(other)) == ((), False, True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda n, x: n.run("div", x, x), ValueError, "unknown primitive 'div'; did you mean Div"),
        (lambda n, x: n.run("Add", x, np.ones((2, 3), "f4")), TypeError, "Add: .*not ndarray.*to_device"),
        (lambda n, x: VirtualNPU().run("Abs", x), ValueError, "another NPU"),
        (lambda n, x: VirtualNPU().to_host(x), ValueError, "another NPU"),
        (lambda n, x: n.run("Add", x, n.other_shape), ValueError, r"shapes \(2, 3\) and \(3,\) differ"),
        (lambda n, x: n.run("KLDiv", x, n.other_shape), ValueError, "shapes"),
        (lambda n, x: n.run("Add", x, n.other_dtype), TypeError, "dtypes F32 and F16 differ"),
        (lambda n, x: n.run("Select", x, x, x), TypeError, "BOOL"),
        (lambda n, x: n.run("Add", x), TypeError, r"it takes \(x, y\)"),
        (lambda n, x: n.run("Muls", x, factor=2), TypeError, r"it takes \(x, value=\)"),
        (lambda n, x: n.run("Muls", x, value="2"), TypeError, "value must be a number"),
        (lambda n, x: n.run("Cast", x, dtype="F64"), TypeError, "not F64"),
        (lambda n, x: n.run("ReduceSumD", x, axes=[2]), ValueError, "out of range"),
        (lambda n, x: n.run("BroadcastTo", x, shape=(4, 3)), ValueError, "does not broadcast"),
        (lambda n, x: n.run("ClipByValue", x, min=2, max=1), ValueError, "min must"),
        (lambda n, x: n.run("NPUClearFloatStatus", x), ValueError, "NPUAllocFloatStatus"),
        (lambda n, x: n.to_device(np.ones(2)), TypeError, "no F64"),
        (lambda n, x: n.check_finite_and_unscale([x, np.ones(2)], 2, n.status), TypeError, "to_device"),
        (lambda n, x: n.check_finite_and_unscale([x], 0, n.status), ValueError, "scale"),
        (lambda n, x: n.check_finite_and_unscale([x], 1e39, n.status), ValueError, "scale"),
        (lambda n, x: n.check_finite_and_unscale([x], 2, x), ValueError, "status"),
        (lambda n, x: VirtualNPU("fast"), ValueError, "unknown mode"),
    ],
)
def test_a_bad_call_leaves_the_stream_and_the_register_as_they_were(npu, call, error, message):
    x, npu.other_shape, npu.other_dtype = map(npu.to_device, (weights((2, 3)), weights(3), weights((2, 3), "F16")))
    npu.status = npu.run("NPUAllocFloatStatus")
    overflow(npu)
    before = npu.trace
    with pytest.raises(error, match=message):
        call(npu, x)
    assert npu.trace == before
    assert is_set(npu)


@pytest.mark.parametrize("overflows", [False, True])
def test_unscaling_asks_the_register_and_never_waits(npu, overflows):
    status, xs = npu.run("NPUAllocFloatStatus"), [weights(9), np.float16([65504])]
    tensors = list(map(npu.to_device, xs))
    if overflows:
        overflow(npu)
    start = len(npu.trace.events)
    outs, found = npu.check_finite_and_unscale(tensors, 65536, status)
    steps = [event.operation for event in npu.trace.events[start:] if event.operation not in ("to_device", "Cast")]
    assert steps == ["Div", "NPUGetFloatStatus", "ReduceSumD", "GreaterEqual", "Mul", "Mul", "NPUClearFloatStatus"]
    assert npu.trace.host_waits == 0
    assert npu.to_host(found) == overflows
    assert npu.trace.host_waits == 1
    for x, out in zip(xs, outs, strict=True):
        np.testing.assert_array_equal(npu.to_host(out), (x.astype(float) / 65536).astype(x.dtype), strict=True)
    assert not is_set(npu)


def test_the_blind_spot_is_the_devices_and_not_the_operators(npu):
    x = planted(weights(9), 4, np.nan)
    (out,), found = npu.check_finite_and_unscale([npu.to_device(x)], 2, npu.run("NPUAllocFloatStatus"))
    assert np.isnan(npu.to_host(out)[4])
    assert not npu.to_host(found)
    assert not is_set(npu)
    for mode in ("inf-nan", "saturate"):
        assert ops.check_finite_and_unscale([x], 2, device=VirtualNPU(mode))[1]
        assert ops.has_nan(x, device=VirtualNPU(mode))


def test_no_operator_sets_the_register_on_healthy_values(npu):
    x = planted(planted(weights((4, 5)), 0, 0), (1, 1), 0)
    for p in (0, 1, 2, 0.5, 1000, -1, np.inf, -np.inf):
        ops.p_norm_grad(x, ops.p_norm(x, p, 1, device=npu), p, 1, device=npu)
    for reduction in ("none", "mean"):
        ops.kldiv_loss(x, x, reduction, device=npu)
        ops.kldiv_loss_grad(x, x, 1, reduction, device=npu)
    assert npu.trace.events
    assert npu.trace.first_set is None


def test_operators_are_made_of_primitives(npu):
    ops.squared_l2_norm_grad(weights(5), 3, device=npu)
    steps = [event.operation for event in npu.trace.events if event.operation not in ("to_device", "Cast", "to_host")]
    assert steps == ["BroadcastTo", "Mul", "Mul"]


@pytest.mark.parametrize("dtype", ["F64", "C64", "I32", "U64"])
def test_a_dtype_that_f32_cannot_hold_is_refused_by_name(dtype):
    x = np.ones(3, NUMPY[dtype])
    for operator in (ops.p_norm, ops.squared_l2_norm, *(ops.all_finite, ops.isnan) * (dtype[0] in "FC")):
        with pytest.raises(TypeError, match=f"no {dtype}"):
            operator(x, device="npu")


def test_a_bounded_trace_remembers_who_first_set_the_flag(tmp_path):
    npu = VirtualNPU(trace_limit=3)
    with npu.label("layer\n1"):
        y = overflow(npu)
    for _ in range(4):
        y = npu.run("Abs", y)
    npu.to_host(y)
    trace = npu.trace
    assert (len(trace.events), trace.dropped, trace.first_set.operation) == (3, 4, "Add")
    assert [" ".join(line.split()) for line in str(trace).splitlines()] == [
        "# operation inputs output label",
        "(1 event dropped)",
        r"2 Add F16 [1], F16 [1] F16 [1] layer\n1 SETS THE FLAG",
        "(2 events dropped)",
        "5 Abs F16 [1] F16 [1] overflows",
        "6 Abs F16 [1] F16 [1] overflows",
        "7 to_host F16 [1] host waits",
        r"The flag was first set by #2 Add(F16 [1], F16 [1]) in layer\n1.",
    ]
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["name"] for event in slices] == ["Add", "Abs", "Abs", "to_host"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    assert [event["name"] for event in events if event["ph"] == "i"] == ["flag first set by Add"]


def test_a_host_that_never_waits_does_not_fill_memory(npu):
    x = npu.to_device(weights(250_000))
    npu.to_host(npu.run("Abs", x))
    tracemalloc.start()
    for _ in range(200):
        x = npu.run("Abs", x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_the_training_example():
    script = Path(__file__).parents[2] / "scripts" / "npu_training.py"
    lines = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.splitlines()
    steps = [line.split() for line in lines if line.startswith("step")]
    losses, scales = ([float(step[step.index(word) + 1]) for step in steps] for word in ("loss", "scale"))
    skipped = [i for i, step in enumerate(steps) if "skipped:" in step]
    assert skipped
    assert all(scales[i + 1] < scales[i] and losses[i + 1] == losses[i] for i in skipped if i + 1 < len(steps))
    assert losses[-1] < losses[0] / 100
    assert lines[-2:] == [
        "inf-nan:  all_finite(gradient) is False, and the register says overflow",
        "saturate: all_finite(gradient) is True, and the register says overflow",
    ]


def test_a_number_too_large_for_any_float_is_refused():
    npu = VirtualNPU()
    with pytest.raises(ValueError, match="too large"):
        npu.run("Muls", npu.run("NPUAllocFloatStatus"), value=10**400)
