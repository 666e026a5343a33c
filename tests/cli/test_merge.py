"""`diff --adapter`, on merges that PEFT makes."""

import copy
import json
import re

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tensorcheck
from scripts.sweeps import adapters as sweep
from tests.files import assert_refused, gaps, run, run_json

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
    assert (outcomes(report), "merged at 3 times the adapter's strength" in report["findings"][0]["message"]) == (
        {"wrong"},
        True,
    )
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
    assert_refused(run(command, tmp_path / "other", result, option, adapter), "is it the right base")
    (adapter / "adapter_config.json").unlink()
    assert_refused(run(command, base, result, option, adapter), "gives the adapter's scale")


CASES = {name: case for name, *case in sweep.cases()}
NOT_JUDGED = "DoRA on tables", "KaSA", "BD-LoRA", "start olora", "start pissa", "ADALORA", "IA3"
JUDGED = [name for name in sweep.OPTIONS if re.search("bias|tokens|tied|Conv1D|experts", name)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*JUDGED, *NOT_JUDGED])
def test_the_merge_of_peft_never_fails_and_a_partial_one_never_passes(tmp_path, name):
    kind, options = CASES[name]
    sweep.write(tmp_path, kind, **options)
    assert sweep.outcome(tmp_path) == (sweep.RIGHT if name in JUDGED else sweep.NOT_JUDGED)


@pytest.mark.filterwarnings("ignore")
def test_added_tokens_that_were_trained_must_be_merged_too(tmp_path):
    sweep.write(tmp_path, peft.LoraConfig, added=2, target_modules=["q_proj"], trainable_token_indices=[97])
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    save_file({key: x.clone() for key, x in tensors.items() if "lora_" in key or "delta" in key}, path)
    arguments = "diff", tmp_path / "base", tmp_path / "merged", "--adapter", tmp_path / "adapter"
    assert any("2 added rows" in gap["reason"] for gap in run_json(*arguments)["not_checked"])
    path = tmp_path / "merged/model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    tensors["model.embed_tokens.weight"][97] = 0
    save_file(tensors, path)
    assert run(*arguments).returncode == 1


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_was_saved_with_a_larger_embedding_needs_such_a_base(tmp_path):
    sweep.write(tmp_path, peft.LoraConfig, added=2, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    (finding,) = tensorcheck.scan(tmp_path / "adapter", base=tmp_path / "base").findings
    assert (finding.rule, "[98, 32]" in finding.problem) == ("broken-adapter", True)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter"
        )


def test_an_adapter_may_repeat_the_layers_of_its_base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], layer_replication=[[0, 2], [1, 2]], init_lora_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(tmp_path / "adapter")
    assert tensorcheck.scan(tmp_path / "adapter", base=tmp_path / "base").passed


@pytest.mark.parametrize("novelty", ["setting", "tensor"])
def test_what_is_new_in_an_adapter_is_named(merged, tmp_path, novelty):
    _, base, result, _, adapter = merged()
    if novelty == "setting":
        config = adapter / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_twist": 2}))
    else:
        path = adapter / "adapter_model.safetensors"
        tensors = {name: x.clone() for name, x in load_file(path).items()}
        save_file(tensors | {next(iter(tensors)).replace("lora_A", "lora_twist"): torch.ones(4)}, path)
    report = tensorcheck.diff(base, result, adapter=adapter)
    assert (report.verdict, report.findings, "lora_twist" in gaps(report)[0]) == ("incomplete", (), True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", ["diffusers", "diffusers, with its config", "kohya"])
def test_the_names_of_diffusers_and_kohya(tmp_path, names):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=16, **blocks)
    unet.save_pretrained(tmp_path / "base")
    alpha, targets = 4 if names == "diffusers" else 2, ["to_k", "to_out.0", "conv1"]
    unet.add_adapter(config := peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=targets, init_lora_weights=False))
    stated = {"unet_lora_adapter_metadata": config.to_dict()} if "config" in names else {}
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path / "lora", peft.get_peft_model_state_dict(unet), **stated
    )
    if names == "kohya":
        state = load_file(path := tmp_path / "lora/pytorch_lora_weights.safetensors")
        kohya = diffusers.utils.convert_state_dict_to_kohya(state, diffusers.utils.state_dict_utils.StateDictType.PEFT)
        save_file({key: torch.tensor(2.0) if key.endswith("alpha") else x.clone() for key, x in kohya.items()}, path)
    for strength in 1, 0.5:
        fused = copy.deepcopy(unet)
        fused.fuse_lora(strength)
        fused.unload_lora()
        fused.save_pretrained(tmp_path / "merged")
        report = tensorcheck.diff(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
        assert report.verdict == ("pass" if strength == 1 else "fail")
    assert "merged at 0.5 times the adapter's strength" in report.findings[0].problem


def test_the_words_for_a_change_that_rounding_has_lost(merged):
    text = run(*merged(spread=1e-13)).stdout
    assert "rounding lost all of the change" in text
    assert not re.search(r"-0\.0|\d{3}\.\d+%", text)
