"""The files that hold a vocabulary. Each parser gives a `Vocabulary`, or raises ValueError with a phrase."""

import base64
import json
import struct
from collections.abc import Mapping, Sequence
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from tensorcheck.formats.documents import check_present, parse_json, text_of
from tensorcheck.records.documents import TABLE_TRAIT, WHOLE_PIECES, Merges
from tensorcheck.words import crc_name

# In SentencePiece's protobuf, a piece is a text and a score, and then a type unless it is an ordinary one.
PIECE, NORMALIZER = 0x0A, 0x1A  # the tags of those fields
RULE_NAME, TABLE = b"\x0a", b"\x12"  # the tags of the normalizer's first two
SCORE, CONTROL_TYPES, USER_DEFINED = struct.Struct("<xf"), (b"\x18\x02", b"\x18\x03"), b"\x18\x04"


class Vocabulary(NamedTuple):
    """A file's tokens with their ids, and what else it says of how a text is split."""

    plain: dict[str, int]
    added: dict[str, int]
    steps: Mapping[str, Any] = {}  # as the file spells them
    merges: Merges | None = None
    scores: Sequence[float] = ()  # of the tokens, by their ids


def parse_tokenizer(data: bytes | bytearray) -> Vocabulary:
    """Reads tokenizer.json, which may take 30 MB. msgspec checks all of it, and builds only what is needed."""
    import msgspec

    class Added(msgspec.Struct):
        id: int
        content: str
        lstrip: Any = False
        rstrip: Any = False
        single_word: Any = False
        normalized: Any = True
        special: Any = False

    class Tokenizer(msgspec.Struct):
        model: dict[str, msgspec.Raw]
        added_tokens: list[Added] = []
        normalizer: Any = None
        pre_tokenizer: Any = None
        post_processor: Any = None

    check_present(data)
    decode = msgspec.json.decode
    try:
        is_plain = json.detect_encoding(bytes(data[:4])) == "utf-8"
        tokenizer = decode(data if is_plain else text_of(data), type=Tokenizer)
        merges = bytes(tokenizer.model.pop("merges", b""))
        words = decode(tokenizer.model.pop("vocab", b"[]"), type=dict[str, int] | list[tuple[str, float]])
        model = {key: decode(value) for key, value in tokenizer.model.items()}
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not a tokenizer's JSON: {error}") from None
    added = {token.content: token.id for token in tokenizer.added_tokens}
    steps = msgspec.structs.asdict(tokenizer) | {"added_tokens": msgspec.to_builtins(tokenizer.added_tokens)}
    if isinstance(words, list):  # of Unigram, whose ids are the places
        steps["model"] = {"type": "Unigram"} | model
        return Vocabulary(
            dict(zip(map(itemgetter(0), words), count())), added, steps, None, [*map(itemgetter(1), words)]
        )
    steps["model"] = {"type": "BPE" if merges else "WordPiece"} | model  # older files do not name it
    return Vocabulary(words, added, steps, Merges(merges, _merges_in_json) if merges else None)


def _merges_in_json(data: bytes) -> list[str]:
    """Parses a list of merges, which are strings in older files and pairs in newer ones. A broken one gives none."""
    import msgspec

    try:
        merges = msgspec.json.decode(data, type=list[str | tuple[str, str]])
    except (msgspec.DecodeError, ValueError):
        return []
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def merges_in_lines(data: bytes) -> list[str]:
    """Parses merges.txt."""
    lines = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").split("\n")
    return [line for line in lines if line and not line.startswith("#version")]


def parse_ids(data: bytes | bytearray) -> Vocabulary:
    """Reads vocab.json or added_tokens.json."""
    return Vocabulary({token: number for token, number in parse_json(data).items() if type(number) is int}, {})


def parse_lines(data: bytes | bytearray) -> Vocabulary:
    """Reads vocab.txt. Tokens may be characters at which `splitlines` would split too."""
    check_present(data)
    return Vocabulary(dict(zip(text_of(data).replace("\r\n", "\n").rstrip("\n").split("\n"), count())), {})


def parse_sentencepiece(data: bytes | bytearray) -> Vocabulary:
    """Reads a SentencePiece model, whose control pieces count as added. Another kind, as tiktoken's, gives none."""
    from tensorcheck.formats.protobuf import varint

    check_present(data)
    if data[0] != PIECE:
        return Vocabulary({}, {})
    plain, added, scores = dict[str, int](), dict[str, int](), list[float]()
    steps: dict[str, Any] = {TABLE_TRAIT: None}
    tag, stop = PIECE, 0
    try:
        while stop < len(data):
            size, start = varint(data, stop + 1)
            tag, stop = data[stop], start + size
            if tag == PIECE:
                length, start = varint(data, start + 1)
                end = start + length
                text, kind = data[start:end].decode(), data[end + SCORE.size : stop]
                tokens = added if kind in CONTROL_TYPES else plain
                tokens[text] = len(scores)
                if kind == USER_DEFINED:
                    steps.setdefault(WHOLE_PIECES, []).append(text)
                scores += SCORE.unpack_from(data, end) if end + SCORE.size <= stop else [0.0]
            elif tag == NORMALIZER:
                steps["normalizer_spec"] = crc_name(data[start:stop])
                steps[TABLE_TRAIT] = _table_in(data[start:stop])
        is_whole = tag != PIECE and stop == len(data)  # the trainer's settings follow the pieces
    except (IndexError, ValueError, struct.error):
        is_whole = False
    if not is_whole:
        raise ValueError("is a SentencePiece model that is cut short or damaged")
    return Vocabulary(plain, added, steps, None, scores)


def _table_in(normalizer: bytes | bytearray) -> str | None:
    """Names the table by which a SentencePiece model replaces characters, if it has one."""
    from tensorcheck.formats.protobuf import varint

    if normalizer.startswith(RULE_NAME):
        size, start = varint(normalizer, 1)
        normalizer = normalizer[start + size :]
    if not normalizer.startswith(TABLE):
        return None
    size, start = varint(normalizer, 1)
    return crc_name(base64.b64encode(normalizer[start : start + size])) if size else None
