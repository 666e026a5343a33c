"""Finds what describes a checkpoint: the documents of its folder, or a GGUF file's metadata."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import Shelf
from tensorcheck.checkpoints.group import Role
from tensorcheck.checkpoints.names import saves
from tensorcheck.formats.registry import GGUF, ONNX, PADDLE
from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.documents import Documents

GGUF_KEYS = {  # each with the key of a config that means the same
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "num_experts",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
NUMBER = regex(r"[0-9]{1,12}")


def describe(checkpoint: Checkpoint) -> tuple[Documents, list[Finding]]:
    """Gives the documents with their faults, and adds to the checkpoint's gaps those that cannot be read."""
    group, documents = checkpoint.group, Documents()
    if not group or not checkpoint.files or not checkpoint.is_whole or group.role not in (Role.WEIGHTS, Role.COPY):
        return documents, []
    (folder, stem), first = group.place, checkpoint.files[0]
    if first.format is GGUF:
        return Documents(_of_gguf(first.header.metadata), "the metadata"), []
    shelf = Shelf(group.storage, folder)
    if saves.DESCRIBED_AS_AN_ADAPTER.fullmatch(stem):
        documents.adapter_config = shelf.json(saves.ADAPTER_CONFIG)
    elif saves.DESCRIBED_BY_CONFIG.fullmatch(stem):
        documents.config = shelf.json(saves.CONFIG)
        documents.declares_quantisation = bool(checkpoint.folding.weights) and any(map(shelf.has, saves.QUANTISATION))
    else:
        return documents, []
    if documents.config and first.format in (ONNX, PADDLE):
        reason = f"whether it fits {saves.CONFIG}: an exported graph has names of its own"
        shelf.gaps.append(NotChecked(path=checkpoint.path, reason=reason, blocking=False))
        documents.config = {}
    if documents.config or documents.adapter_config or (not first.version.is_remote and _has_json(shelf)):
        documents.tokens = shelf.tokens()
        shelf.check_the_rest()
    checkpoint.not_checked += shelf.gaps
    return documents, shelf.findings if group.role is Role.WEIGHTS else []


def _has_json(shelf: Shelf) -> bool:
    """A store may have 100,000 folders with nothing but weights, and each would cost a dozen calls."""
    try:
        return any(name.endswith(".json") for name in os.listdir(shelf.folder or os.curdir))
    except OSError:
        return True


def _of_gguf(metadata: Mapping[str, str]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture", "")
    if metadata.get("general.type", "model") != "model":  # an adapter, a projector or an importance matrix
        return {}
    stated = ((key, metadata.get(f"{architecture}.{own}", "")) for own, key in GGUF_KEYS.items())
    config: dict[str, Any] = {key: int(text) for key, text in stated if NUMBER.fullmatch(text)}
    if architecture == "qwen":  # which states twice the width that it has
        config.pop("intermediate_size", None)
    if tokens := re.fullmatch(r"\[([0-9,]+) items\]", metadata.get("tokenizer.ggml.tokens", "")):
        config.setdefault("vocab_size", int(tokens[1].replace(",", "")))
    return config
