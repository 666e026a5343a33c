"""Rules about the files of one checkpoint, taken together."""

import os
from collections.abc import Collection, Iterator, Mapping

from tensorcheck.records import Checkpoint, Finding
from tensorcheck.rules import Rule

MISSING_SHARD = Rule(
    "missing-shard", "error", "A download, copy or save stopped early. Fetch what is missing, or save again."
)
STALE_INDEX = Rule(
    "stale-index",
    "error",
    "The weights were saved again beside an old index, which loaders will follow. Save into an empty folder.",
)
INDEX_MISMATCH = Rule(
    "index-mismatch",
    "error",
    "The index is damaged, or belongs to another save than the shards. Fetch or save them again, together.",
)
DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    "error",
    "Shards of two saves are mixed, and a loader takes whichever it reads last. Save into an empty folder.",
)
STRAY_SHARDS = Rule(
    "stray-shards",
    "warning",
    "They are left from another save, and a loader that takes every file will mix them in. Delete them.",
)


def check_members(checkpoint: Checkpoint, names: Mapping[str, Collection[str]]) -> Iterator[Finding]:
    """`names` holds the tensors of each file whose header could be read."""
    first_seen: dict[str, str] = {}
    for path, held in names.items():
        for name in held:
            if (first := first_seen.setdefault(name, path)) != path:
                yield DUPLICATE_TENSOR.finding(f"It is also in {os.path.basename(first)}", path, name)
    for name, home in checkpoint.homes.items():
        if home in names and name not in names[home]:
            instead = f"it is in {os.path.basename(first_seen[name])}" if name in first_seen else "no shard holds it"
            problem = f"The index places it in {os.path.basename(home)}, but {instead}"
            yield INDEX_MISMATCH.finding(problem, checkpoint.index, name)
