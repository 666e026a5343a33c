"""The index of Keras's sharded weights, which names groups of variables, several of which span shards."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorcheck.formats.base import Header, leads_out
from tensorcheck.formats.documents import parse_json
from tensorcheck.records import Finding
from tensorcheck.rules.shards import INDEX_MISMATCH
from tensorcheck.words import listed

ADVICE = "Keras cannot load these weights. Fetch or save the index and its shards again, together."


class KerasIndex(NamedTuple):
    path: str
    homes: Mapping[str, Sequence[str]]  # the names of each group's shards, by its way with dots for the slashes
    total_size: float

    @classmethod
    def parse(cls, path: str, data: bytes | bytearray) -> "KerasIndex":
        """Raises ValueError with a phrase that follows "the index"."""
        stated = parse_json(data)
        entries, metadata = stated.get("weight_map"), stated.get("metadata")
        homes = {}
        for group, entry in entries.items() if isinstance(entries, dict) else ():
            homes[group.removeprefix("/").replace("/", ".")] = entry if isinstance(entry, list) else [entry]
        names = [name for own in homes.values() for name in own]
        if not names or not all(isinstance(name, str) and not leads_out(name) and "/" not in name for name in names):
            raise ValueError("has no weight_map from groups of variables to files in its folder")
        total_size = metadata.get("total_size") if isinstance(metadata, dict) else None
        return cls(path, homes, total_size if isinstance(total_size, int | float) else 0)

    def findings(self, shards: Mapping[str, Header]) -> Iterator[Finding]:
        """Compares it with the headers of all its shards, by their names."""
        found, misplaced = set[str](), list[str]()
        for shard, header in shards.items():
            for tensor in header.tensors:
                group = self._group_of(tensor.name)
                found.add(group)
                if shard not in self.homes.get(group, ()):
                    misplaced.append(tensor.name)
        size = sum(tensor.size for header in shards.values() for tensor in header.tensors)
        if misplaced:
            yield mismatch(f"does not name the shard that holds {listed(misplaced)}", self.path)
        elif any(header.skipped for header in shards.values()):  # which may be all that seems to be lacking
            return
        elif lost := sorted(self.homes.keys() - found):
            yield mismatch(f"lists {listed(lost)}, which no shard holds", self.path)
        # Keras writes the index anew after each shard, and by then has counted the variable that did not fit into it.
        elif size < self.total_size:
            yield mismatch(f"counts {self.total_size:,} bytes, and its shards hold only {size:,}", self.path)

    def _group_of(self, tensor: str) -> str:
        """Gives the longest listed group with which a name begins, or nothing. A variable's own key may have dots."""
        while tensor and tensor not in self.homes:
            tensor = tensor.rpartition(".")[0]
        return tensor


def mismatch(phrase: str, path: str) -> Finding:
    return INDEX_MISMATCH.finding(f"The index {phrase}", path, advice=ADVICE)
