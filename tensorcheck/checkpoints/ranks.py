"""Files of which each rank of a job writes its own, and each of which is a checkpoint by itself."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from tensorcheck.formats.registry import folder_format_of
from tensorcheck.paths import slashed
from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.storage.location import Location
from tensorcheck.words import counted, listed

# Each group is a rank's number along an axis. `of` says how many there are along the axis `model`.
_PATTERNS = [
    regex(pattern, re.ASCII)
    for pattern in (
        r"(zero_pp_rank_(?P<data>\d{1,6})_)?mp_rank_(?P<model>\d{1,6})_\w+_states\.pt\Z",  # DeepSpeed
        r"mp_rank_(?P<model>\d\d)(_(?P<pipeline>\d{3}))?(_\d{3})?/model_(optim_)?rng\.pt\Z",  # Megatron
        r"tp(-rank)?-(?P<model>\d{1,6})-of-(?P<of>\d{1,6})[^/]*\Z",  # nanotron
        r"pp-rank-\d+-of-\d+[^/]*\Z",
        r"-rank-(?P<model>\d{1,6})-part-(?P<part>\d{1,6})\.safetensors\Z",  # vLLM
        r"world_size_(?P<of>\d{1,6})_rank_(?P<model>\d{1,6})\.pt\Z",  # verl
        r"(\A|/)consolidated\.(?P<model>\d\d)\.pth\Z",
    )
]
MAX_TRIED = 1024  # neighbours on each side
_PADDED = [_PATTERNS[place].pattern for place in (0, 1, -1)]  # which write their numbers with zeros in front
SERVED = regex(r".*-rank-\d+-part-\d+\.safetensors", re.ASCII | re.DOTALL)  # vLLM copies the old index beside them


class Axis(NamedTuple):
    """A rank's place along one axis, and its path on both sides of that number."""

    name: str
    number: int
    size: int | None
    before: str
    digits: int
    after: str

    def path_of(self, number: int) -> str:
        return f"{self.before}{number:0{self.digits}}{self.after}"


def is_rank_name(path: str) -> bool:
    return _match(path) is not None or bool(folder_format_of(os.path.basename(path)))


def lost_neighbours(file: Location, world_sizes: Mapping[str, int]) -> Iterator[Finding]:
    """Each rank tells of those that are missing just before it. The last one that is there tells of those after it."""

    def missing(axis: Axis, numbers: range) -> list[str]:
        return list(takewhile(lambda path: not file.at(path).exists(), map(axis.path_of, numbers)))

    lost = []
    for axis in _axes_of(file.path):
        size = axis.size or world_sizes.get(axis.name, 0)
        before, after = range(axis.number)[::-1][:MAX_TRIED], range(axis.number + 1, size)[:MAX_TRIED]
        lost += missing(axis, before)[::-1]
        if len(later := missing(axis, after)) == len(after):
            lost += later
    if lost:
        names = [file.at(path).way_from(file.parent).removeprefix("../") for path in lost]
        yield MISSING_SHARD.finding(f"The save lacks {counted(len(lost), 'other rank')}: {listed(names)}", file.path)


def _axes_of(path: str) -> Iterator[Axis]:
    found = _match(path)
    numbers = found.groupdict() if found else {}
    size = int(numbers.pop("of")) if "of" in numbers else None
    for name, number in numbers.items():
        if found and number is not None:
            digits = len(number) if found.re.pattern in _PADDED and name != "data" else 1
            yield Axis(name, int(number), size, path[: found.start(name)], digits, path[found.end(name) :])


def _match(path: str) -> re.Match[str] | None:
    if "rank" not in path and "tp-" not in path and "consolidated" not in path:  # as most have not
        return None
    return next(filter(None, (pattern.search(slashed(path)) for pattern in _PATTERNS)), None)
