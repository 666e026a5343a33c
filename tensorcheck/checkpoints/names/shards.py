"""The names of shards and of their index."""

import os
import re
from typing import NamedTuple

from tensorcheck.checkpoints.ranks import is_rank_name
from tensorcheck.formats.registry import SAFETENSORS
from tensorcheck.patterns import regex

_OF = "-of-"  # between a shard's number and their count
_SAFETENSORS = "|".join(map(re.escape, SAFETENSORS.suffixes))
_SUFFIX = rf"(?:{_SAFETENSORS}|\.bin|\.pth?|\.gguf)"  # those that libraries give to shards
_SHARD = regex(rf"(.*-)(\d{{1,9}})({_OF}(\d{{1,9}})(?:\.[^.]+)?{_SUFFIX})", re.IGNORECASE | re.DOTALL | re.ASCII)
_INDEX = regex(rf"(?!\._).*{_SUFFIX}\.index(\.[^.]+)?\.json", re.IGNORECASE | re.DOTALL)
_DECORATION = regex(rf"-(\d+|\*){_OF}\d+|\.safetensors(\.index)?|{_SUFFIX}(\.index|\Z)|\.json\Z")
KERAS_INDEX = ".weights.json"
KERAS_FIRST_SHARD = "_00000.weights.h5"
_OF_KERAS = regex(r"(?sa)(.+)_\d{5}\.weights\.h5|(.+)\.weights\.json")


class ShardSplit(NamedTuple):
    """One way in which a checkpoint was cut into files: their names, but for the number."""

    before: str
    after: str
    shards: int


def split_of(name: str) -> tuple[ShardSplit, int] | None:
    """The split of which a file is a shard, and its number."""
    match = _SHARD.fullmatch(name) if _OF in name.lower() else None
    return (ShardSplit(match[1], match[3], int(match[4])), int(match[2])) if match and not is_rank_name(name) else None


def is_index_name(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def keras_stem_of(name: str) -> str | None:
    """What Keras's index and its shards have in common, if the name may be one of theirs."""
    match = _OF_KERAS.fullmatch(name)
    return match and (match[1] or match[2])


def index_names(stem: str, suffix: str) -> tuple[str, str]:
    """The names that the index of such shards may have. Loaders write the second, where a variant comes late."""
    name, variant = os.path.splitext(stem)
    return f"{stem}{suffix}.index.json", f"{name}{suffix}.index{variant}.json"


def stem_of(name: str) -> str:
    """What a checkpoint's shards, its index and its unsharded file have in common: `model`, or `model.fp16`."""
    return _DECORATION.sub("", name.lower())
