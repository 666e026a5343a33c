"""Files of which each rank of a job writes its own, and each of which is a checkpoint by itself."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

from tensorcheck.formats.registry import folder_format_of
from tensorcheck.paths import slashed
from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.storage.location import Location
from tensorcheck.words import counted, listed

# Each group is a rank's number along an axis. `of` says how many there are along the axis `model`.
_PADDED = (  # these write their numbers with zeros in front
    r"(zero_pp_rank_(?P<data>\d{1,6})_)?mp_rank_(?P<model>\d{1,6})_\w+_states\.pt\Z",  # DeepSpeed
    r"mp_rank_(?P<model>\d\d)(_(?P<pipeline>\d{3}))?(_\d{3})?/model_(optim_)?rng\.pt\Z",  # Megatron
    r"(\A|/)consolidated\.(?P<model>\d\d)\.pth\Z",
)
_OF_VLLM = r"-rank-(?P<model>\d{1,6})-part-(?P<part>\d{1,6})\.safetensors\Z"
_UNPADDED = (
    r"tp(-rank)?-(?P<model>\d{1,6})-of-(?P<of>\d{1,6})[^/]*\Z",  # nanotron
    r"pp-rank-\d+-of-\d+[^/]*\Z",
    _OF_VLLM,
    r"world_size_(?P<of>\d{1,6})_rank_(?P<model>\d{1,6})\.pt\Z",  # verl
)
_PATTERNS = [regex(pattern, re.ASCII) for pattern in (*_PADDED, *_UNPADDED)]
MAX_TRIED = 1024  # neighbours on each side
SERVED = regex(f".*{_OF_VLLM}", re.ASCII | re.DOTALL)  # vLLM copies the old index beside them


def is_rank_name(path: str) -> bool:
    return _match(path) is not None or bool(folder_format_of(os.path.basename(path)))


def lost_neighbours(file: Location, world_sizes: Mapping[str, int]) -> Iterator[Finding]:
    """Reports the ranks that are missing just before this one, and those after it if it is the last that is there."""
    if not (found := _match(file.path)):
        return

    def missing(axis: str, numbers: range) -> list[str]:
        digits = len(found[axis]) if found.re.pattern in _PADDED and axis != "data" else 1
        paths = (f"{file.path[: found.start(axis)]}{n:0{digits}}{file.path[found.end(axis) :]}" for n in numbers)
        return list(takewhile(lambda path: not file.at(path).exists(), paths))

    numbers = {axis: int(number) for axis, number in found.groupdict().items() if number is not None}
    stated_size, lost = numbers.pop("of", 0), []
    for axis, number in numbers.items():
        size = stated_size or world_sizes.get(axis, 0)
        before, after = range(number)[::-1][:MAX_TRIED], range(number + 1, size)[:MAX_TRIED]
        lost += missing(axis, before)[::-1]
        later = missing(axis, after)
        if len(later) == len(after):
            lost += later
    if lost:
        names = [file.at(path).way_from(file.parent).removeprefix("../") for path in lost]
        yield MISSING_SHARD.finding(f"The save lacks {counted(len(lost), 'other rank')}: {listed(names)}", file.path)


def _match(path: str) -> re.Match[str] | None:
    if "rank" not in path and "tp-" not in path and "consolidated" not in path:  # as most have not
        return None
    return next(filter(None, (pattern.search(slashed(path)) for pattern in _PATTERNS)), None)
