"""Gives each setting one spelling, so that configs can be compared whichever version of a library wrote them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records.documents import Settings

# These say how a model was saved, trained or sampled from. Stop tokens are compared apart.
NOT_OF_THE_MODEL = regex(
    r"_(?!class_name).*|.*(_version|dtype|dropout.*|drop|drop_(path_)?rate|drop_prob|name_or_path)|.*quantiz.*|compression_config"
    r"|auto_map|use_cache|cache_implementation|attn_implementation|gradient_checkpointing|pretraining_tp|unsloth.*"
    r"|init(ializer)?_.*|output_(attentions|hidden_states|scores|past|router_logits)|return_dict.*|torchscript"
    r"|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward|task_specific_params|finetuning_task|problem_type|label2id"
    r"|(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|temperature|(top|typical)_p"
    r"|\w+_penalty|.*no_repeat_ngram_size|bad_words_ids|forced_\w+|.*suppress_tokens|remove_invalid_values|eos_token_id"
)
SYNONYMS = {
    "model_type": "_class_name",
    "num_hidden_layers": "n_layer n_layers",
    "num_attention_heads": "n_head n_heads",
    "hidden_size": "n_embd d_model",
    "max_position_embeddings": "n_positions",
    "hidden_act": "activation_function",
    "norm_eps": "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_epsilon",
    "rope_theta": "rotary_emb_base global_rope_theta",
    "local_rope_theta": "rope_local_base_freq",
    "partial_rotary_factor": "rotary_pct",
    "num_experts": "num_local_experts n_routed_experts",
}
KEYS = {synonym: key for key, synonyms in SYNONYMS.items() for synonym in synonyms.split()}
VALUES = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh")
VALUES |= {"swish": "silu", "gelu_python": "gelu", "su": "longrope", "mrope": "default", "axial": "default"}
BESIDE_ROPE = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
TEXT_MODEL = "text_config."
MAX_DEPTH, MAX_LAYERS = 4, 10_000


def settings_of(config: Mapping[str, Any], library: str = "") -> Settings:
    """Gives a config's settings. It is taken for one of transformers or diffusers, unless a `library` is named."""
    if not config:
        return Settings()
    library = library or ("diffusers" if "_class_name" in config else "transformers")
    version = version_of(config.get(f"{library}_version") or config.get(f"_{library}_version"))
    values = dict(_flattened(config, "", 0))
    # A language model's settings stand at the top, whether or not a model that also sees or hears is built around it.
    for key in [key for key in values if key.startswith(TEXT_MODEL) and key != f"{TEXT_MODEL}model_type"]:
        own, value = key.removeprefix(TEXT_MODEL), values.pop(key)
        if own != "tie_word_embeddings" or own not in values:
            values[own] = value
    return Settings(values, library, version)


def version_of(stated: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,6}", str(stated))[:3]))


def _flattened(section: Mapping[str, Any], path: str, depth: int) -> Iterator[tuple[str, Any]]:
    section = _with_one_rope(section)
    if section.get("use_sliding_window") is False:
        section |= {"sliding_window": None, "max_window_layers": None}
    period, layers = section.pop("sliding_window_pattern", None), section.get("num_hidden_layers")
    if type(period) is int and type(layers) is int and 0 < period <= layers <= MAX_LAYERS:
        kinds = ["sliding_attention" if (number + 1) % period else "full_attention" for number in range(layers)]
        section.setdefault("layer_types", kinds)
    if "scale_decoder_outputs" in section:  # T5's own word for tying, since transformers began to set the usual one
        section["tie_word_embeddings"] = section.pop("scale_decoder_outputs")
    for key, value in section.items():
        if NOT_OF_THE_MODEL.fullmatch(key):
            continue
        if isinstance(value, dict) and depth < MAX_DEPTH and key != "id2label":
            yield from _flattened(value, f"{path}{key}.", depth + 1)
        elif key not in KEYS or KEYS[key] not in section:
            yield path + KEYS.get(key, key), _plain(value)


def _with_one_rope(section: Mapping[str, Any]) -> dict[str, Any]:
    """Gives rope's settings their older spelling. Version 5 of transformers nests them, perhaps by kind of layer."""
    settings = dict(section)
    stated = settings.pop("rope_parameters", None), settings.pop("rope_scaling", None)
    rope = {key: value for own in stated if isinstance(own, dict) for key, value in own.items()}
    if isinstance(local := rope.pop("sliding_attention", None), dict):
        settings["local_rope_theta"] = local.get("rope_theta")
    if isinstance(full := rope.pop("full_attention", None), dict):
        rope |= full
    settings |= {key: rope.pop(key) for key in BESIDE_ROPE if key in rope}
    older_name = rope.pop("type", None)
    kind = _plain(rope.pop("rope_type", None) or older_name or "default")
    return settings | {"rope_scaling": rope | ({} if kind == "default" else {"rope_type": kind})}


def _plain(value: Any) -> Any:
    """Gives a number for a text that spells one, and the usual name of an activation or a kind of rope."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return VALUES.get(value, value)
