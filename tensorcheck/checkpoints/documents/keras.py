"""Holds a Keras model's weights to the layers that its config lists."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorcheck.records import Finding
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH
from tensorcheck.words import counted

ALWAYS_WEIGHTED = r"Dense|\w*Conv\dD\w*|Embedding|LSTM|GRU|BatchNormalization|MultiHeadAttention"
GROUP = r"layers\.(\w+?)(_\d+)?\."  # which is named for its class, and numbered


def layer_findings(config: Mapping[str, Any], names: Collection[str], path: str | None) -> Iterator[Finding]:
    """Only a Sequential or a Functional model lists its layers."""
    groups = {found.groups() for name in names if (found := re.match(GROUP, name))}
    layers = config["config"].get("layers") if isinstance(config["config"], dict) else None
    if not groups or config["class_name"] not in ("Sequential", "Functional") or not isinstance(layers, list):
        return
    stored, text = Counter(kind.replace("_", "") for kind, _ in groups), json.dumps(config)
    names_by_kind = defaultdict(list)
    for layer in layers:
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict):
            names_by_kind[str(layer.get("class_name"))].append(json.dumps(layer["config"].get("name")))
    uses = Counter(re.findall(r'"name": ("[^"]*")', text))
    for kind, own in names_by_kind.items():
        is_shared = any(uses[name] > 1 for name in own)  # with an inner model, in whose group it may be stored
        if re.fullmatch(ALWAYS_WEIGHTED, kind) and not is_shared and stored[kind.lower()] != (count := len(own)):
            problem = f"config.json has {counted(count, f'{kind} layer')}, but the weights have {stored[kind.lower()]}"
            yield CONFIG_MISMATCH.finding(problem, path)
