"""A folder's tokenizer, special tokens and chat templates, from whichever of their files the loader would take."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from tensorcheck.checkpoints.documents.files import (
    MERGES,
    PROCESSOR_CONFIG,
    SENTENCEPIECE,
    ConfigFiles,
)
from tensorcheck.errors import LimitError, ReadError
from tensorcheck.formats import limits, tokenizers
from tensorcheck.formats.documents import check_present, text_of
from tensorcheck.records.documents import Documents, Kind, Merges, OlderFile, Template, Tokenizer
from tensorcheck.storage.location import Location

TOKENIZER, TOKENIZER_CONFIG, ADDED_TOKENS = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
VOCABULARIES = {TOKENIZER: tokenizers.parse_tokenizer, "vocab.json": tokenizers.parse_ids}
VOCABULARIES |= {"vocab.txt": tokenizers.parse_lines} | dict.fromkeys(SENTENCEPIECE, tokenizers.parse_sentencepiece)
OLDER_FILES: dict[str, Callable[[bytes], object]] = {name: VOCABULARIES[name] for name in ("vocab.json", "vocab.txt")}
OLDER_FILES |= {MERGES: tokenizers.merges_in_lines} | dict.fromkeys(SENTENCEPIECE, bytes)
TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
OF_PROCESSORS = "chat_template.json", PROCESSOR_CONFIG
SPECIAL_TOKENS = "special_tokens_map.json"
OF_A_TOKENIZER = *VOCABULARIES, TOKENIZER_CONFIG, ADDED_TOKENS, SPECIAL_TOKENS, TEMPLATE, *OF_PROCESSORS
DEFAULT = "default"
MAX_ALPHABET = 10_000  # tokens; a smaller vocabulary may be one of single characters, which has no merges


def read_tokenizer(files: ConfigFiles, model_type: str = "") -> Documents:
    """Describes a folder's tokenizer, special tokens and templates, and nothing else of the model."""
    config = files.json(TOKENIZER_CONFIG)
    special = dict(_special_tokens(config | files.json(SPECIAL_TOKENS)))
    if "added_tokens_decoder" in config:  # and then the loader does not look at the older file
        special |= _special_tokens(config)
    tokenizer, templates = _tokenizer(files, config, special, model_type), _templates(files, config)
    sources: dict[Kind, tuple[str, ...]] = {
        "tokenizer": (*VOCABULARIES, TOKENIZER_CONFIG, ADDED_TOKENS),
        "chat template": (TEMPLATE,) if templates else (TEMPLATE, TOKENIZER_CONFIG, *OF_PROCESSORS),
    }
    unreadable = frozenset(kind for kind, names in sources.items() if not files.unusable.isdisjoint(names))
    return Documents(tokenizer=tokenizer, special_tokens=special, templates=templates, unreadable=unreadable)


def _tokenizer(
    files: ConfigFiles, config: Mapping[str, Any], special: Mapping[str, str], model_type: str
) -> Tokenizer | None:
    name, vocabulary = _vocabulary(files)
    added = _added_tokens(config)
    if name != TOKENIZER and (more := files.read(ADDED_TOKENS, tokenizers.parse_ids)):
        added |= more.plain
    if not vocabulary.plain and not vocabulary.added and not added:
        return None
    from tensorcheck.checkpoints.documents.splitting import splitting_of  # which bare weights do without

    # Only Llama's family takes the ids of a SentencePiece model as they are.
    is_exact = bool(vocabulary.plain) and name not in SENTENCEPIECE[1:]
    tokenizer = Tokenizer(files.path(name), vocabulary.plain, added | vocabulary.added, is_exact)
    splitting = splitting_of(tokenizer, vocabulary, config, special, model_type)
    tokenizer = replace(tokenizer, splitting=splitting)
    return replace(tokenizer, in_full=partial(_with_older_files, tokenizer, files.folder))


def _with_older_files(tokenizer: Tokenizer, folder: Location) -> Tokenizer:
    """Adds the files that slow classes and llama.cpp's converter read. Raises ReadError."""
    files = ConfigFiles(folder)
    contents = {name: files.read(name, bytes, limits.MAX_TOKENIZER_BYTES) for name in OLDER_FILES}
    if gap := next((gap for gap in files.gaps if gap.blocking), None):
        raise ReadError(f"{gap.path}: {gap.reason}")
    older = {name: OlderFile(data, OLDER_FILES[name]) for name, data in contents.items() if data is not None}
    return replace(tokenizer, splitting=tokenizer.splitting._replace(older_files=older))


def _vocabulary(files: ConfigFiles) -> tuple[str, tokenizers.Vocabulary]:
    """Gives the name and the contents of the first file of tokens that is there."""
    for name, parse in VOCABULARIES.items():
        vocabulary = files.read(name, parse, limits.MAX_TOKENIZER_BYTES)
        if vocabulary and name == "vocab.json":
            data = files.read(MERGES, partial(_checked_merges, len(vocabulary.plain)), limits.MAX_TOKENIZER_BYTES)
            if MERGES not in files.unusable:
                vocabulary = vocabulary._replace(merges=Merges(data or b"", tokenizers.merges_in_lines))
        if vocabulary or name in files.unusable:
            return name, vocabulary or tokenizers.Vocabulary({}, {})
    return TOKENIZER_CONFIG, tokenizers.Vocabulary({}, {})


def _checked_merges(tokens: int, data: bytes | bytearray) -> bytes:
    """Rejects a merges.txt that was cut short. Most of a BPE's tokens are each made by a merge, which has a line."""
    if data or tokens > MAX_ALPHABET:
        check_present(data)
    if tokens > MAX_ALPHABET and 2 * (lines := data.count(b"\n")) < tokens:
        raise ValueError(f"has only {lines:,} lines for {tokens:,} tokens, so it was cut short")
    return bytes(data)


def lacks_its_vocabulary(files: ConfigFiles, names: Collection[str]) -> bool:
    """Whether a tokenizer's folder has nothing but its configs. ByT5's needs no more."""
    has_only_configs = set(names) <= {TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MERGES}
    kind = files.json(TOKENIZER_CONFIG).get("tokenizer_class")
    return has_only_configs and isinstance(kind, str) and not kind.startswith("ByT5")


def _added_tokens(config: Mapping[str, Any]) -> dict[str, int]:
    """Gives the id of each token that tokenizer_config.json adds."""
    tokens, found = config.get("added_tokens_decoder"), {}
    for key, token in tokens.items() if isinstance(tokens, Mapping) else ():
        with suppress(ValueError, LookupError, TypeError):
            found[str(token["content"])] = int(key)
    return found


def _special_tokens(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Gives the key and the text of each. A token is a text or a record, alone or in a collection."""
    for key, value in config.items():
        if key.endswith("special_tokens") and isinstance(value, dict):
            yield from _special_tokens(value)
        elif key.endswith("special_tokens") and isinstance(value, list):
            yield from _special_tokens({f"extra_{place}_token": token for place, token in enumerate(value)})
        elif key.endswith("_token"):
            text = value.get("content") if isinstance(value, dict) else value
            if isinstance(text, str) and text:
                yield key, text


def _templates(files: ConfigFiles, config: Mapping[str, Any]) -> dict[str, Template]:
    templates = {}
    for name, file, text in islice(_template_texts(files, config), limits.MAX_TEMPLATES):
        from tensorcheck.formats.templates import parse_template  # which imports jinja2

        try:
            templates[name] = parse_template(files.path(file), text)
        except LimitError as error:
            files.leave_out(file, error)
    return templates


def _template_texts(files: ConfigFiles, config: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Gives the name, the file and the text of each. Files of their own win over those inside a config."""
    text = files.read(TEMPLATE, _template_text)
    if text is not None:
        yield DEFAULT, TEMPLATE, text
        with suppress(ReadError):  # it is absent, or on a server that lists no folders
            for name in sorted((files.folder / MORE_TEMPLATES).listing().files):
                file = f"{MORE_TEMPLATES}/{name}"
                if name.endswith(".jinja") and (text := files.read(file, _template_text)) is not None:
                    yield name.removesuffix(".jinja"), file, text
    elif TEMPLATE not in files.unusable:
        own = {name: (TOKENIZER_CONFIG, text) for name, text in _templates_in(config).items()}
        for file in OF_PROCESSORS:
            for name, text in _templates_in(files.json(file)).items():
                if own.setdefault(name, (file, text))[1] != text:
                    own[f"the processor's {name}"] = file, text
        yield from ((name, file, text) for name, (file, text) in own.items())


def _templates_in(config: Mapping[str, Any]) -> dict[str, str]:
    """Gives the templates in a config, which holds one, or several by their names, or a list of records."""
    stated = config.get("chat_template")
    if isinstance(stated, list):
        stated = {str(item.get("name")): item.get("template") for item in stated if isinstance(item, dict)}
    named = stated if isinstance(stated, dict) else {DEFAULT: stated}
    return {name: text for name, text in named.items() if isinstance(text, str) and text}


def _template_text(data: bytes | bytearray) -> str:
    check_present(data)
    return text_of(data)
