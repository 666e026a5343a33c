"""Configs and tokenizers, parsed as strictly as their loaders parse them. Each raises ValueError with a phrase."""

import json
from typing import Any

from tensorcheck.formats import impostors, limits


class InvalidJsonError(ValueError):
    """A document does not parse, as happens to one that was cut short."""


def parse_json(data: bytes | bytearray, is_a_config: bool = True) -> dict[str, Any]:
    """Parses a JSON object, in which Python's `NaN` and `Infinity` are allowed."""
    check_present(data)
    if is_a_config:
        limits.check_document(data)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidJsonError(f"is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("is not a JSON object")
    return document


def text_of(data: bytes | bytearray) -> str:
    try:
        return data.decode(json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError as error:
        raise ValueError(f"is not text: {error}") from None


def check_present(data: bytes | bytearray) -> None:
    """Rejects what a failed download leaves in a file's place, such as a Git LFS pointer or a web page."""
    start = bytes(data[:4096])
    if kind := impostors.identify(start, impostors.NOT_WEIGHTS[:-1]):  # the last of which is JSON
        raise ValueError(f"is {kind}")


def odd_encoding(data: bytes | bytearray) -> str | None:
    """Says what keeps a loader, which opens it as plain UTF-8, from reading it."""
    encoding = json.detect_encoding(bytes(data[:4]))
    if encoding == "utf-8":
        return None
    return "begins with a BOM" if encoding == "utf-8-sig" else f"is in {encoding.upper()}"
