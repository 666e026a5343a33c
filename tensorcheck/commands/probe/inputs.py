"""Seeded inputs of the kinds that a model's `forward` takes."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

TOKENS, FRAMES, SAMPLES, PIXELS, LATENTS = 64, 64, 16_000, 224, 32
OF_VISION, OF_AUDIO = ("vision_config", "encoder", "backbone_config"), ("audio_config", "encoder_config", "encoder")
MEL_BINS = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size", "input_dim"

Inputs = dict[str, Any]


def inputs_for(model: Any, tokens: Any) -> Iterator[Inputs]:
    """Gives sets of inputs to try, the likeliest first. `tokens` are those of a text, or None."""
    takes = inspect.signature(model.forward).parameters
    if not hasattr(model, "main_input_name"):
        yield from _of_diffusers(model.config, takes)
        return
    config, main = model.config, str(model.main_input_name)
    settings = {"use_cache": False} if "use_cache" in takes or _setting(config, ["use_cache"], ["text_config"]) else {}
    ids = _token_ids(config) if tokens is None else tokens
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} if "input_ids" in takes else {}
    text = {name: x for name, x in text.items() if name in takes}
    decoded = {"decoder_input_ids": _shifted(config, ids)} if "decoder_input_ids" in takes else {}
    names = [name for name in takes if not text or name != "inputs_embeds"]
    others = [{name: x} for name in names for x in _signals(name, config)]
    others.sort(key=lambda inputs: main not in inputs)
    if text:
        others = [text, *(text | other for other in others), *others]
    for inputs in others:
        yield inputs | decoded | settings
    yield from others[:1]
    with suppress(AttributeError, NotImplementedError):
        yield dict(model.dummy_inputs)


def longest_text(config: Any) -> int | None:
    """Gives the number of tokens that its positions allow. RoBERTa's begin at 2."""
    names = "max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len"
    positions = _setting(config, names, ["text_config", "decoder"])
    return max(positions - 2, 2) if isinstance(positions, int) and positions > 0 else None


def _setting(config: Any, names: Any, sections: Any = (), default: Any = None) -> Any:
    """Gives the first of some settings that is stated, in a nested config if there is one."""
    for section in (*(getattr(config, name, None) for name in sections), config):
        for name in names:
            with suppress(Exception):  # some are properties that raise
                if (value := getattr(section, name)) is not None:
                    return value
    return default


def _noise(*shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _token_ids(config: Any) -> Any:
    """Gives random tokens, clear of both ends of the vocabulary, where they stand for padding or for pictures."""
    size = _setting(config, ["vocab_size"], ["text_config", "decoder"], 4)
    length = min(TOKENS, longest_text(config) or TOKENS)
    ids = torch.randint(
        size // 4, max(size // 2, size // 4 + 1), (1, length), generator=torch.Generator().manual_seed(0)
    )
    end = _setting(config, ["eos_token_id"], ["text_config"])
    if isinstance(end, int) and 0 <= end < size:
        ids[0, -1] = end  # at which some heads look
    return ids


def _shifted(config: Any, ids: Any) -> Any:
    start = _setting(config, ["decoder_start_token_id", "pad_token_id"], (), 0)
    return torch.cat([torch.tensor([[start]]), ids[:, :-1]], 1)


def _signals(name: str, config: Any) -> Iterator[Any]:
    """Gives noise in the shapes that an argument of this name has in one model or another."""
    if name in ("pixel_values", "pixel_values_videos"):
        size = _setting(config, ["image_size", "crop_size", "img_size"], OF_VISION, PIXELS)
        sides = tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)
        channels = _setting(config, ["num_channels", "in_channels", "in_chans"], OF_VISION, 3)
        if name == "pixel_values":
            yield _noise(1, channels, *sides)
        yield _noise(1, _setting(config, ["num_frames", "frames_per_clip"], OF_VISION, 2), channels, *sides)
    elif name == "input_values":
        bins = _setting(config, MEL_BINS, OF_AUDIO)
        yield _noise(1, SAMPLES) / 10
        yield _noise(1, _setting(config, ["audio_channels"], OF_AUDIO, 1), SAMPLES) / 10
        if bins:
            yield _noise(1, _setting(config, ["max_length"], OF_AUDIO, FRAMES), bins)
    elif name == "input_features":
        bins = _setting(config, MEL_BINS, OF_AUDIO, 80)
        yield _noise(1, bins, 2 * _setting(config, ["max_source_positions"], OF_AUDIO, FRAMES // 2))
        yield _noise(1, FRAMES, bins)
        yield _noise(1, 1, FRAMES, bins)
    elif name in ("past_values", "inputs_embeds", "spectrogram"):
        length = _setting(config, ["context_length"], (), FRAMES)
        yield _noise(1, length, _setting(config, ["num_input_channels", "model_in_dim", "hidden_size"], (), 1))
        yield _noise(1, length)


def _of_diffusers(config: Any, takes: Any) -> Iterator[Inputs]:
    """Gives latents, a time and conditions for a denoiser, and a picture or a film for an autoencoder."""

    def first(*names: str, default: Any = None) -> Any:
        value = _setting(config, names, (), default)
        return value[0] if isinstance(value, list | tuple) else value

    channels = first("in_channels", "input_channels", default=3)
    width = first(
        *("encoder_hid_dim", "joint_attention_dim", "caption_channels", "text_embed_dim", "text_dim"),
        "cross_attention_dim",
    )
    side = max(LATENTS, 2 ** (len(_setting(config, ["block_out_channels"], (), ())) + 2))
    given: Inputs = {"timestep": torch.tensor([500]), "encoder_hidden_states": width and _noise(1, 16, width)}
    if pooled := first("pooled_projection_dim"):
        given["pooled_projections"] = _noise(1, pooled)
    if first("guidance_embeds"):
        given["guidance"] = torch.tensor([3.5])
    if first("num_class_embeds", "num_embeds_ada_norm") and not width:
        given["class_labels"] = torch.tensor([0])
    if first("addition_embed_type") == "text_time":  # as in SDXL, which is told six sizes
        rest = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        given["added_cond_kwargs"] = {"text_embeds": _noise(1, rest), "time_ids": torch.full((1, 6), 1024.0)}
    elif first("norm_type") == "ada_norm_single":
        given["added_cond_kwargs"] = {"resolution": torch.full((1, 2), 1024.0), "aspect_ratio": torch.ones(1, 1)}
    given = {name: x for name, x in given.items() if name in takes}
    main = next(iter(takes))
    if "img_shapes" in takes:  # as in Qwen-Image
        yield given | {"img_shapes": [(1, 8, 8)], main: _noise(1, 64, channels), "timestep": torch.tensor([0.5])}
    if "img_ids" in takes:  # as in FLUX, which takes patches in a row
        places = {"img_ids": torch.arange(192.0).view(64, 3) % 8, "txt_ids": torch.zeros(16, 3)}
        yield given | places | {main: _noise(1, 64, channels), "timestep": torch.tensor([0.5])}
    own = first("sample_size", default=side) if "timestep" in takes else side
    for length in dict.fromkeys((min(side, own), own)):
        square = length, length
        for shape in ((channels, *square), (channels, 1, *square), (1, channels, *square), (channels, length * length)):
            yield given | {main: _noise(1, *shape)}
