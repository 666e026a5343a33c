"""`scan` of modules, optimizers and whatever else holds arrays."""

import argparse
import dataclasses
import math
import pathlib
from collections import namedtuple

import numpy as np
import pytest
import torch

import tensorcheck
from tests.api.test_guard import backward, network
from tests.saves import flattened, tensors_of


def faults(target, **options):
    return [(f.rule, f.tensor, f.index) for f in tensorcheck.scan(target, **options).findings]


def trained(device="cpu", is_named=False):
    model = network(device)
    adam = torch.optim.Adam(model.named_parameters() if is_named else model.parameters())
    backward(model)
    adam.step()
    return model, adam


def test_a_module_has_the_names_of_its_state_dict(device):
    model, _ = trained(device)
    assert list(tensors_of(tensorcheck.scan(model, strict=True).raise_on_failure())) == list(model.state_dict())
    model[0].weight.data[3, 1, 2, 0] = math.nan
    for given in model, model.named_parameters(), list(model.named_parameters()), model.state_dict().items():
        assert faults(given) == [("nan", "0.weight", (3, 1, 2, 0))]
    assert faults(model.parameters()) == [("nan", "0", (3, 1, 2, 0))]
    assert faults(model[0].weight) == [("nan", "tensor", (3, 1, 2, 0))]


@pytest.mark.parametrize("is_named", [False, True])
def test_an_optimizers_state_is_named_by_parameter_where_that_is_known(device, is_named):
    model, adam = trained(device, is_named)
    adam.state[model[3].weight]["exp_avg"][1, 2] = math.inf
    assert faults(adam) == [("inf", f"state.{'3.weight' if is_named else 4}.exp_avg", (1, 2))]
    name = "3.weight" if is_named else "net.3.weight"
    assert faults({"adam": adam, "net": model}) == [("inf", f"adam.state.{name}.exp_avg", (1, 2))]


def test_a_nested_state_has_the_names_that_it_has_in_a_file(tmp_path):
    model, adam = trained()
    state = {"model": model.state_dict(), "optimizer": adam.state_dict(), "ema": [None, (torch.ones(2), 3, "x")]}
    state |= {"best": math.inf, "out": pathlib.Path("x"), "dtype": torch.float16, "args": argparse.Namespace(lr=0.1)}
    torch.save(state, tmp_path / "last.pt")
    report = tensorcheck.scan(state, strict=True)
    assert tensors_of(report).keys() == flattened(state).keys()
    assert report.passed
    for name, saved in tensors_of(tensorcheck.scan(tmp_path / "last.pt")).items():
        live = tensors_of(report)[name]  # whose sums may be taken in another order
        assert (live.shape, live.min, live.max, live.l2) == (saved.shape, saved.min, saved.max, pytest.approx(saved.l2))


def test_no_array_hides_in_an_odd_container():
    bad = np.array([np.nan])
    loop = {"x": bad}
    loop["again"] = loop
    box = dataclasses.make_dataclass("Box", ["x"])(bad)
    holder = type("Holder", (), {"state_dict": lambda _: {"x": bad}})()
    given = {"loop": loop, "box": box, "pair": namedtuple("Pair", "x y")(bad, 1), "holder": holder, "loss": math.nan}
    given |= {"a.b": np.ones(1), "a": {"b": bad}, "values": {1: bad}.values(), (1, "k"): bad}
    names = ["loop.x", "box.x", "pair.x", "holder.x", "loss", "a.b#2", "values.0", "1.k"]
    assert [name for _, name, _ in faults(given)] == names


def test_a_sparse_tensor_gives_its_stored_values(device):
    x = torch.tensor([[0, 1], [math.nan, 0]], device=device)
    assert faults({"coo": x.to_sparse(), "csr": x.to_sparse_csr()}) == [("nan", "coo", (1,)), ("nan", "csr", (1,))]


def test_nothing_to_check_is_no_pass():
    for given in torch.optim.Adam(network("cpu").parameters()), {"lr": 0.1}, iter(()), torch.nn.ReLU():
        assert tensorcheck.scan(given).verdict == "incomplete"


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"w": np.ones(2), "deep": [{"x": object()}]}, "cannot scan 'deep.0.x'"),
        (torch.nn.Linear(2, 2, device="meta"), "cannot scan 'weight'.*meta"),
        (["a.pt", np.ones(2)], "mixture"),
        (None, "expected a path"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(given, error):
    with pytest.raises(TypeError, match=error):
        tensorcheck.scan(given)


def test_endless_nesting_is_refused():
    nested = np.ones(1)
    for _ in range(5000):
        nested = {"x": nested}
    with pytest.raises(ValueError, match="nested"):
        tensorcheck.scan(nested)


def test_an_array_of_paths_names_files(tmp_path):
    np.save(tmp_path / "x.npy", [np.nan])
    assert faults(np.array([str(tmp_path / "x.npy")])) == [("nan", "x", (0,))]


@pytest.mark.parametrize("kind", [set, frozenset])
def test_the_tensors_in_a_set_are_read(kind):
    target = {"weight": torch.randn(4), "shared": kind([torch.tensor([1, math.nan])]), "names": kind("ab")}
    assert faults(target) == [("nan", "shared.0", (1,))]
    assert tensorcheck.Guard(target).check().bad == ["shared.0"]


def test_a_guard_sees_a_tensor_that_joins_a_set():
    target = {"shared": {torch.ones(4)}}
    guard = tensorcheck.Guard(target)
    assert guard.check().finite
    target["shared"].add(torch.tensor([math.nan]))
    assert not guard.check().finite
