"""A config as sections, each of which states sizes and numbers of layers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.rules.stacks import Stack

LAYERS = "num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks"
LISTS_OF_LAYERS = "layers_block_type", "layer_types"
SIDES = {side: (f"{side}_layers", f"num_{side}_layers", f"{side}_num_hidden_layers") for side in ("encoder", "decoder")}
NAMED_STACKS = {
    "num_single_layers": "single_",
    "down_block_types": "down_blocks",
    "up_block_types": "up_blocks",
    "depths": "",
}
MODALITIES = [regex(words) for words in (r"vision|visual|image|vit\b", r"audio|speech")]
MAX_DEPTH = 3


class StatedSize(NamedTuple):
    key: str  # with the sections that lead to it
    number: int


@dataclass(eq=False, repr=False)
class ConfigSection:
    """The config, or one that is nested in it. `stacks` gains those that it is found to describe."""

    path: str
    settings: Mapping[str, Any]
    stacks: list[Stack] = field(default_factory=list)

    def size(self, *keys: str) -> StatedSize | None:
        stated = ((key, self.settings.get(key)) for key in keys)
        sizes = (StatedSize(self.path + key, value) for key, value in stated if type(value) is int and value > 0)
        return next(sizes, None)

    def length(self, *keys: str) -> StatedSize | None:
        stated = ((key, self.settings.get(key)) for key in keys)
        lists = ((key, value) for key, value in stated if isinstance(value, list) and value)
        return next((StatedSize(f"{self.path}{key} of length", len(value)) for key, value in lists), None)

    def number(self, *keys: str) -> int:
        size = self.size(*keys)
        return size.number if size else 0

    def numbers_ending(self, *endings: str) -> list[int]:
        return [value for key, value in self.settings.items() if key.endswith(endings) and type(value) is int]

    def may_own(self, name: str) -> bool:
        """Whether a name may be of its part of the model: the language model, or a tower that sees or hears."""
        return not self.path or all(bool(words.search(self.path)) == bool(words.search(name)) for words in MODALITIES)


class LayerCount(NamedTuple):
    """The number of layers that a section gives for a stack, whose name holds `word` and not `other`."""

    section: ConfigSection
    size: StatedSize
    word: str = ""
    other: str | None = None

    def may_be_of(self, stack: Stack) -> bool:
        has_the_words = self.word in stack.name and not (self.other and self.other in stack.name)
        return has_the_words and self.section.may_own(stack.name)


def sections_of(settings: Mapping[str, Any], path: str, depth: int) -> Iterator[ConfigSection]:
    yield ConfigSection(path, settings)
    if depth >= MAX_DEPTH:
        return
    for key, value in settings.items():
        if isinstance(value, dict) and (key.endswith("_config") or key in SIDES) and "quantization" not in key:
            yield from sections_of(value, f"{path}{key}.", depth + 1)


def layer_counts(section: ConfigSection) -> Iterator[LayerCount]:
    settings = section.settings
    sides = {side: size for side, keys in SIDES.items() if (size := section.size(*keys))}
    size = section.size(*LAYERS) or section.length(*LISTS_OF_LAYERS)
    if (
        size and "encoder" not in sides and not any("loop" in key or "cycles" in key for key in settings)
    ):  # which reuse their layers
        other = "decoder" if sides else "single_" if section.size("num_single_layers") else None
        yield LayerCount(section, size, other=other)
    if "encoder" in sides:
        yield LayerCount(section, sides["encoder"], "encoder" if "decoder" in sides else "", "decoder")
    if "decoder" in sides and "mask_weight" not in settings:  # a decoder of masks counts its input as a layer
        yield LayerCount(section, sides["decoder"], "decoder")
    for key, word in NAMED_STACKS.items():
        if size := section.size(key) or section.length(key):
            yield LayerCount(section, size, word)
