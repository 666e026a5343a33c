"""Holds a Keras model's weights to the layers that its config lists."""

import re
from collections import Counter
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
    stored = Counter(kind.replace("_", "") for kind, _ in groups)
    for kind, count in Counter(str(layer.get("class_name")) for layer in layers if isinstance(layer, dict)).items():
        if re.fullmatch(ALWAYS_WEIGHTED, kind) and stored[kind.lower()] != count:
            problem = f"config.json has {counted(count, f'{kind} layer')}, but the weights have {stored[kind.lower()]}"
            yield CONFIG_MISMATCH.finding(problem, path)
