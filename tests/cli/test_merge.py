"""`diff --adapter`, on merges that PEFT makes."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.files import assert_refused, run, run_json

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LINEAR = ["q_proj", "down_proj"]


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=48, **SIZES))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, **SIZES))


@pytest.fixture
def merged(tmp_path):
    """Saves a base, an adapter, and the base with that merged in some times, and gives the command's arguments."""

    def arguments(times=1, dtype=torch.bfloat16, spread=0.02, make=llama, **options):
        torch.manual_seed(0)
        model = make().to(dtype)
        model.save_pretrained(tmp_path / "base")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": LINEAR} | options)
        tuned = peft.get_peft_model(copy.deepcopy(model), config)
        for parameter in tuned.parameters():
            parameter.data += spread * torch.randn_like(parameter) * parameter.requires_grad
        tuned.save_pretrained(tmp_path / "adapter")
        for _ in range(times):
            model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter").merge_and_unload()
        model.save_pretrained(tmp_path / "merged")
        return "diff", tmp_path / "base", tmp_path / "merged", "--adapter", tmp_path / "adapter"

    return arguments


def outcomes(report):
    return {merge["outcome"] for merge in report["merges"]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("times", "outcome"), [(1, "merged"), (0, "not merged"), (2, "merged twice")])
def test_a_merge_that_was_done_once_twice_or_not_at_all(merged, device, dtype, times, outcome):
    report = run_json(*merged(times, dtype), "--device", device, status=int(times != 1))
    assert (outcomes(report), len(report["merges"])) == ({outcome}, 4)
    assert [merge["factor"] for merge in report["merges"]] == pytest.approx([times] * 4, abs=0.01)
    assert [finding["rule"] for finding in report["findings"]] == ([] if times == 1 else ["wrong-merge"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 5}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"make": gpt2, "target_modules": ["c_attn", "c_proj"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_an_adapter(merged, options):
    assert outcomes(run_json(*merged(**options))) == {"merged"}
    assert outcomes(run_json(*merged(0, **options), status=1)) == {"not merged"}


def test_another_scale_and_another_base(merged, tmp_path):
    arguments, config = merged(), tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 4}))
    report = run_json(*arguments, status=1)
    assert (outcomes(report), "moved by 3 times" in report["findings"][0]["message"]) == ({"wrong"}, True)
    arguments = merged()
    path = tmp_path / "merged/model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors["model.norm.weight"][3] *= 1.01
    save_file(tensors, path)
    assert [finding["rule"] for finding in run_json(*arguments, status=1)["findings"]] == ["values-differ"]


@pytest.mark.parametrize(("spread", "findings"), [(0.02, []), (2e-5, ["merge-lost"])])
def test_how_much_the_rounding_lost(merged, tmp_path, spread, findings):
    report = run_json(*(arguments := merged(spread=spread)))
    base, result = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    adapter, errors, changes = load_file(tmp_path / "adapter/adapter_model.safetensors"), 0, 0
    for name in (merge["name"] for merge in report["merges"]):
        a, b = (adapter[f"base_model.model.{name[:-7]}.lora_{half}.weight"].double() for half in "AB")
        errors += (result[name].double() - base[name].double() - 3 * b @ a).square().sum().item()
        changes += (3 * b @ a).square().sum().item()
    assert report["lost"] == pytest.approx((errors / changes) ** 0.5, rel=1e-3)
    assert [finding["rule"] for finding in report["findings"]] == findings
    assert "4 of 4 targets merged rightly   rounding lost" in run(*arguments).stdout
    assert "Merges" in run(*arguments, "--format", "html").stdout


def test_a_merge_that_was_saved_in_another_dtype(merged, tmp_path):
    arguments = merged(dtype=torch.float32)
    path = tmp_path / "merged/model.safetensors"
    save_file({name: x.half() for name, x in load_file(path).items()}, path)
    assert outcomes(run_json(*arguments)) == {"merged"}


def test_what_is_no_adapter_of_this_base(merged, tmp_path):
    command, base, result, option, adapter = merged()
    assert_refused(run(command, base, result, option, base), "no lora_A or lora_B")
    gpt2().save_pretrained(tmp_path / "other")
    assert_refused(run(command, tmp_path / "other", result, option, adapter), "is it the right base?")
    (adapter / "adapter_config.json").unlink()
    assert_refused(run(command, base, result, option, adapter), "gives the adapter's scale")
