"""The files that hold a vocabulary. Each parser gives a `Vocabulary`, or raises ValueError with a phrase."""

import json
from itertools import count
from operator import itemgetter
from typing import NamedTuple

from tensorcheck.formats.documents import check_present, parse_json, text_of

# In SentencePiece's protobuf, a piece is a text and a score, and then a type unless it is an ordinary one.
PIECE, SCORE_BYTES, CONTROL_TYPES = 0x0A, 5, (b"\x18\x02", b"\x18\x03")


class Vocabulary(NamedTuple):
    plain: dict[str, int]
    added: dict[str, int]


def parse_tokenizer(data: bytes | bytearray) -> Vocabulary:
    """Reads tokenizer.json, which may take 30 MB. msgspec checks all of it, and builds only what is needed."""
    import msgspec

    class Added(msgspec.Struct):
        id: int
        content: str

    class Model(msgspec.Struct):
        vocab: dict[str, int] | list[tuple[str, float]] = []  # the latter for Unigram, whose ids are the places

    class Tokenizer(msgspec.Struct):
        model: Model
        added_tokens: list[Added] = []

    check_present(data)
    try:
        is_plain = json.detect_encoding(bytes(data[:4])) == "utf-8"
        tokenizer = msgspec.json.decode(data if is_plain else text_of(data), type=Tokenizer)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not a tokenizer's JSON: {error}") from None
    words = tokenizer.model.vocab
    plain = words if isinstance(words, dict) else dict(zip(map(itemgetter(0), words), count()))
    return Vocabulary(plain, {token.content: token.id for token in tokenizer.added_tokens})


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
    vocabulary, tag, stop, number = Vocabulary({}, {}), PIECE, 0, 0
    if data[0] != PIECE:
        return vocabulary
    try:
        while stop < len(data):
            size, start = varint(data, stop + 1)
            tag, stop = data[stop], start + size
            if tag == PIECE:
                length, start = varint(data, start + 1)
                if (end := start + length) > len(data):
                    break
                tokens = vocabulary.added if data[end + SCORE_BYTES : stop] in CONTROL_TYPES else vocabulary.plain
                tokens[data[start:end].decode()] = number
            number += 1
    except (IndexError, ValueError):
        tag = PIECE
    if tag == PIECE or stop > len(data):  # the trainer's settings follow the pieces
        raise ValueError("is a SentencePiece model that is cut short or damaged")
    return vocabulary
