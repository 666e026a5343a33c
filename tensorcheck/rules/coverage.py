"""The part of `broken-adapter` that finds the weights for which a PEFT adapter should have something."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext
from tensorcheck.rules.documents import text_settings
from tensorcheck.rules.layers import KEYS_OR_VALUES
from tensorcheck.rules.loras import PEFT_PREFIX, Lora, Targets
from tensorcheck.rules.stacks import NUMBERED

CLASSIFYING = "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"
CLASSIFIERS = "classif", "score.", "qa_outputs."
CAUSAL = regex(r"ForCausalLM|LMHeadModel")
RENAMED = regex(r"\.experts\.|self_attn\.gate_proj")  # which transformers may fuse or rename as it loads them
FEWEST_IN_A_RUN = 3  # Two layers with one between them may merely alternate.
TIED_TO_LM_HEAD = {"model.embed_tokens.weight", "transformer.wte.weight"}


def absent_from(adapter: CheckpointContext, loras: list[Lora], targets: Targets) -> Iterator[str]:
    """Names what the adapter's config selects in the base, and its file lacks."""
    config, base = adapter.documents.adapter_config, list(targets.by_name.values())
    saved = [tensor for tensor in adapter.weights.values() if "lora_" not in tensor.name]
    adapted = {weight.name: lora.target for lora in loras for weight in targets.of_a_pair(lora)}
    replaced = {weight.name for tensor in saved for weight in targets.of(tensor.name)}
    modules_to_save = [f".{module}." for module in _as_list(config.get("modules_to_save"))]
    for weight, name in _surely_loaded(adapter, base, adapted):
        is_saved = any(module in f".{name}" for module in modules_to_save)
        lacks_a_pair = weight.name not in adapted and len(weight.shape) in (2, 4)  # a matrix or a convolution
        if is_saved and weight.name not in replaced:
            yield name
        elif not is_saved and lacks_a_pair and _is_a_target(config, name.removesuffix(".weight")):
            yield f"the pair for {name}"
    is_causal = adapter.base and CAUSAL.search(str(adapter.base.config.get("architectures")))
    is_tied = is_causal and not TIED_TO_LM_HEAD.isdisjoint(targets.by_name) and not any(map(roles.is_head, base))
    if is_tied and ".lm_head." in modules_to_save and _keeps_the_head(config) and not roles.named(saved, "lm_head."):
        yield "lm_head.weight"
    if modules_to_save and config.get("task_type") in CLASSIFYING and not saved and not roles.named(base, *CLASSIFIERS):
        yield f"a head for {config['task_type']}"


def lone_gaps(config: Mapping[str, Any], loras: list[Lora]) -> Iterator[str]:
    """Names each target that has a pair in all but one of the layers from its first to its last.

    Only the base can tell whether that layer is of another kind. A hybrid model has several such layers.
    """
    layers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for target in (lora.target.removeprefix(PEFT_PREFIX) for lora in loras):
        if found := NUMBERED.search(target):
            layers[target[: found.start()], target[found.end() :]].add(int(found[1]))
    for (stack, module), numbers in layers.items():
        if len(numbers) >= FEWEST_IN_A_RUN and max(numbers) - min(numbers) == len(numbers):
            (gap,) = set(range(min(numbers), max(numbers))) - numbers
            if _is_a_target(config, name := f"{stack}{gap}.{module}"):
                yield name


def _surely_loaded(
    adapter: CheckpointContext, base: list[Tensor], adapted: Mapping[str, str]
) -> Iterator[tuple[Tensor, str]]:
    """Gives the weights of the stacks that have a pair and those beside them, with their names in the loaded model.

    A model may be loaded without its other towers, its prediction layers, or the keys that its last layers share.
    """
    pairs = ((NUMBERED.split(name)[0], NUMBERED.split(target)[0]) for name, target in adapted.items())
    stacks = {own: target.removeprefix(PEFT_PREFIX) for own, target in pairs if own.endswith(".")}
    owners, embedding = {stack[:-1].rpartition(".")[0] for stack in stacks} - {""}, roles.embedding_among(base)
    settings = text_settings(adapter.base.config if adapter.base else {})
    layers, sharing = settings.get("num_hidden_layers"), settings.get("num_kv_shared_layers")
    for weight in base:
        name, found = weight.name, NUMBERED.search(weight.name)
        if not name.endswith((".weight", ".bias")) or roles.is_named_a_mask(weight) or RENAMED.search(name):
            continue
        if found and (stack := name[: found.start()]) in stacks:
            unused = sharing if type(sharing) is int and KEYS_OR_VALUES.search(name) else 0
            if type(layers) is not int or int(found[1]) < layers - unused:
                yield weight, stacks[stack] + name.removeprefix(stack)
        elif roles.is_head(weight) or name.startswith(CLASSIFIERS):
            if not roles.is_head(weight) or _keeps_the_head(adapter.documents.adapter_config):
                yield weight, name
        elif weight is embedding or name.rsplit(".", 2)[0] in owners:
            yield weight, name


def _keeps_the_head(config: Mapping[str, Any]) -> bool:
    return config.get("task_type") not in (*CLASSIFYING, "FEATURE_EXTRACTION") and not config.get("ensure_weight_tying")


def _is_a_target(config: Mapping[str, Any], module: str) -> bool:
    """Whether PEFT's `check_target_module_exists` selects a module."""
    modules, layers = config.get("target_modules"), _as_list(config.get("layers_to_transform"))
    with suppress(re.error, OverflowError):
        if _matches(config.get("exclude_modules"), module) or not _matches(modules, module):
            return False
        if not layers or module in _as_list(modules):
            return True
        stacks = _as_list(config.get("layers_pattern") or r"(?<=\.)[^.]*")
        found = re.search(rf"(?:^|\.)(?:{'|'.join(map(str, stacks))})\.(?P<number>\d{{1,6}})\.", module)
        return bool(found and int(found["number"]) in layers)
    return False


def _matches(stated: Any, module: str) -> bool:
    """Whether a module is one of those that a pattern or a list of endings stands for."""
    if isinstance(stated, str):
        return bool(re.fullmatch(stated, module))
    return any(f".{module}".endswith(f".{ending}") for ending in _as_list(stated))


def _as_list(stated: Any) -> list[Any]:
    return stated if isinstance(stated, list) else [] if stated is None else [stated]
