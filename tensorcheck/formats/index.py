"""The index of a sharded checkpoint."""

import json
from collections.abc import Mapping
from contextlib import suppress

from tensorcheck.formats import limits


def parse_index(data: bytes | bytearray) -> tuple[dict[str, str], int | None]:
    """Each tensor's file, and the total size. Raises ValueError, with a phrase that completes "the index ..."."""
    limits.check_index(data)
    try:
        index = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}" if data else "is empty") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not homes or not all(isinstance(file, str) for file in homes.values()):
        raise ValueError("has no weight_map from the names of tensors to the names of files")
    size = metadata.get("total_size") if isinstance(metadata := index.get("metadata"), dict) else None
    return homes, size if isinstance(size, int) else None


def encode_index(homes: Mapping[str, str], total_size: int, older: bytes | bytearray) -> bytes:
    """Spells it as transformers does, and keeps the other metadata of an older index that can still be read."""
    metadata = {}
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        metadata = {**json.loads(older)["metadata"]}
    index = {"metadata": metadata | {"total_size": total_size}, "weight_map": homes}
    return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()
