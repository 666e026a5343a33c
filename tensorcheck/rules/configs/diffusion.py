"""Holds a model of diffusers to its config, and to the components that feed it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.configs.fit import ConfigSection, Fit, StatedSize

FIRST_LAYER = regex(
    r"(encoder\.)?(conv_in(\.conv)?|x_embedder(\.proj)?|img_in|proj_in|(pos_embed|patch_embed(ding)?)(\.proj)?)\.weight"
)
LAST_LAYER = regex(r"(decoder\.)?conv_out\.weight")
CROSS_ATTENTION = regex(r".*attn2\.to_k\.weight")
TEXT_INPUT = regex(r"(context_embedder|txt_in)\.weight")
TEXT_WIDTHS = "hidden_size", "d_model"


def channels(fit: Fit) -> Iterator[Finding]:
    """Holds the first and last layers, the blocks' widths and the text's inputs to the config."""
    section = fit.sections[0]
    if "_class_name" not in fit.config:
        return
    first = _matching(fit, FIRST_LAYER)
    if (size := section.size("in_channels")) and first:
        fit.compared.append("channels")
        # A mask may be joined to the input, and a small layer may take the channels before the first large one.
        counts = size.number, size.number + any(value for key, value in fit.config.items() if "concat" in key)
        inputs = {count * factor for count in counts for factor in _patch_sizes(section, first[0])}
        small = (t for t in fit.tensors.values() if len(t.shape) > 2 and t.shape[0] < first[0].shape[0])
        if first[0].shape[1] not in inputs and not any(tensor.shape[1] == size.number for tensor in small):
            yield fit.misfit(size, first[0])
    if (size := section.size("out_channels")) and (last := _matching(fit, LAST_LAYER)):
        fit.compared.append("channels")
        if not any(size.number * factor == last[0].shape[0] for factor in _patch_sizes(section, last[0])):
            yield fit.misfit(size, last[0])
    widths = section.settings.get("block_out_channels")
    if isinstance(widths, list) and all(type(width) is int for width in widths):
        lengths = {tensor.shape[0] for tensor in fit.tensors.values() if tensor.shape}
        fit.compared.append("widths")
        if absent := [width for width in widths if width not in lengths]:
            yield fit.mismatch(StatedSize("block_out_channels with", absent[0]), "no weight has so many")
    size, latent = section.size("latent_channels"), fit.tensors.get("decoder.conv_in.weight")
    if size and latent and latent.shape[1:2] != (size.number,):
        yield fit.misfit(size, latent)
    for key, pattern in ("cross_attention_dim", CROSS_ATTENTION), ("joint_attention_dim", TEXT_INPUT):
        if (size := section.size(key)) and (matrices := _matching(fit, pattern)):
            fit.compared.append("cross-attention")
            if not any(matrix.shape[1] == size.number for matrix in matrices):
                yield fit.misfit(size, matrices[0], f"{size.number:,} columns")


def _matching(fit: Fit, pattern: re.Pattern[str]) -> list[Tensor]:
    return [tensor for name, tensor in fit.tensors.items() if len(tensor.shape) > 1 and pattern.fullmatch(name)]


def _patch_sizes(section: ConfigSection, layer: Tensor) -> Iterator[int]:
    """Says how many values the layer may take for each channel, since pixels may be folded into channels."""
    yield 1
    sizes = [value for key, value in section.settings.items() if "patch" in key]
    sides = [side for size in sizes for side in (size if isinstance(size, list) else [size]) if type(side) is int]
    if len(layer.shape) == 2 or layer.name.startswith(("encoder", "decoder")):
        yield from (side * side * depth for side in sides for depth in (1, *sides))


def feeders(fit: Fit) -> Iterator[Finding]:
    """Holds a denoiser to its VAE, and to its text encoders, whose states it takes singly, joined or padded."""
    section, components = fit.sections[0], fit.checkpoint.documents.components
    encoders = {
        name: ConfigSection("", config).number(*TEXT_WIDTHS) for name, config in components.items() if name != "vae"
    }
    size = section.size("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
    widths = list(encoders.values())
    if size and widths and all(widths) and all(map(_gives_its_last_states, (components[name] for name in encoders))):
        fit.compared.append("the text encoder's width")
        if size.number not in (*widths, sum(widths)):
            yield fit.mismatch(size, " and ".join(f"{name} is {width:,} wide" for name, width in encoders.items()))
    latent, size = ConfigSection("", components.get("vae", {})).number("latent_channels"), section.size("out_channels")
    if size and latent and "conv_in.weight" in fit.tensors:
        fit.compared.append("the VAE's channels")
        if size.number not in (latent, 2 * latent):  # with a variance
            yield fit.mismatch(size, f"the VAE has {latent:,} latent channels")


def _gives_its_last_states(config: Mapping[str, Any]) -> bool:
    """Whether the denoiser takes this encoder's states as they are. A language model's are stacked or projected."""
    return config.get("model_type") in ("clip_text_model", "t5", "umt5")
