"""GGUF's names for a model's tensors, from the map of the gguf package."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable
from functools import cache

LAYER = re.compile(r"(?:\A|(?<=\.))([0-9]{1,6})(?=\.)")
ENDING = re.compile(r"(\.(weight|bias|scale))?\Z")
# Qwen numbers its prediction layers apart, and has names of its own for what lies around them.
PREDICTION = re.compile(r"(?:model\.)?mtp\.(?:layers\.([0-9]{1,6})\.)?")
AROUND_PREDICTION = {
    "fc.weight": "eh_proj.weight",
    "pre_fc_norm_embedding.weight": "enorm.weight",
    "pre_fc_norm_hidden.weight": "hnorm.weight",
    "norm.weight": "shared_head.norm.weight",
}


def layer_of(name: str) -> int | None:
    found = LAYER.search(name)
    return int(found[1]) if found else None


def pattern_of(name: str) -> str:
    """Gives what a name is in every layer, without its ending: `blk.{bid}.attn_q`."""
    return LAYER.sub("{bid}", ENDING.sub("", name, count=1), count=1)


def kind_of(name: str) -> str:
    return pattern_of(name).rpartition("{bid}.")[2]


def after_the_layers(name: str, layers: int) -> str:
    """Gives a prediction layer's tensor the name that it would have in a layer after the others."""
    if not (found := PREDICTION.match(name)):
        return name
    rest = name[found.end() :]
    return f"model.layers.{layers + int(found[1] or 0)}.{rest if found[1] else AROUND_PREDICTION.get(rest, rest)}"


def translated(names: Collection[str], present: Container[str]) -> dict[str, str]:
    """Leaves out the names that the map lacks. `present` are the patterns of which the file has a tensor.

    The map may have several translations, for different architectures. One is chosen that the file has, and that no
    other name needs.
    """
    options = {pattern: _options(pattern) for pattern in map(pattern_of, names)}
    options = {pattern: [x for x in own if x in present] or own[:1] for pattern, own in options.items() if own}
    needed = {own[0] for own in options.values() if len(own) == 1}
    chosen = {pattern: next((x for x in own if x not in needed), own[0]) for pattern, own in options.items()}
    found = ((name, chosen.get(pattern_of(name))) for name in names)
    return {name: own.format(bid=layer_of(name)) + ENDING.findall(name)[0][0] for name, own in found if own}


def _options(pattern: str) -> list[str]:
    """Lists GGUF's names for a pattern, trying each usual prefix since the map knows only one."""
    if pattern.startswith("blk.") or pattern == "output_norm":
        return [pattern]
    rest = pattern.partition(".")[2]
    spellings: Iterable[str] = (
        pattern,
        f"model.{pattern}",
        f"transformer.{pattern}",
        rest,
        f"model.{rest}",
        f"backbone.{rest}",
    )
    return list(dict.fromkeys(own for spelling in spellings for own in _map().get(spelling, ())))


@cache
def _map() -> dict[str, list[str]]:
    """Gives the translations of each name in the gguf package, with the one that it would choose first."""
    import gguf

    options = defaultdict(list)
    for kind, names in reversed((gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items()):
        for name in names if kind in gguf.TENSOR_NAMES else ():
            options[name].append(gguf.TENSOR_NAMES[kind])
    return options
