"""What a tensor is for is told by the structure of its file, before any name."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics

import tensorcheck
from tensorcheck.checkpoints.combine import load_model
from tensorcheck.rules import roles
from tests.files import alarms, run_json, save, weights


def noise(*shape, seed=0):
    return torch.from_numpy(weights(shape, seed=seed))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def trained(kind=torch.optim.Adam, **options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = kind(model.parameters(), **options)
    model(noise(5, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def tensors_in(path, saved):
    torch.save(saved, path)
    return list(load_model(str(path)).tensors.values())


def state_in(path, saved):
    return {tensor.name for tensor in tensors_in(path, saved) if roles.is_training_state(tensor)}


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "Adafactor", "Rprop", "ASGD"])
def test_an_optimizer_under_any_key(path, kind):
    model, optimizer = trained(getattr(torch.optim, kind), lr=torch.tensor(0.1))
    tensors = tensors_in(path, {"optimizer": model.state_dict(), "b": optimizer.state_dict()})
    assert {t.name[0] for t in tensors if roles.is_optimizer_state(t)} == {"b"}
    assert {t.name for t in tensors if not roles.is_training_state(t)} == {f"optimizer.{x}" for x in model.state_dict()}


def test_an_optimizer_that_was_pickled_whole_holds_the_weights_too(path):
    _, optimizer = trained()
    tensors = tensors_in(path, optimizer)
    assert sorted(t.shape for t in tensors if not roles.is_training_state(t)) == [(2,), (2, 4), (4,), (4, 3)]


def test_schedulers_generators_metrics_and_logs(path):
    _, optimizer = trained(lr=torch.tensor(0.1))
    saved = {
        "a": torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict(),
        "b": [random.getstate(), np.random.RandomState(0).get_state(), np.random.default_rng(0), torch.get_rng_state()],
        "c": torchmetrics.MeanMetric(),
        "d": SimpleNamespace(_log_history=weights(5), _count_history=np.ones(5, int)),
        "history": {"accuracy": weights(9)},
    }
    tensors = tensors_in(path, saved)
    assert {tensor.name.partition(".")[0] for tensor in tensors} == set(saved)
    assert all(map(roles.is_training_state, tensors))


@pytest.mark.parametrize("name", ["scaler.mean", "optimizer.table", "history", "exp_avg", "rng_state", "callbacks.x"])
def test_nothing_in_a_state_dict_is_training_state(path, name):
    assert state_in(path, {"fc.weight": noise(4, 4), name: noise(4)}) == set()
    assert state_in(path, {"model": {name: noise(4)}}) == set()


def test_the_average_that_a_lightning_callback_keeps_is_training_state(path):
    state = {"fc.weight": noise(4, 4)}
    saved = {"pytorch-lightning_version": "2", "state_dict": state, "callbacks": {"SWA": {"average": dict(state)}}}
    assert state_in(path, saved) == {"callbacks.SWA.average.fc.weight"}


@pytest.mark.parametrize(
    ("name", "is_state"),
    [
        ("optimizer.state.fc.weight.exp_avg", True),
        ("optimizer.state.exp_avg.fc.weight", True),
        ("opt_state/0/mu/dense/kernel", True),
        ("rng_state", True),
        ("optimizer.fc.weight", False),
        ("momentum.fc.bias", False),
        ("state.0.weight", False),
        ("scheduler.betas", False),
        ("model.optim_table", False),
        ("callbacks.fc.weight", False),
    ],
)
def test_without_a_structure_a_name_decides_but_not_against_a_weight(tmp_path, name, is_state):
    (tensor,) = load_model(str(save(tmp_path / "model.safetensors", {name: weights(4)}))).tensors.values()
    assert roles.is_training_state(tensor) == is_state


@pytest.mark.parametrize("name", ["model.scaler.weight", "model.scheduler.proj.weight", "optimizer.bias", "loops.w1"])
def test_a_weight_that_is_named_like_training_state_counts_in_every_command(tmp_path, name):
    kept, own = {"model.fc.weight": noise(8, 8)}, noise(8, 8, seed=1)
    first, second, short = tmp_path / "run/step-1.pt", tmp_path / "run/step-2.pt", tmp_path / "short.pt"
    first.parent.mkdir()
    for file, state in (first, kept | {name: own}), (second, kept | {name: own * 50}), (short, kept):
        torch.save(state, file)
    assert alarms(short, like=first) == alarms(first, like=short) == ["error unlike-reference"]
    assert tensorcheck.diff(first, short).only_in_a == (name,)
    assert run_json("norm", first)["total"] == pytest.approx(torch.cat([*kept.values(), own]).norm().item())
    assert [(f.rule, f.tensor) for f in tensorcheck.timeline(first.parent).findings] == [("blow-up", name)]


def test_like_lists_what_it_leaves_out(path, tmp_path):
    torch.save({"fc": noise(4, 4), "optimizer": {"table": noise(4)}}, path)
    report = tensorcheck.scan(save(tmp_path / "own.safetensors", {"fc": weights((4, 4))}), like=path)
    assert (report.passed, ["optimizer.table" in gap.reason for gap in report.not_checked]) == (True, [True])


def test_a_live_optimizer_is_known_under_any_key():
    model, optimizer = trained(torch.optim.Rprop)  # whose step sizes are a constant matrix
    assert tensorcheck.scan({"a": model, "b": optimizer}).findings == ()


def test_an_empty_dict_beside_the_weights(path):
    torch.save({"model": {}, "loss_net": {"fc.weight": noise(4, 4)}}, path)
    assert alarms(path) == []
    torch.save({"model": {}, "b": trained()[1].state_dict()}, path)
    assert alarms(path) == ["error no-tensors"]


def test_a_log_may_hold_what_a_weight_may_not(path):
    norms = np.array([np.inf, 9.1, np.nan, 1e35])
    logs = {"hub": SimpleNamespace(_log_history=norms, _count_history=np.ones(4, int)), "grad_norms": norms.copy()}
    torch.save({"state_dict": {"fc.weight": noise(4, 4)}} | logs, path)
    assert alarms(path) == []
    torch.save({"fc.weight": noise(4, 4), "grad_norms": torch.from_numpy(norms)}, path)
    assert alarms(path) == ["error huge-value", "error inf", "error nan"]


def test_a_metric_that_has_seen_nothing(path):
    metrics = {"a": torchmetrics.MinMetric(), "b": torchmetrics.MaxMetric()}
    model = torch.nn.ModuleDict(metrics | {"fc": torch.nn.Linear(3, 3)})
    for metric in metrics.values():
        metric.persistent(True)
    for saved in model, model.state_dict():
        torch.save(saved, path)
        assert alarms(path) == []


def test_the_blocks_of_8_bit_state_pay_no_heed_to_rows(path):
    """bitsandbytes codes a block of 256 zeros as 0, and a zero in any other block as 127."""
    codes = np.zeros(1024 * 300, np.uint8)
    codes[768:1280] = codes[-512:] = 127
    state = {"state1": torch.from_numpy(codes.reshape(1024, 300)), "absmax1": noise(1200).abs()}
    saved = {"state": {0: {"__bnb_optimizer_quant_state__": state}}, "param_groups": [{"params": [0]}]}
    torch.save({"model": {"fc.weight": noise(4, 4)}, "b": saved}, path)
    assert alarms(path) == []
    torch.save({"model": {"fc.weight": noise(4, 4)}, "b": state}, path)
    assert alarms(path) == ["error zero-hole"]
