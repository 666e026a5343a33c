"""A LoRA's pairs, its settings and the weights that it adapts, as PEFT, kohya, diffusers and MLX name them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.stacks import stacks_in
from tensorcheck.words import spelled

PEFT_PREFIX = "base_model.model."
HALF = regex(r"(?s)(.*?)[._]?(?<!poly_)lora(?:_linear_layer|_embedding)?[._](A|B|a|b|down|up)((?:\..*)?)")
WRAPPERS = regex(  # words of a name that depend on who saved it
    r"(?:^|_)(?:base_model|base_layer|modules_to_save|token_adapter|language_model|text_model|diffusion_model"
    r"|text_encoder(?:_\d)?|model|transformer|unet|lora|te\d?|processor|weight)(?=_|\Z)"
)
TEXT_ENCODER = regex(r"(?:lora_te|text_encoder_?)([2-9]?)")
CONV_1D = regex(r"(.*)\.(attn|mlp|crossattention)\.(c_attn|c_proj|c_fc|q_attn)\.weight")
# Any other key of PEFT's may change what the adapter does, unless it is null, false or empty.
KNOWN_KEYS = """
    task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config r
    target_modules exclude_modules target_parameters layers_to_transform layers_pattern lora_alpha
    lora_dropout rank_pattern alpha_pattern use_rslora use_dora lora_bias bias fan_in_fan_out modules_to_save
    trainable_token_indices ensure_weight_tying init_lora_weights eva_config megatron_config megatron_core
    qalora_group_size
"""
# The other ways to start, such as PiSSA, change the base too.
KNOWN_VALUES = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora", "mica")}
MAX_LAYERS = 1000


class Lora(NamedTuple):
    """The two halves that adapt one weight. MLX keeps both transposed."""

    target: str
    a: Tensor
    b: Tensor

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The inputs, the rank of A, the rank of B and the outputs."""
        a, b = self.a.shape, self.b.shape
        if self.a.name.endswith("lora_a"):
            return (a[0], a[1], b[0], b[1]) if len(a) == 2 else (a[-1], a[-2], b[-1], b[-2])  # or a stack of experts
        return math.prod(a[1:]), a[0], b[1], b[0]


def pairs_among(tensors: Collection[Tensor]) -> tuple[list[Lora], list[Tensor]]:
    """Gives the whole pairs, and the halves that lack their partner."""
    halves: dict[tuple[str, str], dict[bool, Tensor]] = defaultdict(dict)  # by target and adapter, then by being B
    for tensor in roles.loras(tensors):
        found = HALF.fullmatch(tensor.name)
        if found and len(tensor.shape) > 1:
            halves[found[1], found[3]][is_b(tensor)] = tensor
    loras = [Lora(target, own[False], own[True]) for (target, _), own in halves.items() if len(own) == 2]
    return loras, [half for own in halves.values() if len(own) == 1 for half in own.values()]


def is_b(half: Tensor) -> bool:
    found = HALF.fullmatch(half.name)
    return bool(found and found[2] in ("B", "b", "up"))


def unknown_setting(config: Mapping[str, Any], *harmless: str) -> str | None:
    """Names the first of PEFT's settings that is not understood."""
    known = KNOWN_KEYS.split()
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and key not in harmless and (key not in known or value not in KNOWN_VALUES.get(key, (value,))):
            return f"the adapter's setting `{key}`: {spelled(value)}"
    return None


def stated_for(config: Mapping[str, Any], key: str, pattern_key: str, target: str) -> Any:
    """Gives a setting that single layers may have of their own, or None if their patterns are not valid."""
    patterns, module = config.get(pattern_key) or {}, target.removeprefix(PEFT_PREFIX)
    try:
        own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, config.get(key))
    except (AttributeError, re.error):
        return None


def with_layers_repeated(base: Mapping[str, Tensor], config: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """Gives the model that `layer_replication` makes of a base, from ranges of its layers."""
    try:
        numbers = [n for start, stop in config.get("layer_replication") or () for n in range(start, stop)[:MAX_LAYERS]]
    except (TypeError, ValueError):
        return base
    stack = max(stacks_in(base.items()), key=lambda stack: stack.values, default=None) if numbers else None
    if not stack:
        return base
    layers = enumerate(stack.members.get(number, {}) for number in numbers[:MAX_LAYERS])
    repeated = {f"{stack.name}{place}.{name}": tensor for place, layer in layers for name, tensor in layer.items()}
    others = {name: tensor for name, tensor in base.items() if not name.startswith(stack.name)}
    return others | {name: replace(tensor, name=name) for name, tensor in repeated.items()}


class Targets:
    """Finds a base's weights by the names that an adapter has for them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.by_key: dict[str, list[Tensor]] = defaultdict(list)
        self.by_tail: dict[str, list[Tensor]] = defaultdict(list)
        self.by_name = {tensor.name: tensor for tensor in tensors}
        for name, tensor in self.by_name.items():
            self.by_key[_key(name)].append(tensor)
            self.by_tail[_key(name.partition(".")[2])].append(tensor)

    def of(self, name: str) -> list[Tensor]:
        """Gives the weights that a name may mean. Either side may have a prefix, such as `bert.`, of its own."""
        name = name.removeprefix(PEFT_PREFIX)
        if name in self.by_name:
            return [self.by_name[name]]
        key, tail = _key(name), _key(name.partition(".")[2])
        found = self.by_key.get(key) or self.by_tail.get(key) or (tail and self.by_key.get(tail)) or []
        return [tensor for tensor in found if encoder_of(tensor.name) == encoder_of(name)] or found

    def of_a_pair(self, lora: Lora) -> list[Tensor]:
        return self.of(f"{lora.target}.weight") or self.of(f"{lora.target}.in_proj_weight")

    def is_transposed(self, lora: Lora, weight: Tensor) -> bool:
        """Whether a weight has its inputs first, as embeddings have, and GPT-2's layers, whose names others use too."""
        if found := CONV_1D.fullmatch(weight.name):
            widening = self.by_name.get(f"{found[1]}.mlp.c_fc.weight", weight)
            return widening.shape[0] < widening.shape[-1]
        return "lora_embedding" in lora.a.name


def encoder_of(name: str) -> str | None:
    """Gives the number of the pipeline's text encoder that a name is of. It is empty for the first."""
    found = TEXT_ENCODER.match(name)
    return found[1] if found else None


def _key(name: str) -> str:
    """Spells a name so that it is the same whichever library saved it."""
    return WRAPPERS.sub("", re.sub(r"[./]", "_", name)).strip("_").removesuffix("_0" if "to_out" in name else "")
