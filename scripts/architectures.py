"""Builds every architecture of transformers on the meta device, and scans it as a sparse file, whole and damaged."""

import argparse
import json
import math
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorcheck

HEADS = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
)  # the first that it has
WIDTHS = "hidden_size", "d_model", "n_embd"

Shapes = dict[str, list[int]]


class Model(NamedTuple):
    config: dict[str, Any]
    shapes: Shapes


def build(kind: str) -> Model:
    """Gives what `save_pretrained` would write for the default config. Raises whatever transformers does."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    names = next(table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table)
    name = names if isinstance(names, str) else names[0]
    with torch.device("meta"):
        model = getattr(transformers, name)._from_config(transformers.AutoConfig.for_model(kind))
    state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(model.state_dict(), model))
    unsaved = model._keys_to_ignore_on_save or ()
    config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
    return Model(config, {key: list(x.shape) for key, x in state.items() if key not in unsaved})


def every_model() -> Iterator[tuple[str, Model]]:
    import transformers

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for kind in transformers.CONFIG_MAPPING:
        try:
            yield kind, build(kind)
        except Exception:  # it has no model or no default config, or needs another package
            continue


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


def with_another(model: Model, *keys: str) -> Model | None:
    """Adds a half to a size of the config or its text model, if the weights have that size."""
    config = json.loads(json.dumps(model.config))
    for section in filter(lambda section: isinstance(section, dict), (config.get("text_config"), config)):
        for key in keys:
            if (
                type(size := section.get(key)) is int
                and size > 1
                and any(size in shape for shape in model.shapes.values())
            ):
                section[key] += size // 2
                return Model(config, model.shapes)
    return None


DAMAGES: dict[str, Callable[[Model], Model | None]] = {
    "A lost last layer": lambda model: without_a_layer(model, max),
    "A lost middle layer": lambda model: without_a_layer(model, lambda numbers: numbers[len(numbers) // 2]),
    "Another vocabulary": lambda model: with_another(model, "vocab_size"),
    "Another width": lambda model: with_another(model, *WIDTHS),
}


def alarms(model: Model) -> list[tensorcheck.Finding]:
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


def study(models: dict[str, Model]) -> Iterator[str]:
    false_alarms = {kind: found for kind, model in models.items() if (found := alarms(model))}
    yield "| Folder | Architectures | Fails |\n|---|--:|--:|"
    yield f"| Whole, counting warnings | {len(models)} | {len(false_alarms)} |"
    misses = {}
    for label, damage in DAMAGES.items():
        damaged = {kind: broken for kind, model in models.items() if (broken := damage(model))}
        misses[label] = [kind for kind, broken in damaged.items() if all(f.severity != "error" for f in alarms(broken))]
        caught = len(damaged) - len(misses[label])
        yield f"| {label} | {len(damaged)} | {caught} ({caught / len(damaged):.1%}) |"
    yield from (
        f"- False alarm, {kind}: {finding.problem}" for kind, found in false_alarms.items() for finding in found
    )
    yield from (f"- {label} is missed in {', '.join(kinds)}." for label, kinds in misses.items() if kinds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a file in which the models' shapes are kept for the next run")
    kept = parser.parse_args().keep
    if kept and kept.exists():
        models = {kind: Model(*model) for kind, model in json.loads(kept.read_text()).items()}
    else:
        models = dict(every_model())
    if kept:
        kept.write_text(json.dumps(models))
    print(*study(models), sep="\n")


if __name__ == "__main__":
    main()
