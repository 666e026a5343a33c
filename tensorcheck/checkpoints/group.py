"""The files that are loaded together, as the search gives them."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import stem_of
from tensorcheck.checkpoints.ranks import is_rank_name
from tensorcheck.formats.base import Claim
from tensorcheck.formats.registry import format_named
from tensorcheck.records import Finding, Index, NotChecked, Role
from tensorcheck.storage.location import Location

if TYPE_CHECKING:
    from tensorcheck.checkpoints.keras_index import KerasIndex


@dataclass(frozen=True, slots=True)
class FileGroup:
    """The files of a checkpoint. It goes by `location`: their folder, the index, the one file or a glob of shards."""

    location: Location
    files: tuple[Location, ...] = ()  # that are there
    index: Index | None = None
    findings: tuple[Finding, ...] = ()  # that need no header
    not_checked: tuple[NotChecked, ...] = ()
    role: Role = Role.WEIGHTS
    state: tuple["FileGroup", ...] = ()  # the optimizer's and the like, which was saved with it
    claim: Claim | None = None  # if its format is a folder
    keras_index: Location | None = None  # by which Keras loads these shards, though it may be lost
    keras_contents: "KerasIndex | None" = None  # of that index, if all that it lists are meant
    was_named: bool = False  # by one of its files, so that it may be meant as a part
    has_neighbours: bool = False  # other weights in its folder
    is_in_a_store: bool = False  # so that its files go by their hashes, and its location is a name and no real path

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def first(self) -> Location:
        """Its first file, or else what it goes by."""
        return self.files[0] if self.files else self.location

    @property
    def may_be_empty(self) -> bool:
        """Whether a pickle in its place may soundly hold no tensor."""
        return self.is_training_state or self.is_of_one_rank

    @property
    def with_state(self) -> tuple["FileGroup", ...]:
        return self, *self.state

    @property
    def is_of_one_rank(self) -> bool:
        return len(self.files) == 1 and not self.claim and is_rank_name(self.files[0].path)

    @property
    def folder(self) -> Location:
        return self.files[0].parent if self.files and not self.is_in_a_store else self.location

    @property
    def stem(self) -> str:
        """What its files' names have in common, such as `model` or `model.fp16`."""
        stem = stem_of(self.files[0].name) if self.files and not (self.claim or self.is_in_a_store) else "model"
        return os.path.splitext(stem)[0] if format_named(stem) else stem

    @property
    def is_training_state(self) -> bool:
        return self.role is Role.STATE or saves.is_training_state(self.stem)
