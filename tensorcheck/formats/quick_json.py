"""Decodes a safetensors header quickly, if it is spelled as the library spells one. It judges no tensor."""

import re
from typing import Annotated

import msgspec

from tensorcheck.formats import strict_json

Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MAP_OR_NULL = rb'null|\{(?:%b|[^"}])*+\}' % _STRING


class TensorEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


QUOTES = 2 * (2 + len(TensorEntry.__struct_fields__))  # of a tensor: around its name, its dtype, and each key


def decode(text: bytes | bytearray, metadata_key: str) -> tuple[dict[str, TensorEntry], dict[str, str]] | None:
    """Gives the entries and the metadata, or None if `strict_json` might read anything else in the text."""
    leading = re.match(rb'\{"%b": ?(%b), ?(?=")' % (metadata_key.encode(), _MAP_OR_NULL), text)
    rest = b"{" + memoryview(text)[leading.end() :] if leading else text
    try:
        metadata = msgspec.json.decode(leading[1], type=dict[str, str] | None) if leading else None
        entries = msgspec.json.decode(rest, type=dict[str, TensorEntry])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    # A key that is repeated or unknown leaves no other trace than its quotes.
    escaped_quotes = rest.replace(b"\\\\", b"").count(b'\\"') if b"\\" in rest else 0
    is_exact = rest.count(b'"') - escaped_quotes == QUOTES * len(entries) and metadata_key not in entries
    return (entries, metadata or {}) if is_exact and not strict_json.has_minus_zero(rest) else None
