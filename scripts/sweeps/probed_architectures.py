"""Probes a tiny model of each of transformers' architectures, whole and damaged, beside the library's own loader.

python scripts/sweeps/probed_architectures.py [TYPE...]
"""

import re
import resource
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

import tensorcheck
from tensorcheck.commands.probe.documents import offline_and_quiet

HEADS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"
MOST_WEIGHTS = 50_000_000
MOST_MEMORY = 10 << 30  # as some architectures make huge buffers or activations, however small their weights
WIDTH = r"(encoder_|decoder_)?(hidden_size|embed_dim)|d_model|n_embd|dim|emb_dim|word_embed_proj_dim"
HEAD_COUNT = r"(num_|n_|encoder_|decoder_)(attention_|key_value_|kv_)?heads?"
SHALLOW = {  # the largest sizes, by the pattern of their keys
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|lora_rank)|d_ff|n_inner|d_inner|hidden_dim": 32,
    r"(num_|n_)(local_|routed_)?experts": 8,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
}
NARROW = SHALLOW | {
    WIDTH: 64,
    "embedding_size": 32,
    HEAD_COUNT: 4,
    r"(qk_[nr]ope_|v_)?head_dim|d_kv|d_head|rotary_dim": 16,
}
ONE_HEAD = SHALLOW | {WIDTH: 128, HEAD_COUNT: 1}  # for those whose rope needs a head of 128


def shrunk(section: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    layers, small = section.get("num_hidden_layers"), {}
    for key, value in section.items():
        if isinstance(value, dict):
            value = shrunk(value, sizes)
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            value = value[:1] + value[-1:]
        elif type(value) is int:
            value = min([value, *(size for pattern, size in sizes.items() if re.fullmatch(pattern, key))])
        if key != "qk_head_dim":  # which is a sum of two others
            small[key] = value
    return small


def tiny(kind: str) -> Any:
    """Gives the first of three sizes that runs, or else one that can be built, or else None."""
    built = None
    for sizes in (NARROW, ONE_HEAD, SHALLOW):
        with suppress(Exception):
            model = build(kind, sizes)
            if runs_by_itself(model):
                return model
            built = built or model
    return built


def build(kind: str, sizes: dict[str, int]) -> Any:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    names = next(table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table)
    architecture = getattr(transformers, names if isinstance(names, str) else names[0])
    config = architecture.config_class.from_dict(shrunk(architecture.config_class().to_dict(), sizes))
    with torch.device("meta"):
        if architecture(config).num_parameters() > MOST_WEIGHTS:
            raise MemoryError
    torch.manual_seed(0)
    model = architecture(config).eval()
    for x in model.state_dict().values():
        if x.ndim > 1 and x.is_floating_point() and not x.any():  # as codebooks are before they are trained
            x.normal_(std=0.02)
    return model


def runs_by_itself(model: Any) -> bool:
    """Whether it takes the library's own dummy inputs, or a picture of the stated size."""
    size = getattr(model.config, "image_size", 224)
    picture = torch.randn(
        1, getattr(model.config, "num_channels", 3), *(size if isinstance(size, list) else [size] * 2)
    )
    for inputs in (lambda: model.dummy_inputs, lambda: {"pixel_values": picture}):
        with suppress(Exception), torch.no_grad():
            model(**inputs())
            return True
    return False


def the_loader_fails(model: Any, folder: Path) -> bool:
    try:
        return bool(type(model).from_pretrained(folder, output_loading_info=True)[1]["missing_keys"])
    except (RuntimeError, ValueError):
        return True


def outcome(model: Any, folder: Path, kind: str) -> tuple[str, str]:
    model.save_pretrained(folder)
    report = tensorcheck.probe(folder)
    errors = [finding for finding in report.findings if finding.severity != "note"]
    if any(error.rule == "load-mismatch" and error.severity == "error" for error in errors) != the_loader_fails(
        model, folder
    ):
        return "disagrees with the loader, whole", str(errors)
    if errors:
        return "alarm", f"{errors[0].rule}: {errors[0].tensor}: {errors[0].problem}"
    if not report.passed:
        return "not probed", next(gap.reason for gap in report.not_checked if gap.blocking)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    name = Random(kind).choice([name for name, x in tensors.items() if x.ndim > 1 and "pooler" not in name])
    lost = tensors.pop(name)
    save_file(tensors | Random(kind).choice([{}, {name: torch.cat([lost, lost])}]), folder / "model.safetensors")
    fails = any(f.rule == "load-mismatch" and f.severity == "error" for f in tensorcheck.probe(folder).findings)
    return ("probed", "") if fails == the_loader_fails(model, folder) else ("disagrees with the loader, damaged", name)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    counts: Counter[tuple[str, str]] = Counter()
    for kind in sys.argv[1:] or transformers.CONFIG_MAPPING:
        with offline_and_quiet(), tempfile.TemporaryDirectory() as scratch:
            if (model := tiny(kind)) is None:
                counts["cannot be built tiny", ""] += 1
                continue
            group = "runs by itself" if runs_by_itself(model) else "needs other inputs"
            result, remark = outcome(model, Path(scratch), kind)
        counts[group, result] += 1
        if result != "probed":
            print(f"{kind} ({group}): {result}: {remark[:220]}", flush=True)
    for (group, result), count in sorted(counts.items()):
        print(f"{count:4} {group}: {result}")
