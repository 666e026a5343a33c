"""Holds the layer that cuts pictures into patches, and their learned positions, to the config."""

from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.configs.fit import ConfigSection, Fit

PATCHES = regex(r"((?:\w+\.)*)(patch_embeddings?(\.projection)?|patch_embed\.proj)\.weight")
POSITIONS = "position_embeddings", "position_embedding", "position_embedding.weight"
MAX_OTHER_TOKENS = 16  # such as the class's, which have positions too


def pictures(fit: Fit) -> Iterator[Finding]:
    for layer in roles.named(list(fit.tensors.values()), "patch_embed"):
        if len(layer.shape) < 4 or not (found := PATCHES.fullmatch(layer.name)):
            continue
        side = layer.shape[-2]  # whether the channels come first or last
        sections = [section for section in fit.sections if section.may_own(layer.name)]
        if sizes := [size for section in sections if (size := section.size("patch_size"))]:
            fit.compared.append("patches")
            if not any(side in section.numbers_ending("patch_size") for section in sections):
                yield fit.misfit(sizes[-1], layer)
        if not fit.brings_its_code and _takes_pixels(fit, layer):
            sections = [section for section in sections if section.number("patch_size") == side]
            yield from _channels(fit, sections, layer)
            for positions in filter(None, (fit.tensors.get(found[1] + name) for name in POSITIONS)):
                yield from _positions(fit, sections, positions, side)


def _takes_pixels(fit: Fit, layer: Tensor) -> bool:
    """Whether no other convolution may come before it, as a hybrid model's backbone does."""
    return not any(len(tensor.shape) == 4 and tensor.shape[0] == layer.shape[1] for tensor in fit.tensors.values())


def _channels(fit: Fit, sections: list[ConfigSection], layer: Tensor) -> Iterator[Finding]:
    if sizes := [size for section in sections if (size := section.size("num_channels"))]:
        fit.compared.append("channels")
        if not any(size.number in (layer.shape[1], layer.shape[-1]) for size in sizes):
            yield fit.misfit(sizes[-1], layer)


def _positions(fit: Fit, sections: list[ConfigSection], positions: Tensor, side: int) -> Iterator[Finding]:
    sizes = [size for section in sections if (size := section.size("image_size"))]
    if sizes and len(positions.shape) > 1:
        fit.compared.append("positions")
        counts = [(pixels // side) ** 2 for section in sections for pixels in section.numbers_ending("image_size")]
        if not any(0 <= positions.shape[-2] - count <= MAX_OTHER_TOKENS for count in counts):
            yield fit.misfit(sizes[-1], positions, f"positions for {(sizes[-1].number // side) ** 2:,} patches")
