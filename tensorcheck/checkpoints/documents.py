"""Reads the configs and tokenizers that lie beside a model's weights, or the metadata of a GGUF file."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.names import saves
from tensorcheck.errors import ForbiddenError, LimitError, ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.documents import InvalidJsonError, check_present, odd_encoding, parse_json
from tensorcheck.formats.registry import GGUF, ONNX, PADDLE
from tensorcheck.patterns import regex
from tensorcheck.records import Cause, Finding, NotChecked, Role, Scope
from tensorcheck.records.documents import Documents, Tokens
from tensorcheck.rules.documents import BAD_CONFIG, RESAVE
from tensorcheck.storage.location import Location

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
OTHER_JSON = "generation_config.json", "special_tokens_map.json", "preprocessor_config.json", "scheduler_config.json"
NOT_JSON = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "merges.txt"
TRAINER_STATE = "trainer_state.json"
GGUF_KEYS = {  # each with the key of a config that means the same
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "num_experts",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
NUMBER = regex(r"[0-9]{1,12}")
Parsed = TypeVar("Parsed")


class ConfigFiles:
    """The documents of one folder. It keeps what is wrong with those that it is asked for."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.findings: list[Finding] = []
        self.gaps: list[NotChecked] = []

    def json(self, name: str) -> dict[str, Any]:
        return self.read(name, parse_json) or {}

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str, parse: Callable[[bytes | bytearray], Parsed], most: int = 0) -> Parsed | None:
        """Gives None if it is absent or cannot be used."""
        path = (self.folder / name).path
        data: bytes | bytearray = b""
        if not self.has(name):
            return None
        try:
            data = (self.folder / name).read(most or limits.MAX_CONFIG_BYTES, "bytes in such a file")
            parsed = parse(data)
        except ReadError as error:
            is_harmless = isinstance(error, ForbiddenError) or (name == TRAINER_STATE and isinstance(error, LimitError))
            self.gaps.append(NotChecked(path=path, reason=str(error), blocking=not is_harmless))
            return None
        except ValueError as error:
            cause = Cause.CUT_SHORT if not data or isinstance(error, InvalidJsonError) else None
            self.findings.append(BAD_CONFIG.finding(f"{name} {error}", path, cause=cause))
            return None
        if name.endswith(".json") and (oddity := odd_encoding(data)):
            problem = f"{name} {oddity}, for which transformers refuses it"
            self.findings.append(BAD_CONFIG.finding(problem, path, severity="warning", advice=RESAVE))
        return parsed

    def check_the_rest(self) -> None:
        """Parses those that no rule looks into."""
        for name in *OTHER_JSON, TRAINER_STATE:
            self.json(name)
        for name in NOT_JSON:
            self.read(name, _unless_empty, limits.MAX_TOKENIZER_BYTES)

    def tokens(self) -> Tokens | None:
        """A fast tokenizer takes the tokens that its config adds too."""
        name, plain, added = TOKENIZER, 0, _by_id(self.json(TOKENIZER_CONFIG).get("added_tokens_decoder"))
        if self.has(TOKENIZER):
            from tensorcheck.formats.tokenizers import parse_tokenizer

            plain, own = self.read(TOKENIZER, parse_tokenizer, limits.MAX_TOKENIZER_BYTES) or (0, {})
            added |= own
        else:
            added |= {number: token for token, number in self.json("added_tokens.json").items() if type(number) is int}
            if vocabulary := self.json(name := "vocab.json"):
                plain = _bound(vocabulary.values())
            else:
                plain = self.read(name := "vocab.txt", _lines) or 0
        path = (self.folder / (name if plain else TOKENIZER_CONFIG)).path
        return Tokens(path, plain, added) if plain or added else None


def with_documents(checkpoint: Checkpoint) -> Checkpoint:
    """Gives it with what describes it, and with what is wrong with those files."""
    group = checkpoint.group
    if not group or not checkpoint.files or not checkpoint.is_whole or group.role not in Scope.MODELS.value:
        return checkpoint
    first, stem, files = checkpoint.files[0], group.stem, ConfigFiles(group.folder)
    if first.format is GGUF:
        return checkpoint.but(documents=Documents(_of_gguf(first.header.metadata), "the metadata"))
    if saves.DESCRIBED_AS_AN_ADAPTER.fullmatch(stem):
        documents = Documents(adapter_config=files.json(saves.ADAPTER_CONFIG))
    elif saves.DESCRIBED_BY_CONFIG.fullmatch(stem):
        is_declared = bool(checkpoint.quantised.weights) and any(map(files.has, saves.QUANTISATION))
        documents = Documents(files.json(saves.CONFIG), declares_quantisation=is_declared)
    else:
        return checkpoint
    if documents.config and first.format in (ONNX, PADDLE):
        reason = f"whether it fits {saves.CONFIG}: an exported graph has names of its own"
        files.gaps.append(NotChecked(path=checkpoint.path, reason=reason, blocking=False))
        documents = replace(documents, config={})
    if documents.config or documents.adapter_config or (group.folder.is_local and _has_json(group.folder)):
        documents = replace(documents, tokens=files.tokens())
        files.check_the_rest()
    findings = (*checkpoint.findings, *(files.findings if group.role is Role.WEIGHTS else ()))
    return checkpoint.but(documents=documents, findings=findings, not_checked=(*checkpoint.not_checked, *files.gaps))


def read_config(location: Location) -> dict[str, Any] | NotChecked:
    """For a reader that leaves its faults to `bad-config`."""
    files = ConfigFiles(location.parent)
    if (config := files.read(location.name, parse_json)) is not None:
        return config
    causes = [*(gap.reason for gap in files.gaps), *(finding.problem for finding in files.findings), "it is absent"]
    return NotChecked(path=location.path, reason=causes[0], blocking=False)


def of_a_pipeline(folder: Location) -> ConfigFiles:
    """Checks a folder of a pipeline that has no weights: its top, a tokenizer or a scheduler."""
    files = ConfigFiles(folder)
    files.json(saves.PIPELINE_INDEX)
    files.tokens()
    files.check_the_rest()
    return files


def _has_json(folder: Location) -> bool:
    """A store may have 100,000 folders with nothing but weights, and each would cost a dozen calls."""
    try:
        return any(name.endswith(".json") for name in os.listdir(folder.path or os.curdir))
    except OSError:
        return True


def _of_gguf(metadata: Mapping[str, str]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture", "")
    if metadata.get("general.type", "model") != "model":  # an adapter, a projector or an importance matrix
        return {}
    stated = ((key, metadata.get(f"{architecture}.{own}", "")) for own, key in GGUF_KEYS.items())
    config: dict[str, Any] = {key: int(text) for key, text in stated if NUMBER.fullmatch(text)}
    if architecture == "qwen":  # which states twice the width that it has
        config.pop("intermediate_size", None)
    if tokens := re.fullmatch(r"\[([0-9,]+) items\]", metadata.get("tokenizer.ggml.tokens", "")):
        config.setdefault("vocab_size", int(tokens[1].replace(",", "")))
    return config


def _by_id(tokens: object) -> dict[int, str]:
    found = {}
    for key, token in tokens.items() if isinstance(tokens, Mapping) else ():
        with suppress(ValueError, LookupError, TypeError):
            found[int(key)] = str(token["content"])
    return found


def _bound(ids: Iterable[object]) -> int:
    return max((number for number in ids if type(number) is int), default=-1) + 1


def _lines(data: bytes | bytearray) -> int:
    check_present(data)
    return data.rstrip(b"\r\n").count(b"\n") + 1


def _unless_empty(data: bytes | bytearray) -> None:
    """A tokenizer of single characters has no merges."""
    if data:
        check_present(data)
