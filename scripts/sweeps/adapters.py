"""Has PEFT merge an adapter with each option of LoraConfig and with each other method, and checks the merges.

python scripts/sweeps/adapters.py [CASE...]
"""

import copy
import dataclasses
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import peft
import torch
import transformers
from peft.tuners import lora
from safetensors.torch import load_file, save_file

import tensorcheck

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
MOE = {"intermediate_size": 48, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "llama": {"intermediate_size": 48, "attention_bias": True},
    "tied llama": {"intermediate_size": 48, "tie_word_embeddings": True},
    "gpt2": {"n_positions": 8},
    "gpt_bigcode": {"n_positions": 8},
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": MOE | {"num_local_experts": 4, "intermediate_size": 32},
}
TABLES, EXPERTS = ["embed_tokens", "lm_head"], ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
STARTS = False, "gaussian", "eva", "olora", "pissa", "pissa_niter_4", "orthogonal", "mica", "nora"
OPTIONS = {
    "plain": {},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "lora_dropout": 0.1},
    "patterns": {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 5}},
    "some layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "DoRA on tables": {"use_dora": True, "target_modules": TABLES},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj"]},
    "tables": {"target_modules": TABLES},
    "saved modules": {"modules_to_save": [*TABLES, "norm"]},
    "trained tokens": {"trainable_token_indices": [3, 4]},
    "trained tokens by layer": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}},
    "added tokens, saved": {"added": 2, "modules_to_save": TABLES},
    "added tokens, trained": {"added": 2, "trainable_token_indices": [96, 97]},
    "added tokens, adapted": {"added": 2, "target_modules": TABLES},
    "repeated layers": {"layer_replication": [[0, 2], [1, 2]]},
    "tied head": {"model": "tied llama", "target_modules": ["q_proj", "lm_head"]},
    "tied embedding": {"model": "tied llama", "target_modules": ["embed_tokens"]},
    "tied tables": {"model": "tied llama", "target_modules": TABLES},
    "tied tables, kept tied": {"model": "tied llama", "target_modules": TABLES, "ensure_weight_tying": True},
    "tied head, saved": {"model": "tied llama", "modules_to_save": ["lm_head"]},
    "tied, saved, kept tied": {"model": "tied llama", "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied, trained tokens": {"model": "tied llama", "trainable_token_indices": [3, 4]},
    "Conv1D": {"model": "gpt2", "target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True},
    "Conv1D and the head": {"model": "gpt2", "target_modules": ["c_proj", "lm_head"]},
    "Conv1D's names": {"model": "gpt_bigcode", "target_modules": ["c_attn", "c_proj"]},
    "aLoRA": {"alora_invocation_tokens": [3]},
    "VeLoRA": {"velora_config": lora.config.VeloraConfig()},
    "KaSA": {"kasa_config": lora.config.KasaConfig()},
    "MonteCLoRA": {"monteclora_config": lora.config.MontecloraConfig()},
    "BD-LoRA": {"use_bdlora": lora.config.BdLoraConfig(["q_proj"], ["down_proj"], nblocks=2)},
    "LoftQ": {"init_lora_weights": "loftq", "loftq_config": peft.LoftQConfig()},
    **{f"start {start}": {"init_lora_weights": start} for start in STARTS},
    **{
        f"experts of {model}": {"model": model, "target_modules": [], "target_parameters": EXPERTS}
        for model in ("mixtral", "qwen3_moe", "gpt_oss")
    },
}
RIGHT, NOT_JUDGED, NOT_MERGED = "judged rightly", "not judged", "PEFT did not merge it"


def cases():
    for name, options in OPTIONS.items():
        yield name, peft.LoraConfig, {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]} | options
    for method, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items():
        own = {"target_modules": ["q_proj"], "feedforward_modules": [], "total_step": 1, "n_frequency": 9}
        own |= {"block_size": 4, "vector_length": 4}
        fields = {field.name for field in dataclasses.fields(kind)}
        if kind is not peft.LoraConfig:
            yield method.value, kind, {key: value for key, value in own.items() if key in fields}


def write(folder: Path, kind, model="llama", added=0, **options) -> None:
    """Saves a base, an adapter that has been trained a little, and PEFT's merge of what was saved."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model.removeprefix("tied "), **SIZES, **MODELS[model])
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    base.save_pretrained(folder / "base")
    if added:
        base.resize_token_embeddings(SIZES["vocab_size"] + added, mean_resizing=False)
    base.save_pretrained(folder / "resized")
    tuned = peft.get_peft_model(copy.deepcopy(base), kind(task_type="CAUSAL_LM", **options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(folder / "adapter")
    peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload().save_pretrained(folder / "merged")


def spoiled(folder: Path):
    """Gives the base, and then merges in each of which one changed tensor has only half of its change, or none."""
    yield folder / "base"
    base, merged = (load_file(folder / name / "model.safetensors") for name in ("base", "merged"))
    copy = shutil.copytree(folder / "merged", folder / "spoiled")
    for name in (name for name in merged if name in base and not merged[name][: len(base[name])].equal(base[name])):
        for share in 0, 0.5:
            values, rows = merged[name].clone(), len(base[name])
            values[:rows] = base[name] + share * (values[:rows] - base[name])
            save_file(merged | {name: values}, copy / "model.safetensors")
            yield copy


def outcome(folder: Path) -> str:
    def check(merged):
        return tensorcheck.diff(folder / "base", merged, adapter=folder / "adapter")

    report = check(folder / "merged")
    scan = tensorcheck.scan(folder / "adapter", base=folder / "resized")
    if errors := [finding for finding in (*report.findings, *scan.findings) if finding.severity == "error"]:
        return f"WRONG, a false alarm: {errors[0].problem}"
    if any(check(merged).verdict == "pass" for merged in spoiled(folder)):
        return "WRONG, a false pass"
    return RIGHT if report.verdict == "pass" else NOT_JUDGED


def main(top: Path) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names = defaultdict(list)
    for name, kind, options in (case for case in cases() if case[0] in (sys.argv[1:] or case)):
        try:
            write(top / name, kind, **options)
        except Exception:
            names[NOT_MERGED].append(name)
        else:
            names[outcome(top / name)].append(name)
    for result, own in names.items():
        print(f"peft {peft.__version__}, {len(own)}: {result}", *(own if result != RIGHT else ()), sep="; ")
    sys.exit(not names.keys() <= {RIGHT, NOT_JUDGED, NOT_MERGED})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
