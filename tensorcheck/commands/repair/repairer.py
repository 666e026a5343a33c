"""What every mend of values needs: a format that allows it, SOURCE's tensor, and a count of what was changed."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.commands.repair.archives import Crcs
from tensorcheck.commands.repair.copies import PAGE, Copy
from tensorcheck.commands.repair.file_bytes import whole
from tensorcheck.commands.repair.patches import Numbers, Patch, Replacement
from tensorcheck.commands.repair.source import SourceFiles, Unavailable
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.run import Reader
from tensorcheck.formats.pytorch import is_archive
from tensorcheck.formats.registry import GGUF, PYTORCH, SAFETENSORS
from tensorcheck.records.repairs import MAX_INDICES, Action
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.rules.finiteness import MENDABLE
from tensorcheck.words import counted


@dataclass
class Repairer:
    """What the mends of one repair share."""

    copy: Copy
    source: SourceFiles | None
    reader: Reader
    crcs: Crcs
    is_intact: dict[Tensor, bool] = field(default_factory=dict)  # of SOURCE's tensors, by their CRCs
    # By file: the tensors whose NaN were stray bytes, the ranges in which values were replaced, and those taken whole.
    garbled: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    replaced: defaultdict[str, list[range]] = field(default_factory=lambda: defaultdict(list))
    lost: defaultdict[str, list[range]] = field(default_factory=lambda: defaultdict(list))
    mendable: set[str] = field(default_factory=set)  # the files that have passed `require_mendable`

    def require_mendable(self, file: CheckpointFile) -> None:
        if file.path not in self.mendable and (kind := unmendable_kind(file)):
            raise TensorcheckError(
                f"cannot mend values in {self.copy.original(file.path)}, which is {kind}; "
                f"they can be mended in {MENDABLE}"
            )
        self.mendable.add(file.path)

    def replacement_for(self, tensor: Tensor) -> Replacement:
        """Gives SOURCE's values for a tensor of the copy. Raises Unavailable."""
        assert self.source
        patch = Patch(self.copy, tensor)
        found = self.source.tensor_like(self.copy.name_of(patch.path), tensor)
        replacement = Replacement(patch, found)
        if found not in self.is_intact:
            self.is_intact[found] = not self.reader.aside(found).verify([found])
        if not self.is_intact[found]:
            raise Unavailable("SOURCE's tensor fails its own CRC-32")
        return replacement


def unmendable_kind(file: CheckpointFile) -> str | None:
    """Says what a file is, unless its values can be written in place."""
    if file.format is not PYTORCH:
        return None if file.format in (SAFETENSORS, GGUF) else file.format.name
    sources = (extent.source for tensor in file.header.tensors for extent in tensor.extents)
    if any(isinstance(source, Member) and source.packing == "deflate" for source in sources):
        return "a PyTorch file that has been compressed"
    with whole(file.path) as part:
        return None if is_archive(part) or not file.header.tensors else "a PyTorch file in the format before 1.6"


def lies_in_its_file(tensor: Tensor) -> bool:
    """Whether it has bytes to write to. A pickle's own small arrays are held in memory or packed."""
    source = tensor.extents[0].source
    return tensor.count > 0 and (not isinstance(source, Member) or source.is_plain)


def span_of(tensor: Tensor) -> range:
    """Gives a tensor's bytes in its file, from the first to the last."""
    return tensor.bytes_in(tensor.extents[0])[1]


class ChangedValues:
    """Counts the values that one mend writes to a tensor. Make it before the first write."""

    def __init__(self, repairer: Repairer, patch: Patch) -> None:
        repairer.crcs.before(patch.path, patch.span)
        self.patch, self.spans, self.values = patch, repairer.replaced[patch.path], 0
        self.indices: list[tuple[int, ...]] = []

    def add(self, units: Numbers, most_indices: int = MAX_INDICES) -> None:
        if len(units):
            offsets = np.sort(self.patch.offsets(units))
            for some in np.split(offsets, np.flatnonzero(np.diff(offsets) > PAGE) + 1):
                self.spans.append(range(int(some[0]), int(some[-1]) + self.patch.unit_bytes))
        self.values += len(units) * self.patch.unit_values
        self.indices += map(self.patch.index_of, units[: most_indices - len(self.indices)].tolist())

    def note(self, action: Action, what: str, origin: str | None = None) -> None:
        if not self.values:
            return
        first = list(self.indices[0])
        place = f", {'at' if self.values == 1 else 'the first at'} {first}" if first else ""
        description = f"{counted(self.values, 'value')} {what}{place}" + (f", from {origin}" if origin else "")
        details = {"tensor": self.patch.original.name, "count": self.values, "indices": tuple(sorted(self.indices))}
        self.patch.copy.note(action, self.patch.path, description, **details)
