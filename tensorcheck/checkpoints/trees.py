"""What Zarr's stores and Orbax's saves say of the files in their folders and below, as a search meets those."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from tensorcheck.checkpoints.identify import OTHER_PICKLE, Tier, Unread, identify
from tensorcheck.checkpoints.names import saves
from tensorcheck.errors import ReadError
from tensorcheck.formats import ocdbt, registry, zarr
from tensorcheck.formats.base import Format
from tensorcheck.formats.keyed import MALFORMED, FlawedError, document_in
from tensorcheck.formats.orbax_items import StepCheck
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.zarr_layout import chunk_keys
from tensorcheck.records import NotChecked
from tensorcheck.storage.location import Location, Neighbours

DESCRIPTIONS = {zarr.NODE, zarr.ARRAY}
FIRST_KEY = re.compile(rb'.{8}\s*\{\s*"[^\0]{8}', re.DOTALL)  # of a safetensors header
STALE_CHUNK = Unread("a chunk that its array does not have", may_be_weights=False)

KeyTest = Callable[[str], object]


class TreeFolder:
    """A folder in a tree of arrays or in a step of Orbax's. `parent` is None at the top of those."""

    def __init__(self, location: Location, names: Sequence[str], parent: "TreeFolder | None") -> None:
        self.location, self.names, self.parent, self.name = location, names, parent, location.own_name
        self.markers = saves.TREE_MARKERS.intersection(names)
        is_of_orbax = not self.markers.isdisjoint((saves.ORBAX_ITEM, saves.OCDBT))
        self.is_in_an_item: bool = is_of_orbax or bool(parent and parent.is_in_an_item)
        self.read_from_above: set[str] = parent.read_from_above | parent._markers_below if parent else set()

        # Each description here or above, which is parsed only when it is needed, with the way from its folder to this.
        self.nodes: list[tuple[Callable[[], KeyTest | None], str]] = []
        self.nodes += ((node, f"{way}{self.name}/") for node, way in (parent.nodes if parent else ()))
        self.nodes += ((cache(partial(_key_test, location / name)), "") for name in self.markers & DESCRIPTIONS)

        self.step = StepCheck(Neighbours(location / saves.ORBAX_STEP)) if saves.ORBAX_STEP in names else None
        self.custom_items = self.step.custom if self.step else set()
        is_below_one = parent is not None and (parent.is_in_a_custom_item or self.name in parent.custom_items)
        self.is_in_a_custom_item: bool = is_below_one or "" in self.custom_items

    @property
    def _markers_below(self) -> set[str]:
        """The files of Zarr in its subfolders that are read as parts of its own tree."""
        if not self.markers.isdisjoint(saves.ZARR_MARKERS):
            return saves.ZARR_MARKERS
        return DESCRIPTIONS if self.markers == {saves.ORBAX_ITEM} else set()

    def own_files(self) -> Iterable[str]:
        """Lists its files, but for those that are accounted for when a tree is read."""
        parts = set(self.read_from_above)
        is_a_draft = saves.ORBAX_DRAFT.fullmatch(self.name)
        if self.step and not (self.markers or self.step.flaws or self.step.gaps or is_a_draft):
            parts.add(saves.ORBAX_STEP)
        if self.parent and self.parent.is_in_an_item and ocdbt.PART.fullmatch(f"{self.name}/{saves.OCDBT}"):
            parts.add(saves.OCDBT)
        names = [name for name in self.names if name not in parts]
        for node, way in self.nodes:
            if any(map(saves.CHUNK.fullmatch, names)) and (is_a_key := node()):
                names = [name for name in names if not is_a_key(way + name)]
        return [name for name in names if not ocdbt.PART.fullmatch(name)] if self.is_in_an_item else names

    def identify(self, file: Location) -> Tier | Unread | None:
        """Says what one of its own files is."""
        if saves.CHUNK.fullmatch(file.name) and any(node() for node, _ in self.nodes):
            return identify(file) if _format_of_a_stray(file.start(registry.SNIFF_BYTES)) else STALE_CHUNK
        return identify(file)

    def is_custom_pickle(self, name: str, found: Tier | Unread | None) -> bool:
        """Whether a file is a pickle that does not look like weights, and that a handler of the user's wrote."""
        if found is not OTHER_PICKLE or not self.is_in_a_custom_item:
            return False
        return registry.format_of((self.location / name).start(registry.SNIFF_BYTES)) is registry.PICKLE

    def may_hold_weights(self, file: Unread) -> bool:
        """Whether a file that is not read lies in an item of a user's handler, which may keep weights in any form."""
        return self.is_in_a_custom_item and file is not STALE_CHUNK

    def gaps(self) -> list[NotChecked]:
        """Lists the items of a step that may be incomplete without any sign of it."""
        doubts = self.step.doubts if self.step else {}
        paths = {way: (self.location / way if way else self.location).path for way in doubts}
        return [NotChecked(path=paths[way], reason=reason, blocking=False) for way, reason in doubts.items()]


def gap_for_a_stray(file: Location, start: bytes) -> NotChecked:
    """Lists a file that a search has left to an Orbax item, and that none of its arrays reads."""
    found = _format_of_a_stray(start)
    reason = f"it is {found.name} among the files of an Orbax item" if found else "no array of its Orbax item reads it"
    return NotChecked(path=file.path, reason=reason, blocking=found is not None)


def _format_of_a_stray(start: bytes) -> Format | None:
    """Gives the format of a file that may be a stale chunk, unless values may well spell its signature by chance."""
    found = registry.format_of(start)
    if found is registry.SAFETENSORS:
        return found if FIRST_KEY.match(start) else None
    return None if found in (registry.ONNX, registry.PADDLE, registry.PICKLE) else found


def _key_test(description: Location) -> KeyTest | None:
    """Gives a test for the keys of an array's chunks, and None for a group."""
    try:
        with description.open() as file:
            keys = chunk_keys(document_in(description.name, FilePart.whole(file)))
        return keys.matcher() if keys else None
    except (FlawedError, ReadError, *MALFORMED):  # which reading the array reports
        return lambda key: saves.CHUNK.fullmatch(key.rpartition("/")[2])
