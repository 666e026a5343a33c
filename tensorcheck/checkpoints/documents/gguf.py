"""Translates a GGUF file's metadata, which is its config and its tokenizer, into transformers' terms."""

import json
import struct
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.documents.settings import settings_of
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Header
from tensorcheck.formats.gguf import ARRAY, NUMBERS
from tensorcheck.formats.limits import MAX_GGUF_BYTES
from tensorcheck.patterns import regex
from tensorcheck.records.documents import (
    CONTROL,
    USER_DEFINED,
    Documents,
    Merges,
    Splitting,
    Template,
    TokenId,
    Tokenizer,
)

KEYS = {  # each with the key of a config that means the same
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "expert_count": "num_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "local_rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
ROLES = {"bos": "bos", "eos": "eos", "eot": "eos", "eom": "eos", "padding": "pad"}
NO_TOKEN = 2**32 - 1  # which is -1
SCALED_BY_TENSORS = "rope_freqs.weight", "rope_factors_long.weight"
ADD_BOS_BY_DEFAULT = (  # of the pre-tokenizers
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"),
    *("tekken", "tekken-num3", "chameleon", "nemotron-3.5-embed"),
)
TEMPLATE = "tokenizer.chat_template"
NORMAL, TOKEN_TYPES = 1, {2: "unknown", 3: CONTROL, 4: USER_DEFINED, 5: "unused", 6: "byte"}
KEPT_WHOLE = "unknown", CONTROL, USER_DEFINED
PADDING = regex(r"\[PAD[0-9]+\]")


def describe(file: CheckpointFile, names: Collection[str]) -> Documents:
    """Describes a model whose tensors have these `names`. Raises LimitError for a template that is too long."""
    path, header, metadata = file.path, file.header, file.header.metadata
    if metadata.get("general.type", "model") != "model":  # an adapter, a projector or an importance matrix
        return Documents()
    config = _config(metadata, len(header.tokens), names)
    ids = []
    for name, role in ROLES.items():
        key = f"tokenizer.ggml.{name}_token_id"
        number = _value(metadata.get(key, ""))
        if type(number) is int and number >= 0 and number != NO_TOKEN:
            ids.append(TokenId(path, key, role, number))
    has_sizes = not config.keys().isdisjoint((*KEYS.values(), "vocab_size"))
    return Documents(
        config=config if has_sizes else {},
        config_name="the metadata",
        settings=settings_of(
            config | {"model_type": metadata.get("general.architecture")} if has_sizes else {}, "llama.cpp"
        ),
        generates_text=True,
        token_ids=ids,
        stops=frozenset(own.number for own in ids if own.role == "eos") or None,
        tokenizer=_tokenizer(file),
        templates=_templates(path, metadata),
    )


def _config(metadata: Mapping[str, str], tokens: int, names: Collection[str]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture", "")
    own = {key.partition(".")[2]: text for key, text in metadata.items() if key.startswith(f"{architecture}.")}
    config = {KEYS.get(key, key): _value(text) for key, text in own.items()}
    if tokens:
        config.setdefault("vocab_size", tokens)
    if architecture == "qwen":  # which states twice the width that it has
        config.pop("intermediate_size", None)
    if config.get("attention.causal") is False:  # and then the two libraries measure a window differently
        config.pop("sliding_window", None)
    layers, extra = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if type(layers) is type(extra) is int:  # the count includes the prediction layers, which may be left out
        config["num_hidden_layers"] -= extra
    kind, factor = config.pop("rope.scaling.type", "none"), config.pop("rope.scaling.factor", None)
    if kind != "none":
        config["rope_scaling"] = {"rope_type": kind, "factor": factor}
    elif any(name in names for name in SCALED_BY_TENSORS):
        config["rope_scaling"] = {"rope_type": "by a tensor"}
    return config


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text


def _tokenizer(file: CheckpointFile) -> Tokenizer | None:
    """Gives the vocabulary as it was before the converter padded it and respelled WordPiece's tokens."""
    header = file.header
    words = _decoded(header.tokens)
    ids = dict(zip(words, count()))
    for word in list(filter(PADDING.fullmatch, ids)):
        del ids[word]
    if header.metadata.get("tokenizer.ggml.model") == "bert":
        ids = {_as_a_wordpiece(word): number for word, number in ids.items()}
    tokenizer = Tokenizer(file.path, ids, {}, reserved=len(words), splitting=_splitting(header))
    return replace(tokenizer, in_full=partial(_with_types_and_scores, tokenizer, file)) if words else None


def _with_types_and_scores(tokenizer: Tokenizer, file: CheckpointFile) -> Tokenizer:
    """Reads the header again, for the long arrays of numbers that a scan passes over."""
    header = file.header
    size = min([MAX_GGUF_BYTES, *(tensor.extents[0].offset for tensor in header.tensors)])
    with file.location.open() as opened:
        data = opened.read(0, min(size, opened.size))
    numbers = _array(data, "tokenizer.ggml.token_type", header) or [NORMAL] * len(header.tokens)
    types = {
        token: TOKEN_TYPES.get(numbers[place], "undefined")
        for token, place in tokenizer.plain.items()
        if numbers[place] != NORMAL
    }
    added = {token: tokenizer.plain[token] for token, kind in types.items() if kind in KEPT_WHOLE}
    splits_by_scores = header.metadata.get("tokenizer.ggml.model") in ("llama", "t5")
    scores = (_array(data, "tokenizer.ggml.scores", header) or [0.0] * len(numbers)) if splits_by_scores else ()
    return replace(tokenizer, added=added, splitting=tokenizer.splitting._replace(token_types=types, scores=scores))


def _array(data: bytes | bytearray, key: str, header: Header) -> Sequence[Any]:
    """Gives the array that has a number for each token, or nothing if the metadata lacks its key."""
    if key not in header.metadata:
        return ()
    entry = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", ARRAY)
    _, _, rest = data.partition(entry)
    with suppress(struct.error, KeyError):
        kind, length = struct.unpack_from("<IQ", rest)
        if length >= len(header.tokens):
            return struct.unpack_from(f"<{len(header.tokens)}{NUMBERS[kind]}", rest, struct.calcsize("<IQ"))
    raise ReadError(f"{key} does not have a number for each token; convert the model again")


def _splitting(header: Header) -> Splitting:
    """Describes how llama.cpp splits a text. Its steps are built in, and the metadata only chooses among them."""

    def stated(key: str, default: object = None) -> Any:
        text = header.metadata.get(f"tokenizer.ggml.{key}")
        return default if text is None else _value(text)

    kind = stated("model")
    options = {f"tokenizer.ggml.{key}": stated(key, "default") for key in ("model", "pre")}
    # For the other kinds, the converter or llama.cpp decides what is added, whatever the original does.
    prefix = "" if kind in ("llama", "gpt2", "t5") else "tokenizer.ggml."
    adds_by_default = {"bos": kind == "llama" or stated("pre") in ADD_BOS_BY_DEFAULT, "eos": kind == "t5"}
    for role, default in adds_by_default.items():
        options[f"{prefix}add_{role}_token"] = is_added = stated(f"add_{role}_token", default)
        if is_added:
            options[f"{prefix}the id of {role}_token"] = stated(f"{role}_token_id")
    if kind != "gpt2":
        options["add_prefix_space"] = stated("add_space_prefix", kind == "llama" or None)
    merges = Merges(header.merges, _decoded) if kind == "gpt2" else None
    return Splitting(options={key: value for key, value in options.items() if value is not None}, merges=merges)


def _decoded(texts: Sequence[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]


def _as_a_wordpiece(word: str) -> str:
    """Respells a token: GGUF marks the pieces that begin a word, and WordPiece those that go on."""
    is_special = len(word) > 2 and word[0] + word[-1] in ("[]", "<>")
    return word[1:] if word.startswith("▁") else word if is_special else f"##{word}"


def _templates(path: str, metadata: Mapping[str, str]) -> dict[str, Template]:
    texts = {key[len(TEMPLATE) + 1 :]: text for key, text in metadata.items() if f"{key}.".startswith(f"{TEMPLATE}.")}
    if not texts:
        return {}
    from tensorcheck.formats.templates import parse_template  # which imports jinja2

    return {name or "default": parse_template(path, text) for name, text in texts.items() if text}
