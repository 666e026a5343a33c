import copy
import math

import numpy as np
import pytest
import torch

import tensorcheck
from tests.files import weights

W = weights((32, 32)) * 0.02


def test_copies_of_a_real_training_state():
    torch.manual_seed(0)
    model, states = torch.nn.Linear(32, 32), {}
    optimizer = torch.optim.Adam(model.parameters())
    for step, rate in (1, 1e-3), (2, 1e-3), (10, 5.0):
        optimizer.param_groups[0]["lr"] = rate
        model(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()
        states[step] = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    report = tensorcheck.timeline(dict(reversed(states.items())))
    norms = [math.hypot(*(x.double().norm() for x in state["model"].values())) for state in states.values()]
    assert [step.l2 for step in report.steps] == pytest.approx(norms)
    assert (report.last_good.step, report.first_bad.step, list(report.went_first)) == (2, 10, ["model.weight"])
    assert [(finding.rule, finding.path) for finding in report.findings] == [("blow-up", "step 10")]
    assert "last good: step 2\nfirst bad: step 10" in str(report)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"w": x}, lambda x: [("w", torch.from_numpy(x))]])
def test_the_rules_of_scan_apply_at_each_step(wrap):
    report = tensorcheck.timeline({np.int64(0): wrap(W), 5: wrap(W * 1.1), 9: wrap(W * math.nan)})
    assert [(step.step, step.verdict) for step in report.steps] == [(0, "pass"), (5, "pass"), (9, "fail")]
    assert (report.last_good.path, [finding.path for finding in report.findings]) == ("step 5", ["step 9"])


def test_modules_that_share_their_frozen_weights_and_the_options():
    frozen = torch.nn.Linear(32, 32)
    models = {step: torch.nn.Sequential(frozen, torch.nn.Linear(32, 32)) for step in (1, 2)}
    assert tensorcheck.timeline(models, strict=True).last_good.step == 2
    models[2][1].weight.data *= 10
    assert not tensorcheck.timeline(models)
    assert tensorcheck.timeline(models, exclude="1.*")
    assert tensorcheck.timeline(models, ignore="blow-up")
    assert tensorcheck.timeline(models, include="absent").verdict == "incomplete"


def test_states_that_were_not_copied_are_refused():
    model = torch.nn.Linear(4, 4)
    with pytest.raises(ValueError, match="step 2 shares its tensors"):
        tensorcheck.timeline({step: model.state_dict() | {"step": torch.tensor(step)} for step in (1, 2)})


@pytest.mark.parametrize(
    ("run", "error", "words"),
    [
        ({}, ValueError, "no steps"),
        ({"w": W}, TypeError, "must be steps"),
        ({1: "a.safetensors"}, TypeError, "is a path"),
        ({1: {"rate": 0.1}}, ValueError, "holds no arrays"),
        ([W, W], TypeError, "a mapping from steps"),
    ],
)
def test_refusals(run, error, words):
    with pytest.raises(error, match=words):
        tensorcheck.timeline(run)
