"""A real run of transformers' `Trainer`, whose training state is a part of each save."""

import shutil

import pytest
import torch
import transformers

import tensorcheck
from tests.files import run, run_json, weights
from tests.saves import flattened, flip, tensors_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (32, 8))]
    arguments = transformers.TrainingArguments(folder, max_steps=6, save_steps=2, report_to=[], use_cpu=True)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def spoil_the_optimizer(save, shape):
    state = torch.load(save / "optimizer.pt")
    number = max(number for number, moments in state["state"].items() if moments["exp_avg"].shape == shape)
    state["state"][number]["exp_avg_sq"][3, 4] = torch.nan
    torch.save(state, save / "optimizer.pt")
    return f"state.{number}.exp_avg_sq"


def test_it_passes_with_nothing_left_out(trained):
    report = tensorcheck.scan(trained, strict=True)
    assert ([save.verdict for save in report.checkpoints], report.findings, report.not_checked) == (
        ["pass"] * 3,
        (),
        (),
    )
    assert flattened(torch.load(trained / "checkpoint-2/optimizer.pt")).keys() < tensors_of(report).keys()
    assert "in 5 files" in run("scan", trained).stdout


def test_a_nan_in_the_optimizer_names_its_parameter_and_is_not_the_last_good_save(copy):
    name = spoil_the_optimizer(copy / "checkpoint-6", (32, 48))
    (finding,) = tensorcheck.scan(copy).findings
    assert (finding.rule, finding.tensor, finding.index) == ("nan", name, (3, 4))
    assert "the optimizer's state for model.layers.1.mlp.down_proj.weight, if it was" in finding.problem
    report = run_json("timeline", copy, status=1)
    assert (report["last_good"], report["first_bad"]) == (str(copy / "checkpoint-4"), str(copy / "checkpoint-6"))


def test_an_optimizer_that_was_told_the_names(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(9)))
    adam = torch.optim.Adam(model.named_parameters())
    model(torch.from_numpy(weights((2, 5)))).sum().backward()
    adam.step()
    adam.state[model[7].bias]["exp_avg"][0] = torch.inf
    torch.save(adam.state_dict(), tmp_path / "optimizer.pt")
    assert tensorcheck.scan(tmp_path / "optimizer.pt").findings[0].problem.endswith("state for 7.bias")


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"])
def test_damage_in_any_file_fails_its_save(copy, file):
    flip(copy / "checkpoint-4" / file, 200)
    assert [save.verdict for save in tensorcheck.scan(copy).checkpoints] == ["pass", "fail", "pass"]


@pytest.mark.parametrize("command", ["scan", "timeline"])
@pytest.mark.parametrize("glob", ["optimizer.pt", "*.pt", "checkpoint-6/opt*"])
def test_skipped_files_are_listed(copy, command, glob):
    spoil_the_optimizer(copy / "checkpoint-6", (32, 48))
    report = run_json(command, copy, "--skip-files", glob)
    skipped = {gap["path"] for gap in report["not_checked"] if "--skip-files" in gap["reason"]}
    assert str(copy / "checkpoint-6/optimizer.pt") in skipped


def test_the_other_commands_take_the_weights_alone(trained):
    report = run_json("diff", trained / "checkpoint-2", trained / "checkpoint-4", "--atol", 1)
    assert (len(report["tensors"]), report["findings"]) == (21, [])


def test_a_step_with_only_an_optimizer_is_not_good(trained, tmp_path):
    for step in 50, 100, 200:
        shutil.copy(trained / "checkpoint-2/optimizer.pt", tmp_path / f"optimizer_{step}.pt")
        torch.save({"w": torch.ones(2)}, tmp_path / f"model_{min(step, 100)}.pt")
    assert run_json("timeline", tmp_path, status=1)["last_good"] == str(tmp_path / "model_100.pt")
