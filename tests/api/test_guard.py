"""`Guard`, against NumPy in extended precision and against torch's clipping."""

import math

import numpy as np
import pytest
import torch

from tensorcheck import CheckFailedError, Guard
from tensorcheck.api import guard as module
from tensorcheck.devices.batch import PIECE
from tensorcheck.devices.cuda.memory import Queue
from tests.commands.test_arrays import VIEWS, to_torch
from tests.files import weights

FLOATS = "BF16", "F16", "F32", "F64", "F8_E4M3", "C64"
LENGTHS = 0, 1, 7, 33, PIECE - 1, PIECE, PIECE + 1, 70 * PIECE + 5


def l2(*arrays):
    wide = (abs(x.astype(np.complex128)).astype(np.longdouble) for x in arrays)
    return float(np.sqrt(sum((x * x).sum() for x in wide)))


def network(device):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(16, 2)
    return torch.nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


def backward(model):
    model(torch.randn(5, 3, 4, 4, device=model[0].weight.device)).square().sum().backward()


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], module.NormPlan
    monkeypatch.setattr(module, "NormPlan", lambda arrays: made.append(len(arrays)) or plan(arrays))
    return made


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_norm_and_the_total(device, dtype):
    whole = weights(sum(LENGTHS), dtype)
    edges = np.cumsum([0, *LENGTHS])  # so that most begin inside a pack
    spans = {f"t{number}": slice(*edges[number : number + 2]) for number in range(len(LENGTHS))}
    there = to_torch(whole, device)
    result = Guard({name: there[span] for name, span in spans.items()}).check()
    assert result.norms == pytest.approx({name: l2(whole[span]) for name, span in spans.items()}, rel=1e-13)
    assert (result.finite, result.bad, result.norm) == (True, [], pytest.approx(l2(whole), rel=1e-13))


def test_views_and_mixed_dtypes_and_places(device):
    x, y = weights((300, 701)), weights((300, 701), "BF16")
    arrays = {f"{name} {z.dtype}": (view, z) for name, view in VIEWS.items() for z in (x, y)}
    given = {name: view(to_torch(z, device)) for name, (view, z) in arrays.items()}
    result = Guard(given | {"host": x[::-1, ::2], "ids": torch.arange(9, device=device)}).check()
    expected = {name: l2(np.asarray(view(z))) for name, (view, z) in arrays.items()} | {"host": l2(x[:, ::2])}
    assert result.norms == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_fault_at_any_edge_is_named_and_its_neighbours_are_not(device, dtype, value):
    flat = to_torch(weights(2 * PIECE + 30, dtype), device)
    guard = Guard({"before": flat[:3], "x": flat[3:-5], "after": flat[-5:]})
    for place in 3, 7, 8, PIECE + 2, PIECE + 3, len(flat) - 6:
        flat[place] = value
        result = guard.check()
        assert (result.finite, result.bad, str(result.norm)) == (False, ["x"], str(abs(value)))
        flat[place] = 0
        assert guard.check().finite


@pytest.mark.parametrize(("dtype", "size"), [("F32", 3e38), ("F32", 1e-44), ("F64", 1e300), ("F64", 1e-310)])
def test_extreme_values_neither_overflow_nor_vanish(device, dtype, size):
    x = np.full(10_000, size, weights(1, dtype).dtype)
    result = Guard([to_torch(x, device), to_torch(x.copy(), device)]).check()
    assert (result.finite, result.norm) == (True, pytest.approx(l2(x, x), rel=1e-13, abs=0))


def test_finite_values_whose_norm_is_beyond_float64(device):
    result = Guard(torch.full((4,), 1.7e308, dtype=torch.float64, device=device)).check()
    assert (result.finite, result.norms) == (True, {"tensor": math.inf})


def test_a_nan_outweighs_an_inf_in_the_total_and_the_result_can_raise():
    result = Guard({"a": np.array([np.inf]), "b\x1b": np.array([np.nan]), "c": np.ones(2)}).check()
    assert math.isnan(result.norm)
    assert not result
    with pytest.raises(CheckFailedError, match=r"NaN or Inf in 2 of 3 tensors: a.* b\\x1b"):
        result.raise_on_failure()


def test_a_mask_may_hold_inf_but_not_nan():
    mask = np.array([0, -np.inf])
    guard = Guard({"attn.mask": mask, "w": np.array([3.0, 4.0])})
    assert (guard.check().finite, guard.check().norm) == (True, 5)
    mask[0] = np.nan
    assert guard.check().bad == ["attn.mask"]


def test_gradients_that_are_allocated_anew_give_the_norm_of_clipping(device, plans):
    model = network(device)
    guard, kept = Guard.gradients(model), []
    for _ in range(3):
        backward(model)
        result = guard.check()
        expected = {name: p.grad.double().norm().item() for name, p in model.named_parameters()}
        assert result.norms == pytest.approx(expected)
        assert result.norm == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), rel=1e-6)
        kept += [p.grad for p in model.parameters()]
        model.zero_grad()
    assert plans == [6]


def test_gradients_that_come_and_go_or_are_sparse(device):
    model = torch.nn.ModuleDict({"e": torch.nn.Embedding(9, 2, sparse=True), "l": torch.nn.Linear(2, 1)}).to(device)
    guard = Guard.gradients(model)
    with pytest.warns(UserWarning, match="no gradients"):
        assert guard.check().norms == {}
    model["e"](torch.tensor([1, 1, 4], device=device)).sum().backward()
    assert guard.check().norms == pytest.approx({"e.weight": math.sqrt(10)})
    model["l"] = torch.nn.Linear(2, 1, device=device)
    model["l"].bias.grad = torch.tensor([math.inf], device=device)
    assert guard.check().bad == ["l.bias"]


def test_the_gradients_of_an_optimizer_or_of_a_list():
    backward(model := network("cpu"))
    model[3].bias.grad[0] = math.nan
    assert Guard.gradients(torch.optim.SGD(model.named_parameters())).check().bad == ["3.bias"]
    assert Guard.gradients(torch.optim.SGD(model.parameters())).check().bad == ["5"]
    assert Guard.gradients(model.parameters()).check().bad == ["5"]
    assert Guard.gradients(model, exclude="3.*").check().finite


def test_it_follows_a_module_whose_tensors_are_replaced(device, plans):
    model = network(device)
    guard = Guard(model)
    assert guard.check().finite
    model[3].weight.data = torch.full_like(model[3].weight, math.nan)
    assert guard.check().bad == ["3.weight"]
    model[1].running_var = torch.full((4,), math.inf, device=device)
    assert (guard.check().bad, len(plans)) == (["1.running_var", "3.weight"], 1)
    model[0].weight.data.fill_(1e5)
    model.half()
    assert guard.check().bad == ["0.weight", "1.running_var", "3.weight"]


def test_it_follows_an_optimizer_from_before_its_first_step(device):
    model = network(device)
    adam = torch.optim.Adam(model.named_parameters())
    guard = Guard(adam)
    backward(model)
    adam.step()
    assert (guard.check().finite, len(guard.check().norms)) == (True, 18)
    state = adam.state_dict()
    state["state"][4] = state["state"][4] | {"exp_avg": torch.full((2, 16), math.nan)}
    adam.load_state_dict(state)
    assert guard.check().bad == ["state.3.weight.exp_avg"]


def test_a_tied_weight_counts_once():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    for given in model, model.state_dict():
        assert Guard(given).check().norm == pytest.approx(model[0].weight.norm().item())


def test_memory_that_was_freed_is_never_read(device):
    x = torch.ones(99, device=device)[9:]
    guard = Guard({"x": x})
    assert guard.check().finite
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"cannot check 'x'.*no memory"):
        guard.check()


def test_arrays_that_must_be_copied_are_copied_each_time():
    swapped, parts = np.array([3.0, 4.0], ">f4"), torch.ones(2, dtype=torch.complex64)
    guards = Guard(swapped), Guard(parts.conj().imag)
    assert [guard.check().finite for guard in guards] == [True, True]
    swapped[1], parts.imag[1] = np.nan, math.nan
    assert [guard.check().finite for guard in guards] == [False, False]


@pytest.mark.parametrize(
    ("given", "options", "error"),
    [
        ("model.safetensors", {}, "for tensors in memory"),
        (iter(()), {}, "no tensor was given"),
        ({"x": object()}, {}, "cannot check 'x'"),
        ({"x": np.ones(2)}, {"include": "y"}, "include 'y' matches no tensor"),
    ],
)
def test_what_cannot_be_guarded_is_refused(given, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Guard(given, **options).check()


@pytest.mark.gpu
def test_two_launches_for_each_dtype(monkeypatch):
    tensors = [torch.ones(n, device="cuda", dtype=d) for n in range(1, 999) for d in (torch.bfloat16, torch.float32)]
    launches, launch = [], Queue.launch
    monkeypatch.setattr(Queue, "launch", lambda *arguments: launches.append(1) or launch(*arguments))
    assert (Guard(tensors).check().norm, len(launches)) == (pytest.approx(math.sqrt(998 * 999)), 4)


@pytest.mark.gpu
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_the_host_waits_only_for_the_result_that_it_reads(on_a_side_stream):
    tensors = list(torch.ones(5000, 64, device="cuda"))
    guard = Guard(tensors)
    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        first, stream = guard.check(), torch.cuda.current_stream()
        tensors[7].fill_(1)  # loading a kernel may wait for the GPU
        torch.cuda._sleep(2_000_000_000)
        tensors[7].fill_(math.nan)
        second = guard.check()
        tensors[7].fill_(1)
        assert first.finite
        assert not stream.query()
        assert (second.bad, guard.check().finite) == (["7"], True)


@pytest.mark.gpu
def test_cupy_arrays_and_a_tensor_of_over_four_billion_values():
    cupy = pytest.importorskip("cupy")
    x = cupy.ones((30, 40))
    guard = Guard({"x": x.T, "y": x[::2, ::4]})
    assert guard.check().norms == guard.check().norms == pytest.approx({"x": math.sqrt(1200), "y": math.sqrt(150)})
    large = torch.ones(2**32 + 3, dtype=torch.bfloat16, device="cuda")
    large[-1] = 4096
    assert Guard(large).check().norm == pytest.approx(math.sqrt(2**32 + 2 + 4096**2), rel=1e-14)


def test_bad_gradients_are_listed_in_the_order_in_which_they_were_made():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    middle = model[:2](torch.ones(2))
    middle.register_hook(lambda gradient: gradient * torch.nan)
    model[2](middle).sum().backward()
    assert Guard.gradients(model).check().bad == ["1.weight", "0.weight"]
