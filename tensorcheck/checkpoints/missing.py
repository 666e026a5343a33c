"""The finding for shards that are absent."""

from collections.abc import Iterable

from tensorcheck.records import Finding
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.storage.location import Location
from tensorcheck.words import counted, listed

ONLY_NUMBERED = (
    "Only the file names count them. If this is meant to be a whole model, check that it has all its layers."
)


def missing_shards(
    path: str, count: int, absent: Iterable[Location], present: int, is_needed: bool = True
) -> tuple[Finding, ...]:
    if not count:
        return ()
    problem = f"{count:,} of {counted(count + present, 'shard')} {'is' if count == 1 else 'are'} missing"
    problem += f": {names_of(absent, count)}"
    if is_needed:
        return (MISSING_SHARD.finding(problem, path),)
    return (MISSING_SHARD.finding(problem, path, severity="note", advice=ONLY_NUMBERED),)


def names_of(files: Iterable[Location], count: int | None = None) -> str:
    return listed([file.name for file in sorted(files, key=lambda file: file.path)], count)
