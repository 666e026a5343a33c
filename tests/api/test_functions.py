"""`diff`, `kl` and `norm` as functions, and how reports show themselves."""

import copy
import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import tensorcheck
from tests.api.test_objects import trained
from tests.commands.test_arrays import VIEWS, to_torch
from tests.files import planted, run, save, weights
from tests.ops.oracle import logits_kl


@pytest.fixture
def files(tmp_path):
    x = weights((40, 50))
    save(a := tmp_path / "a.safetensors", {"<b>logits": x})
    save(b := tmp_path / "b.safetensors", {"<b>logits": planted(x * 1.5, (3, 4), np.nan)})
    return a, b


@pytest.mark.parametrize("command", ["scan", "diff", "kl", "norm"])
def test_a_report_prints_as_the_command_does_and_can_raise(files, command):
    paths = files if command in ("diff", "kl") else files[1:]
    report = getattr(tensorcheck, command)(*paths)
    assert f"{report}\n" == run(command, *paths).stdout
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;logits" in report._repr_html_()
    with pytest.raises(tensorcheck.CheckFailedError) as raised:
        report.raise_on_failure()
    assert (str(raised.value), raised.value.report is report) == (str(report), True)


def test_an_incomplete_report_says_why_and_its_error_crosses_processes(files, tmp_path):
    with pytest.raises(tensorcheck.CheckFailedError, match=r"(?s)INCOMPLETE.*absent.*no such file") as raised:
        tensorcheck.scan([files[0], tmp_path / "absent"]).raise_on_failure()
    assert pickle.loads(pickle.dumps(raised.value)).report.verdict == "incomplete"
    assert str(tensorcheck.scan(files[0]).raise_on_failure().checkpoints[0]).startswith(f"PASS  {files[0]}")


def test_a_report_prints_in_a_process_that_has_only_unpickled_it(files):
    report = tensorcheck.scan(files[1])
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(report), capture_output=True, check=True)
    assert done.stdout.decode() == f"{report}\n"


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("work_on", ["auto", "cpu"])
def test_diff_and_norm_of_any_view_in_memory(device, work_on, view):
    x, y = weights((1500, 701)), weights((1500, 701), "BF16")
    wide, other = (np.asarray(view(z)).astype(np.float64) for z in (x, y))
    (pair,) = tensorcheck.diff(view(to_torch(x, device)), view(y), device=work_on).tensors
    assert (pair.changed, pair.max_abs) == ((wide != other).sum(), abs(wide - other).max(initial=0))
    report = tensorcheck.norm(view(to_torch(y, device)), 1, device=work_on)
    assert (report.total, report.norms) == (pytest.approx(abs(other).sum()), {"tensor": report.total})


def test_norms_along_an_axis(device):
    x = weights((3, 50, 40_000))
    report = tensorcheck.norm({"x": to_torch(x, device)}, axis=1)
    np.testing.assert_allclose(report.norms["x"], np.linalg.norm(x.astype(np.float64), axis=1), rtol=1e-12)


def test_a_model_equals_its_own_save_although_that_has_a_tied_weight_once(device, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))
    model.to(device).save_pretrained(tmp_path)
    assert tensorcheck.diff(model, tmp_path).passed
    assert tensorcheck.diff(tmp_path, torch.nn.ModuleDict({"module": model})).passed
    assert tensorcheck.scan(model, like=tmp_path).passed
    assert tensorcheck.norm(model).total == pytest.approx(tensorcheck.norm(tmp_path).total)
    model.lm_head.weight.data[4, 5] += 1
    report = tensorcheck.diff(model, tmp_path, atol=0.5)
    assert (report.passed, report.tensors[0].name, report.tensors[0].index) == (
        False,
        "model.embed_tokens.weight",
        (4, 5),
    )
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    assert tensorcheck.diff(model, tmp_path).only_in_a == ("lm_head.weight",)


def test_an_optimizer_equals_its_own_save(tmp_path):
    _, adam = trained(is_named=True)
    torch.save(adam.state_dict(), tmp_path / "optimizer.pt")
    report = tensorcheck.diff(adam, tmp_path / "optimizer.pt")
    assert (report.passed, len(report.tensors)) == (True, 18)


def test_diff_takes_the_options_of_the_command():
    a, b = {"old.w": np.ones(4), "x": np.ones(1)}, {"new.w": np.ones(4) * 1.01, "x": "no array", "y": object()}
    options = {"rename": {"old": "new"}, "include": "*.w"}
    assert [tensorcheck.diff(a, b, max_rel_l2=most, **options).passed for most in (0.02, 0.005)] == [True, False]
    assert tensorcheck.diff(a, {"lr": 0.1}).verdict == "incomplete"


def test_kl_of_outputs_in_memory(device, tmp_path):
    x, y, mask = weights((2, 300, 5000)), weights((2, 300, 5000), "BF16") * 3, np.arange(600).reshape(2, 300) % 3
    np.save(tmp_path / "y.npy", y := y.astype(np.float32))
    exact = logits_kl(x, y)
    assert tensorcheck.kl(to_torch(x, device), tmp_path / "y.npy").total.mean == pytest.approx(exact.mean(), rel=1e-4)
    reference = {"logits": to_torch(x, device), "mask": torch.from_numpy(mask).to(device)}
    report = tensorcheck.kl(reference, to_torch(y, device), mask="mask", max_mean=0)
    assert (report.passed, report.total.mean) == (False, pytest.approx(exact[mask != 0].mean(), rel=1e-4))


def test_kl_of_the_weights_of_two_modules(device):
    model, _ = trained(device)
    assert tensorcheck.kl(model, copy.deepcopy(model), input="histogram", bins=16).total.max == 0


@pytest.mark.parametrize(
    ("function", "options", "error"),
    [
        ("diff", {"rtol": -1}, "rtol must be"),
        ("diff", {"atol": math.nan}, "atol must be"),
        ("kl", {"input": "odds"}, "input must be"),
        ("kl", {"bins": 8}, "bins goes only"),
        ("kl", {"mask": np.ones(2)}, "name of a tensor"),
        ("norm", {"p": 1, "squared": True}, "squared is for"),
    ],
)
def test_bad_options_are_refused(function, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        getattr(tensorcheck, function)(*[np.ones((2, 2))] * (1 if function == "norm" else 2), **options)


def test_no_training_library_is_imported():
    code = "import sys; from tensorcheck import *; Guard({'x': __import__('numpy').ones(2)}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tensorcheck.api.guard" in modules
    assert not {"torch", "transformers", "lightning", "pytorch_lightning"} & set(modules)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_an_array_equals_its_dense_copy_in_any_order_of_axes(axes):
    x = np.random.default_rng(0).standard_normal((37, 201, 99), np.float32).transpose(axes)
    for view in (x, x[::-1, 1:], x[:, ::2, ::-1]):
        assert tensorcheck.diff({"w": view}, {"w": view.copy()}).passed
