import pytest
import torch

import tensorcheck
from tests.files import alarms


def adam_state(gradient_scale, rows=slice(None)):
    """Gives the state of a real Adam, whose gradients reach only some rows."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(64, 64))
    optimizer = torch.optim.Adam([weight])
    for _ in range(5):
        weight.grad = torch.zeros(64, 64)
        weight.grad[rows] = torch.randn(64, 64)[rows] * gradient_scale
        optimizer.step()
    return optimizer.state[weight]


@pytest.mark.parametrize(
    ("scale", "rows", "dtype", "is_flushed"),
    [
        (1e-4, slice(None), torch.float16, True),
        (1e-4, slice(4), torch.float16, True),
        (1e-4, slice(None), torch.bfloat16, False),
        (1.0, slice(None), torch.float16, False),
        (1e-4, slice(4), torch.float32, False),
        (1e-25, slice(None), torch.float32, False),
    ],
)
def test_moments_after_a_cast(tmp_path, scale, rows, dtype, is_flushed):
    state = {name: value.to(dtype) for name, value in adam_state(scale, rows).items()}
    torch.save({"state": {0: state}, "param_groups": []}, tmp_path / "optimizer.pt")
    assert alarms(tmp_path / "optimizer.pt") == ["warning flushed-moments"] * is_flushed


@pytest.mark.parametrize("names", [("0.exp_avg", "0.exp_avg_sq"), ("opt.mu.w", "opt.nu.w"), ("w.m", "w.v")])
def test_moments_that_were_cast_back_under_each_librarys_names(names):
    state = adam_state(1e-4)
    moments = state["exp_avg"], state["exp_avg_sq"].half().float()
    report = tensorcheck.scan(dict(zip(names, moments, strict=True)))
    assert [finding.tensor for finding in report.findings if finding.rule == "flushed-moments"] == [names[1]]
