"""The index of a sharded checkpoint."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorcheck.formats import limits

LARGE_INDEX_BYTES = 1 << 20


def parse_index(data: bytes | bytearray) -> tuple[dict[str, list[str]], int | None]:
    """Gives each file's tensors, and the total size. Raises ValueError, with a phrase that follows "the index"."""
    limits.check_index(data)
    try:
        index = _decoded(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}" if data else "is empty") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not homes or set(map(type, homes.values())) != {str}:
        raise ValueError("has no weight_map from the names of tensors to the names of files")
    metadata = index.get("metadata")
    size = metadata.get("total_size") if isinstance(metadata, dict) else None
    names = defaultdict(list)
    for name, home in homes.items():
        names[home].append(name)
    return names, size if type(size) is int else None


def _decoded(data: bytes | bytearray) -> Any:
    """Parses a large index with msgspec, which makes no copy. What it refuses, the loaders' parser may still take."""
    if len(data) >= LARGE_INDEX_BYTES:
        import msgspec

        with suppress(ValueError):
            return msgspec.json.decode(data)
    return json.loads(data)


def encode_index(homes: Mapping[str, str], total_size: int, older: bytes | bytearray) -> bytes:
    """Spells it as transformers does, and keeps the other metadata of an older index that can still be read."""
    metadata = {}
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        metadata = {**json.loads(older)["metadata"]}
    index = {"metadata": metadata | {"total_size": total_size}, "weight_map": homes}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()
