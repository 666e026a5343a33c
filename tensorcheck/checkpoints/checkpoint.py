"""A checkpoint whose headers have been read, and its files."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.encodings.weights import QuantisedWeights, matrix_of
from tensorcheck.formats.base import Format, Header
from tensorcheck.formats.registry import GGUF
from tensorcheck.records import Finding, NotChecked, Report, Role
from tensorcheck.records.documents import Documents
from tensorcheck.records.tensors import Tensor, file_of
from tensorcheck.rules import roles
from tensorcheck.storage.base import FileVersion
from tensorcheck.storage.location import Location

if TYPE_CHECKING:  # a scan that meets no seal starts sooner without them
    from tensorcheck.checkpoints.checksums import Checksum
    from tensorcheck.formats.seal import SealedFile


class Expected(NamedTuple):
    """What seals and lists of sums say of one file, which may be gone."""

    location: Location
    seal: str | None = None  # the nearest that lists it, or else one that should
    sealed: "SealedFile | None" = None
    nearness: int = 0  # of that seal
    seal_gap: NotChecked | None = None  # if a seal that is meant for it cannot be used
    checksums: "tuple[Checksum, ...]" = ()
    new_block_bytes: int = 0  # if it is to be hashed for a new seal


class CheckpointFile(NamedTuple):
    """One file, with its tensors in the order of their data."""

    location: Location
    version: FileVersion
    format: Format
    header: Header
    selected: list[Tensor]
    tensors: list[Tensor]  # those of them that can be read
    weights: Sequence[Tensor] = ()  # that are quantised, and whose codes are among those

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def to_measure(self) -> list[Tensor]:
        """Its tensors, with each quantised weight in place of its codes, since one pass measures both."""
        if not self.weights:
            return self.tensors
        weights = {matrix_of(weight).stored["codes"].name: weight for weight in self.weights}
        return [weights.get(tensor.name, tensor) for tensor in self.tensors]

    @property
    def measured(self) -> list[Tensor]:
        """The rows of its table: what is measured, and then the codes of its quantised weights."""
        codes = [matrix_of(weight).stored["codes"] for weight in self.weights]
        return [*self.to_measure, *codes] if codes else self.tensors

    @property
    def all_versions(self) -> list[FileVersion]:
        """Every file on which its statistics depend: its `versions`, and those with other parts of its weights."""
        sources = (e.source for weight in self.weights for t in matrix_of(weight).siblings for e in t.extents)
        own, files = self.versions, dict.fromkeys(map(file_of, sources))
        return own + [cast(FileVersion, file) for file in files if file not in own]

    @property
    def versions(self) -> list[FileVersion]:
        """Itself, and the files that hold its tensors' values."""
        return [self.version, *cast(list[FileVersion], self.header.companions)]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Tensors that are loaded together, and all that describes them. Arrays in memory have no path, group or files."""

    path: str | None
    group: FileGroup | None = None
    files: Sequence[CheckpointFile] = ()
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # selected or not
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[NotChecked, ...] = ()
    is_whole: bool = True  # whether every tensor that it has is known
    quantised: QuantisedWeights = field(default_factory=QuantisedWeights)
    documents: Documents = field(default_factory=Documents)
    expected: tuple[Expected, ...] = ()  # of its files, and of those beside it that belong to no other
    state: tuple["Checkpoint", ...] = ()  # the optimizer's and the like, which was saved with it
    # These are for arrays in memory.
    is_nameless: bool = False  # it is one array, which was given by itself
    is_a_piece: bool = False  # other ranks hold the rest
    tied: Sequence[Sequence[str]] = ()  # the names that share one array

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @property
    def with_state(self) -> tuple["Checkpoint", ...]:
        return self, *self.state

    @property
    def size(self) -> int:
        return sum([file.version.size for file in self.files]) + sum([version.size for version in self.companions])

    @property
    def role(self) -> Role:
        return self.group.role if self.group else Role.WEIGHTS

    @property
    def is_of_one_rank(self) -> bool:
        return self.group.is_of_one_rank if self.group else self.is_a_piece

    @property
    def is_gguf(self) -> bool:
        return any(file.format is GGUF for file in self.files)

    @property
    def names_tensors(self) -> bool:
        """Whether its tensors have names of their own, and not their files'."""
        return not self.is_nameless and all(file.header.names_tensors for file in self.files)

    @property
    def companions(self) -> list[FileVersion]:
        """The files that are read only by way of its own."""
        others = [version for file in self.files if file.header.companions for version in file.versions[1:]]
        own = {file.path for file in self.files} if others else ()
        return [version for version in others if version.path not in own]

    @property
    def is_sound(self) -> bool:
        """Whether all that was asked for is there to be read."""
        return Report(findings=self.findings, not_checked=self.not_checked).passed

    def spare_state(self, others: Collection[Tensor]) -> set[str]:
        """Names what is saved among its weights and is none of them, unless the other model has that kind too."""
        if not any(file.format.is_pickled or file.format.holds_state for file in self.files):
            return self._saved_once({tensor.name for tensor in others}) if self.tied else set()
        kinds = [kind for kind in (roles.is_training_state, roles.is_copy_of_a_rank) if not any(map(kind, others))]
        spare = {name for name, tensor in self.tensors.items() if any(kind(tensor) for kind in kinds)}
        constants = {name for name, tensor in self.tensors.items() if roles.is_constant(tensor)}
        return spare | (constants - {tensor.name for tensor in others})

    def _saved_once(self, others: set[str]) -> set[str]:
        """Names the aliases of tied weights that the other side lacks, since a file has only one name for each."""
        others = set(map(bare, others))
        known = {name: bare(name) in others for names in self.tied for name in names}
        return {name for names in self.tied if any(map(known.get, names)) for name in names if not known[name]}


def bare(name: str) -> str:
    """Gives a tensor's name without the wrappers that it was saved in."""
    return re.sub(r"\A(module\.|_orig_mod\.)+", "", name)
