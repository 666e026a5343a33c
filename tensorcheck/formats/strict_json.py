"""JSON as strictly as the safetensors library reads it, which is more strictly than Python does."""

import json
import re
from collections import Counter
from typing import Any, NoReturn

MAX_DEPTH = 127
MAX_NUMBER = 1.797693134862315e308  # whether the library overflows on the last four floats depends on their spelling
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_MINUS_ZERO = re.compile(rb"-0\s*[,\]]")


class Repeats(dict[str, Any]):
    """An object in which some keys came more than once. The last value of each is kept."""

    pairs: list[tuple[str, Any]]


def parse(data: bytes | bytearray) -> Any:
    """Parses a header. Raises ValueError, with a phrase that completes "the header ..."."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at byte {error.start:,}") from None
    if text.startswith("\ufeff"):
        raise ValueError("begins with a byte order mark")
    try:
        value = json.loads(
            text,
            object_pairs_hook=_object,
            parse_constant=_refuse_constant,
            parse_int=_integer if has_minus_zero(data) else None,
        )
    except json.JSONDecodeError as error:
        cause = "zero bytes" if text.startswith("\0", error.pos) else error.msg.lower().removesuffix(" at")
        raise ValueError(f"is not valid JSON: {cause} at character {error.pos:,}") from None
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {str(error).partition(':')[0]}") from None
    if _SURROGATE_ESCAPE.search(text):
        check(value)
    return value


def has_minus_zero(data: bytes | bytearray) -> bool:
    """Whether it may hold -0, which the library takes for a float and other parsers for an integer."""
    return b"-" in data and bool(_MINUS_ZERO.search(data))


def check(value: Any, depth: int = 1) -> None:
    """Refuses what `parse` lets through for speed. Call it on any part whose types are not otherwise checked."""
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("holds half of a UTF-16 surrogate pair")
    if isinstance(value, int | float) and not abs(value) <= MAX_NUMBER:
        raise ValueError("holds a number that is out of range")
    if isinstance(value, list | dict):
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} deep")
        for part in value if isinstance(value, list) else (part for pair in pairs(value) for part in pair):
            check(part, depth + 1)


def pairs(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """All of an object's members, the overridden ones too."""
    return value.pairs if isinstance(value, Repeats) else list(value.items())


def repeated_keys(value: dict[str, Any]) -> list[str]:
    if not isinstance(value, Repeats):
        return []
    return [key for key, times in Counter(key for key, _ in value.pairs).items() if times > 1]


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(members)
    if len(value) < len(members):
        value = Repeats(value)
        value.pairs = members
    return value


def _integer(text: str) -> float:
    return -0.0 if text == "-0" else int(text)


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"a bare {word}")
