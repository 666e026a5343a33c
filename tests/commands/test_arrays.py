"""`tensorcheck.scan` on arrays in memory."""

import tracemalloc

import numpy as np
import pytest

import tensorcheck
from tests.files import NUMPY, planted, weights
from tests.oracle import assert_statistics

VIEWS = {
    "transposed": lambda x: x.T,
    "every third": lambda x: x[::3, 1::2],
    "a column": lambda x: x[:, 5],
    "offset": lambda x: x.reshape(-1)[1:],
    "a scalar": lambda x: x[3, 4],
    "empty": lambda x: x[:0],
}
TORCH_DTYPES = [name for name in NUMPY if name not in ("F4", "F6_E2M3", "F6_E3M2")]


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, x):
        self.x, self.__cuda_array_interface__ = x, x.__cuda_array_interface__


def check(given, x, device="auto"):
    report = tensorcheck.scan({"x": given}, device=device)
    assert_statistics(report.files[0].tensors[0], np.asarray(x))
    return report


def to_torch(x, place):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name)).to(place)


@pytest.mark.parametrize("dtype", NUMPY)
def test_numpy_and_ml_dtypes_arrays(device, dtype):
    x = weights((101, 333), dtype)
    assert check(x, x, device).files[0].tensors[0].dtype == dtype


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["U8", "F16", "F32", "F64"])
def test_views(device, view, dtype):
    x = view(weights((900, 701), dtype))
    check(x, x, device)
    check(OnlyDLPack(np.asarray(x)), x, device)


def test_unusual_layouts(device):
    x = weights((50, 60))
    unaligned = np.frombuffer(b"?" + x.tobytes(), np.float32, offset=1)
    for view in (x[::-1, ::-2], np.broadcast_to(x[0], (7, 60)), x.astype(">f4"), unaligned):
        check(view, view, device)


def test_an_index_is_that_of_the_view(device):
    x = planted(weights((2000, 1000)), ([3, 1900], [900, 2]), np.nan)
    (finding,) = tensorcheck.scan({"x": x.T}, device=device).findings
    assert (finding.path, finding.tensor, finding.index) == (None, "x", (2, 1900))


def test_arrays_keep_their_order_and_can_be_selected(device):
    arrays = {"z": weights(5), "y": weights((4, 4)).T, "skip": "not an array", "x": weights(5, "BF16")}
    report = tensorcheck.scan(arrays, exclude="skip", device=device)
    assert [tensor.name for tensor in report.files[0].tensors] == ["z", "y", "x"]
    assert (report.passed, report.files[0].bytes) == (True, 20 + 64 + 10)


def test_no_copy_is_made():
    x = np.ones((4000, 4000), np.float32)
    tensorcheck.scan({"compile": x[:9, :9]})
    tracemalloc.start()
    assert tensorcheck.scan({"x": x, "strided": x[:, ::2]}).passed
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 20


@pytest.mark.parametrize(
    ("x", "reason"),
    [([1.0], "not list"), pytest.param(np.ones(2, np.clongdouble), "complex256", marks=pytest.mark.long_double)],
)
def test_what_cannot_be_read_is_refused_by_name(x, reason):
    with pytest.raises(TypeError, match=f"cannot scan 'w'.*{reason}"):
        tensorcheck.scan({"w": x})


def test_a_dtype_that_is_not_read_is_refused_through_dlpack():
    import torch

    assert tensorcheck.scan({"w": OnlyDLPack(np.ones(2, complex))}).files[0].tensors[0].dtype == "C128"
    with pytest.raises(TypeError, match=r"cannot scan 'w'.*no dtype"):
        tensorcheck.scan({"w": OnlyDLPack(torch.ones(4, dtype=torch.float16).view(torch.complex32))})


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_torch_tensors_are_read_where_they_lie(device, dtype):
    x = weights((301, 333), dtype)
    tensor = to_torch(x, device)
    for view in VIEWS.values():
        check(view(tensor), view(x))


def test_torch_parameters_lazy_negation_and_packed_f4(device):
    torch = pytest.importorskip("torch")
    x = weights(99, "C64")
    check(torch.nn.Parameter(to_torch(x.real.copy(), device)), x.real)
    check(to_torch(x, device).conj().imag, -x.imag)
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    check(pairs, np.array([[0.5, 1, 6, -6]], NUMPY["F4"]))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_cupy_arrays_on_either_device(device):
    cupy = pytest.importorskip("cupy")
    x = weights((900, 701))
    for view in (*VIEWS.values(), lambda x: x[::-1, ::-3]):
        check(view(cupy.asarray(x)), view(x), device)
        check(OnlyCudaInterface(view(cupy.asarray(x))), view(x), device)


@pytest.mark.gpu
def test_a_scan_waits_for_the_producers_stream():
    torch = pytest.importorskip("torch")
    x = torch.ones(1 << 20, device="cuda")
    assert tensorcheck.scan({"x": x}).passed
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        x[-1:].fill_(np.nan)
        assert not tensorcheck.scan({"x": x}).passed


@pytest.mark.gpu
def test_a_gpu_tensor_of_more_than_one_task():
    torch = pytest.importorskip("torch")
    x = torch.ones(2**32 + 2**28 + 3, dtype=torch.bfloat16, device="cuda")
    x[2**32 + 5], x[17] = np.nan, -2
    report = tensorcheck.scan({"x": x, "small": x[:100]})
    big, small = report.files[0].tensors
    assert (big.nan, big.min, big.max, big.l1, small.l1) == (1, -2, 1, x.numel(), 101)
    assert report.findings[0].index == (2**32 + 5,)


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
def test_rules_look_again_at_an_array_on_a_gpu(is_transposed):
    torch = pytest.importorskip("torch")
    x = planted(weights((500, 1000)), (400, 7), 1e35)
    x.reshape(-1)[1100:60_000] = 0
    on_gpu = torch.from_numpy(x.T.copy()).cuda().T if is_transposed else torch.from_numpy(x).cuda()
    found = {finding.rule: finding.index for finding in tensorcheck.scan({"w": on_gpu}).findings}
    assert found == {"huge-value": (400, 7), "zero-hole": (1, 100)}
