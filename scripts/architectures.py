"""Builds every architecture of transformers and diffusers on the meta device, and scans it whole and damaged."""

import argparse
import copy
import json
import math
import pickle
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import tensorcheck

# A model is built with the first of these heads that it has.
HEADS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"
WHOLE = "Whole, counting warnings"

Config, Shapes = dict[str, Any], dict[str, list[int]]


class Model(NamedTuple):
    config: Config
    shapes: Shapes


def build(kind: str) -> Model:
    """Gives what `save_pretrained` would write for the default config. Raises whatever the library does."""
    import torch
    import transformers
    from transformers.models.auto import modeling_auto

    if kind not in transformers.CONFIG_MAPPING:
        import diffusers

        with torch.device("meta"):
            config = json.loads(getattr(diffusers, kind)().to_json_string())
        return Model(config, shapes_for(config))
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    names = next(table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table)
    config = json.loads(transformers.AutoConfig.for_model(kind).to_json_string())
    config["architectures"] = [names if isinstance(names, str) else names[0]]
    return Model(config, shapes_for(config))


def shapes_for(config: Config) -> Shapes:
    """Gives the tensors that the loader expects beside a config."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    if "_class_name" in config:
        import diffusers

        with torch.device("meta"):
            state = getattr(diffusers, config["_class_name"]).from_config(config).state_dict()
        return {name: list(x.shape) for name, x in state.items()}
    architecture = getattr(transformers, config["architectures"][0])
    decode = architecture.config_class._decode_special_floats
    with torch.device("meta"):
        model = architecture._from_config(architecture.config_class.from_dict(decode(copy.deepcopy(config))))
    state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(model.state_dict(), model))
    return {name: list(x.shape) for name, x in state.items() if name not in (model._keys_to_ignore_on_save or ())}


def every_model() -> Iterator[tuple[str, Model]]:
    import diffusers
    import transformers

    transformers.logging.set_verbosity_error()
    diffusers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    classes = [name for names in diffusers.models._import_structure.values() for name in names]
    for kind in *transformers.CONFIG_MAPPING, *sorted(classes):
        with suppress(Exception):  # it has no model or no default config, or needs another package
            model = build(kind)
            if model.shapes and all(map(all, model.shapes.values())):  # some defaults make empty weights
                yield kind, model


def without_a_layer(model: Model, choose: Callable[[list[int]], int]) -> Model | None:
    """Drops one from the stack that holds the most values, if that has three or more."""
    sizes, layers = Counter[str](), defaultdict(set)
    for name, shape in model.shapes.items():
        if found := re.match(r"(.*?\.|)(\d+)\.", name):
            sizes[found[1]] += math.prod(shape)
            layers[found[1]].add(int(found[2]))
    if not sizes or len(layers[stack := max(sizes, key=sizes.__getitem__)]) < 3:
        return None
    lost = f"{stack}{choose(sorted(layers[stack]))}."
    return Model(model.config, {name: shape for name, shape in model.shapes.items() if not name.startswith(lost)})


def with_another(model: Model, *keys: str, factor: float = 1.5) -> Model | None:
    """Changes a size of the config or of one of its towers. Gives None if the loader would still take the weights."""
    config = copy.deepcopy(model.config)
    nested = config.get("text_config"), config, config.get("vision_config")
    sections = (section for section in nested if isinstance(section, dict))
    stated = ((section, key) for section in sections for key in keys if type(section.get(key)) is int)
    section, key = next(((section, key) for section, key in stated if section[key] > 1), ({}, None))
    if key is None:
        return None
    section[key] = int(section[key] * factor)
    with suppress(Exception):  # the loader refuses the config itself
        if all(model.shapes.get(name) == shape for name, shape in shapes_for(config).items()):
            return None
    return Model(config, model.shapes)


def with_other_channels(model: Model) -> Model | None:
    return with_another(model, "in_channels", factor=2) if "_class_name" in model.config else None


def with_biases_switched(model: Model) -> Model | None:
    """Gives the weights of a model whose attention has biases if this one's has none, and the other way round."""
    config = copy.deepcopy(model.config)
    section = config.get("text_config") or config
    for key in {"attention_bias", "qkv_bias"} & section.keys():
        section[key] = not section[key]
    with suppress(Exception):  # the loader refuses the config itself
        if config != model.config and (shapes := shapes_for(config)) != model.shapes:
            return Model(model.config, shapes)
    return None


def with_an_odd_matrix(model: Model) -> Model | None:
    """Halves one axis of one matrix, which is drawn from them all."""
    matrices = [name for name, shape in model.shapes.items() if len(shape) == 2 and min(shape) > 1]
    if not matrices:
        return None
    random = Random(len(matrices))
    name, axis = random.choice(matrices), random.randrange(2)
    shape = [length // 2 if place == axis else length for place, length in enumerate(model.shapes[name])]
    return Model(model.config, model.shapes | {name: shape})


def in_a_wrapper(model: Model) -> Model:
    """Renames the weights as PEFT, FSDP, activation checkpointing or DistributedDataParallel does."""
    wrappers = "base_model.model.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "module."
    wrapper = Random(len(model.shapes)).choice(wrappers)
    place = r"(?<=\d\.)|\A(?!.*\d\.)" if "wrapped" in wrapper else r"\A"
    return Model(model.config, {re.sub(place, wrapper, name, count=1): shape for name, shape in model.shapes.items()})


DAMAGES: dict[str, Callable[[Model], Model | None]] = {
    "A lost last layer": lambda model: without_a_layer(model, max),
    "A lost middle layer": lambda model: without_a_layer(model, lambda numbers: numbers[len(numbers) // 2]),
    "Another vocabulary": lambda model: with_another(model, "vocab_size"),
    "Another width": lambda model: with_another(model, "hidden_size", "d_model", "n_embd"),
    "Another MLP width": lambda model: with_another(model, "intermediate_size", "d_ff", "ffn_dim", "decoder_ffn_dim"),
    "Half the heads": lambda model: with_another(model, "num_attention_heads", "num_heads", "n_head", factor=0.5),
    "One matrix of another shape": with_an_odd_matrix,
    "Biases, gained or lost": with_biases_switched,
    "Another size of picture": lambda model: with_another(model, "image_size", factor=2),
    "A wrapper in the names": in_a_wrapper,
    "Other channels, in diffusers": with_other_channels,
    "Another cross-attention size": lambda model: with_another(model, "cross_attention_dim", "joint_attention_dim"),
}


def alarms(model: Model) -> list[tensorcheck.Finding]:
    """Scans the model as a sparse file."""
    header, size = {}, 0
    for name, shape in model.shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config))
        with Path(folder, "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + size)
        report = tensorcheck.scan(folder, header_only=True)
    assert report.verdict != "incomplete", report.not_checked
    return [finding for finding in report.findings if finding.severity != "note"]


def every_folder() -> dict[str, dict[str, Model]]:
    """Gives the models by their damage, and then by their architecture."""
    models = dict(every_model())
    damaged = {label: {kind: damage(model) for kind, model in models.items()} for label, damage in DAMAGES.items()}
    return {WHOLE: models} | {label: dict(filter(all, own.items())) for label, own in damaged.items()}


def study(folders: dict[str, dict[str, Model]]) -> Iterator[str]:
    yield "| Folder | transformers | Fails | diffusers | Fails |\n|---|--:|--:|--:|--:|"
    remarks = []
    for label, models in folders.items():
        found = {kind: [f for f in alarms(m) if label == WHOLE or f.severity == "error"] for kind, m in models.items()}
        cells = [label]
        for is_of_diffusers in False, True:
            fails = [bool(found[kind]) for kind, m in models.items() if ("_class_name" in m.config) == is_of_diffusers]
            cells += (str(len(fails)), f"{sum(fails)} ({sum(fails) / len(fails):.1%})") if fails else ("", "")
        yield f"| {' | '.join(cells)} |"
        if label == WHOLE:
            remarks += (f"- False alarm, {kind}: {own[0].problem}" for kind, own in found.items() if own)
        elif misses := [kind for kind, own in found.items() if not own]:
            remarks.append(f"- {label} is missed in {', '.join(misses)}.")
    yield from remarks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a file in which the models' shapes are kept for the next run")
    kept = parser.parse_args().keep
    folders = pickle.loads(kept.read_bytes()) if kept and kept.exists() else every_folder()
    if kept:
        kept.write_bytes(pickle.dumps(folders))
    for line in study(folders):
        print(line, flush=True)


if __name__ == "__main__":
    main()
