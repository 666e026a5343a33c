"""Has llama.cpp convert a tiny model of every architecture without loss, and compares each with its source.

python scripts/sweeps/conversions.py LLAMA_CPP [--keep FOLDER] [ARCHITECTURE...]
"""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from random import Random

SIZES = {  # by the ends of keys; the first that fits is taken
    "vocab_size(_per_layer_input)?|vocab_size_padded": 128,
    "hidden_size_per_layer_input|laurel_rank|lora_rank|low_rank_dim|time_step_rank|dt_rank|o_lora_rank": 16,
    "mamba_n_heads|mamba_num_heads": 8,
    "mamba_d_ssm": 128,
    "qk_rope_head_dim": 8,
    "qk_head_dim": 24,
    "head_dim|head_size|d_head|d_kv|kv_channels|state_size|d_state": 16,
    "(key_value|kv|key)_heads|kv_n_heads": 2,
    "linear_num_value_heads": 6,
    "heads?": 4,
    "experts_per_tok(en)?|top_?k(_experts)?|moe_k": 2,
    "n_groups?|topk_group|num_expert_group": 1,
    "(local|routed|num|zero)_experts|expert_num": 4,
    "(moe|expert)_(intermediate|ffn_hidden)_size": 32,
    "intermediate_size(_mlp)?|ffn_dim|d_ff|ffn_hidden_size|n_inner|hidden_dim": 96,
    "hidden_size|d_model|n_embd|dim|embed_dim|embedding_size|latent_size": 64,
    "max_position_embeddings|n_positions": 128,
}
UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"  # and needed
CHANGES = {  # with which a default config builds, or is like the published ones
    "bamba": {"attn_layer_indices": [1]},
    "bitnet": {"tie_word_embeddings": True},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "ernie4_5_moe": {"intermediate_size": 128},
    "falcon": {"new_decoder_architecture": True, "ffn_hidden_size": 256},
    "falcon_h1": {"key_multiplier": 0.39, "attention_in_multiplier": 1.1, "ssm_multipliers": [0.3, 0.2, 0.1, 0.5, 0.7]},
    "glm": {"rms_norm_eps": 1e-5},  # which the converter writes, whatever the config has
    "glm4v_text": {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    "granitemoeshared": {"shared_intermediate_size": 32},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "t5": {"decoder_start_token_id": 0},
}
# The converter looks for these, which published configs have and transformers no longer writes.
OLDER_KEYS = {"n_ctx": 128, "rotary_pct": 1.0, "rotary_dim": 8, "n_shared_experts": 1, "num_attention_groups": 2}
OLDER_KEYS |= dict.fromkeys(("head_dim", "global_head_dim", "swa_head_dim"), 16)
MAX_VALUES = 60_000_000
WHOLE, IN_PART, NOT_CONVERTED = "compared whole", "not compared, or in part", "the converter did not take it"


def shrunk(config):
    """Keeps the layers, whose kinds follow patterns, and makes all else small."""
    small = {}
    for key, value in config.items():
        size = next((size for ending, size in SIZES.items() if re.search(rf"(\A|_)({ending})\Z", key)), None)
        if isinstance(value, dict):
            value = shrunk(value)
        elif key.endswith("token_id") and value is not None:
            value = 1
        elif (size and type(value) is int and value > 1) or (key in UNSET and value is None):
            value = size or 1
        elif size and isinstance(value, list) and all(type(item) is int for item in value):
            value = [size] * len(value)
        small[key] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "expand" in small and "state_size" in small:  # Mamba's inner width is twice its outer one
        small |= {"num_heads": 8} if "num_heads" in small else {"intermediate_size": 128}
    return small | CHANGES.get(small.get("model_type"), {})


def save_model(kind, folder: Path) -> None:
    """Its tokenizer has fewer tokens than its embedding has rows, as is usual."""
    import tokenizers
    import torch
    import transformers

    settings = shrunk(json.loads(kind.config_class().to_json_string(use_diff=False)))
    config = kind.config_class.from_dict(kind.config_class._decode_special_floats(settings))
    with torch.device("meta"):
        assert kind(config).num_parameters() < MAX_VALUES, "it is not small"
    model = kind(config)
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0.1, 0.3)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"t{number}": number for number in range(120)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def convert(llama_cpp: Path, top: Path, names: list[str]) -> None:
    """The converter brings a gguf package of its own, so this runs in another process than the comparisons."""
    sys.path[:0] = str(llama_cpp), str(llama_cpp / "gguf-py")
    import conversion.base
    import gguf
    import transformers

    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "default"  # it knows tokenizers by their hashes
    logging.disable()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    for name in names or sorted(set(conversion.TEXT_MODEL_MAP) & set(dir(transformers))):
        folder = top / name
        if folder.exists():
            continue
        folder.mkdir(parents=True)
        try:
            save_model(getattr(transformers, name), folder / "original")
            kind = conversion.get_model_class(name)
            kind.no_mtp = kind.supports_mtp_export  # since transformers saves no prediction layers
            converter = kind(folder / "original", gguf.LlamaFileType.ALL_F32, folder / "model.gguf")
            converter.hparams |= {key: value for key, value in OLDER_KEYS.items() if key not in converter.hparams}
            converter.set_vocab = lambda: None
            converter.write()
            assert gguf.GGUFReader(folder / "model.gguf").tensors, "it wrote no tensors"
        except Exception:
            (folder / "refused.txt").write_text(traceback.format_exc())


def with_a_swap(model: Path, copy: Path) -> Path:
    """Exchanges the values of two tensors of one shape."""
    import gguf

    alike = defaultdict(list)
    for tensor in gguf.GGUFReader(shutil.copyfile(model, copy), "r+").tensors:
        alike[tensor.data.shape, tensor.data.dtype].append(tensor.data)
    random = Random(model.parent.name)
    x, y = random.sample(random.choice([own for own in alike.values() if len(own) > 2]), 2)
    x[...], y[...] = y.copy(), x.copy()
    return copy


def outcome(folder: Path) -> tuple[str, str]:
    import tensorcheck

    if (folder / "refused.txt").exists():
        return NOT_CONVERTED, ""
    original, model = folder / "original", folder / "model.gguf"
    diff, scan = tensorcheck.diff(original, model), tensorcheck.scan(model, like=original, header_only=True)
    findings = (finding for finding in (*diff.findings, *scan.findings) if "has no tokenizer" not in finding.problem)
    if alarms := [finding for finding in findings if finding.severity != "note"]:
        return "WRONG, a false alarm", alarms[0].problem
    if diff.verdict != "pass":
        return IN_PART, next(gap.reason for gap in diff.not_checked if gap.blocking)
    if tensorcheck.diff(original, with_a_swap(model, folder / "swapped.gguf")).verdict != "fail":
        return "WRONG, a swap is missed", ""
    return WHOLE, ""


def main(top: Path, names: list[str]) -> None:
    results = defaultdict(list)
    for folder in (top / name for name in names) if names else sorted(top.iterdir()):
        result, cause = outcome(folder)
        results[result].append(folder.name)
        if cause:
            print(f"{folder.name}: {result}: {cause}", flush=True)
    for result, own in results.items():
        print(f"{len(own)}: {result}", *(own if result != WHOLE else ()), sep="; ")
    sys.exit(not results.keys() <= {WHOLE, IN_PART, NOT_CONVERTED})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("names", nargs="*", help="classes of transformers; by default all that the converter knows")
    parser.add_argument("--keep", type=Path, help="a folder in which the models are kept for the next run")
    parser.add_argument("--only-convert", action="store_true", help="with --keep, compare nothing")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        top = arguments.keep or Path(scratch)
        if arguments.only_convert:
            convert(arguments.llama_cpp, top, arguments.names)
        else:
            subprocess.run(
                [sys.executable, *sys.argv, "--keep", top, "--only-convert"],
                check=True,
                env=os.environ | {"TQDM_DISABLE": "1"},
            )
            main(top, arguments.names)
