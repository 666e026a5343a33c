"""Results are of the argument's library, and lie where it lay."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorcheck import ops
from tests.commands.test_arrays import VIEWS, OnlyCudaInterface, OnlyDLPack, to_torch
from tests.files import planted, weights
from tests.ops.oracle import FLOATS

OPERATORS = {
    "isnan": lambda x, **options: ops.isnan(x, **options),
    "norm": lambda x, **options: ops.p_norm(x, np.inf, -1 if len(x.shape) else None, **options),
    "gradient": lambda x, **options: ops.squared_l2_norm_grad(x, 3, **options),
    "unscale": lambda x, **options: ops.check_finite_and_unscale([x], 3, **options)[0][0],
}
PLACES_AND_DEVICES = [
    ("cpu", None),
    ("cpu", "npu"),
    *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in (("cuda", None), ("cuda", "cpu"), ("cpu", "cuda"))),
]


def assert_same(tensor, expected):
    assert (str(tensor.dtype), tuple(tensor.shape)) == (f"torch.{expected.dtype.name}", expected.shape)
    np.testing.assert_array_equal(tensor.double().cpu().numpy(), expected.astype(float))


@pytest.mark.parametrize(("place", "device"), PLACES_AND_DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_tensors(place, device, dtype):
    x = planted(weights((90, 64), dtype), (3, 4), np.nan)
    tensor = to_torch(x, place).requires_grad_()
    for view in VIEWS.values():
        assert ops.has_nan(view(tensor), device=device) == np.isnan(view(x)).any()
        for operator in OPERATORS.values():
            result = operator(view(tensor), device=device)
            assert (result.device, result.requires_grad) == (tensor.device, False)
            assert_same(result, operator(view(x)))


def test_many_torch_gradients(hardware):
    xs = [weights((i + 1, 37), FLOATS[i % 4], seed=i) for i in range(40)]
    for faulty in (False, True):
        xs[21][-1, -1] = np.inf if faulty else 1
        outs, found = ops.check_finite_and_unscale([to_torch(x, hardware).clone() for x in xs], 3)
        assert found is faulty
        for out, expected in zip(outs, ops.check_finite_and_unscale(xs, 3)[0], strict=True):
            assert_same(out, expected)


def test_gradients_agree_with_autograd(hardware):
    torch = pytest.importorskip("torch")
    x, target = (to_torch(weights((6, 40), "F64", seed), hardware) for seed in (0, 1))
    x.requires_grad_()
    norm, dout = torch.linalg.vector_norm(x, 3, 0), target[0]
    torch.testing.assert_close(ops.p_norm_grad(x, dout, 3, 0), *torch.autograd.grad(norm, x, dout))
    loss = torch.nn.functional.kl_div(x, target.abs(), reduction="batchmean")
    torch.testing.assert_close(ops.kldiv_loss(x, target.abs(), "batchmean"), loss.detach())
    gradient = ops.kldiv_loss_grad(x, target.abs(), dout[0], "batchmean")
    torch.testing.assert_close(gradient, *torch.autograd.grad(loss, x, dout[0]))


def test_torch_tensors_without_plain_values_are_refused():
    torch = pytest.importorskip("torch")
    freed = torch.ones(8)[2:]
    freed.untyped_storage().resize_(0)
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    complex_halves = torch.ones(4).half().view(torch.complex32)
    for x in (torch.eye(2).to_sparse(), torch.ones(2, device="meta"), freed, jagged, complex_halves):
        with pytest.raises(TypeError, match="cannot read x"):
            ops.all_finite(x)
        with pytest.raises(TypeError, match=r"cannot read xs\[1\]"):
            ops.check_finite_and_unscale([torch.ones(2), x], 2)


def test_other_libraries_get_results_through_dlpack():
    x = weights((30, 40)).T
    results = ops.p_norm(OnlyDLPack(x), axis=0), ops.squared_l2_norm_grad(OnlyDLPack(x), 1), ops.isnan(OnlyDLPack(x))
    norms, doubled, nans = map(np.from_dlpack, results)
    del results
    gc.collect()
    np.testing.assert_allclose(norms, np.linalg.norm(x.astype(float), axis=0), strict=True)
    np.testing.assert_array_equal(doubled, 2 * x, strict=True)
    np.testing.assert_array_equal(nans, np.isnan(x), strict=True)


def test_a_bf16_result_goes_back_through_dlpack(hardware):
    torch = pytest.importorskip("torch")
    x = to_torch(weights((30, 40), "BF16"), hardware).T
    result = ops.squared_l2_norm_grad(OnlyDLPack(x), 1)
    assert repr(result).startswith(f"<DLPackArray BF16 [40, 30] on {hardware}")
    assert ops.all_finite(result)
    assert torch.equal(torch.from_dlpack(result), 2 * x)


def test_calls_from_many_threads(device):
    xs = [planted(weights(2**21, seed=i), i, np.nan if i % 2 else 0) for i in range(8)] * 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: ops.has_nan(x, device=device), xs)) == [False, True] * 16


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    x = weights((90, 64))
    for view in (*VIEWS.values(), lambda x: x[::-1, ::-3]):
        for operator in OPERATORS.values():
            np.testing.assert_array_equal(operator(view(cupy.asarray(x))).get(), operator(view(x)), strict=True)
        result = ops.isnan(OnlyCudaInterface(view(cupy.asarray(x))))
        np.testing.assert_array_equal(cupy.from_dlpack(result).get(), np.isnan(view(x)), strict=True)


@pytest.mark.gpu
def test_work_is_in_order_with_the_producers_stream():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x = torch.ones(1 << 24, device="cuda")
    assert ops.p_norm(x).item() == 4096
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(2)
        assert ops.p_norm(x).item() == 8192
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)  # which holds up the operator, and so must hold up what follows it
        norm = ops.p_norm(x)
        x.fill_(3)
        assert norm.item() == 8192
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        view = cupy.asarray(x)
        torch.cuda._sleep(200_000_000)
        x.fill_(4)
        assert ops.p_norm(view).item() == 16384


@pytest.mark.gpu
def test_more_values_than_32_bits_count():
    torch = pytest.importorskip("torch")
    x = torch.ones((2**16 + 1, 2**16), dtype=torch.bfloat16, device="cuda")
    assert ops.p_norm(x, 1).item() == x.numel()
    x[-1, -1] = np.nan
    assert ops.has_nan(x)
    assert ops.p_norm(x, 1, 0).isnan().nonzero().tolist() == [[2**16 - 1]]
    assert ops.isnan(x)[-1].nonzero().tolist() == [[2**16 - 1]]
