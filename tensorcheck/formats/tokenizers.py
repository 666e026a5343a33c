"""tokenizer.json, which may take 30 MB. msgspec checks all of it, and builds only what is needed."""

import json

import msgspec

from tensorcheck.formats.documents import check_present, odd_encoding


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw] = []  # the latter for Unigram, whose ids are the places


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


def parse_tokenizer(data: bytes | bytearray) -> tuple[int, dict[int, str]]:
    """Gives a bound on the ids of its vocabulary, and the added tokens. Raises ValueError with a phrase."""
    check_present(data)
    try:
        text = data.decode(json.detect_encoding(bytes(data[:4]))) if odd_encoding(data) else data
        tokenizer = msgspec.json.decode(text, type=_Tokenizer)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not a tokenizer's JSON: {error}") from None
    vocabulary = tokenizer.model.vocab
    bound = max(vocabulary.values(), default=-1) + 1 if isinstance(vocabulary, dict) else len(vocabulary)
    return bound, {token.id: token.content for token in tokenizer.added_tokens}
