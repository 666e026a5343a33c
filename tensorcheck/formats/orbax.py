"""Orbax's saves. An item is a folder of Zarr's arrays, named by the keys of a tree, and a step is a folder of items."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.formats import limits, ocdbt, optax, zarr
from tensorcheck.formats.base import Claim, Format, Header, Neighbourhood, OpenFile, damage, leads_out
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.keyed import Files, FlawedError
from tensorcheck.records import Cause, Flaw
from tensorcheck.words import listed

OF_A_STEP, OF_AN_ITEM = "_CHECKPOINT_METADATA", "_METADATA"
TEMPORARY = ".orbax-checkpoint-tmp"  # in a folder's name until it is committed
SHARDING = "_sharding"
OTHER_DOCUMENTS = SHARDING, "array_metadatas/", "_strings.json"
ARRAYS = "jax.Array", "np.ndarray", "scalar"
OF_TREES = "StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler"
ADVICE = "The save was interrupted, or is still being written. Resume from an earlier one."
UNCOMMITTED = Flaw("truncated", "The save was never committed", advice=ADVICE, cause=Cause.CUT_SHORT)
NO_SHARDING = Flaw(
    "missing-shard",
    f"The save lacks {SHARDING}, so it can be restored only into a given target",
    severity="warning",
    advice="Copy the whole folder again, unless it was saved without that file on purpose.",
)


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim | None:
    """Claims an item. The folder of a step has no tensors of its own, so it is claimed only if it has flaws."""
    flaws = list(_flaws_of_a_step(folder))
    entry = next(filter(folder.has, (OF_AN_ITEM, ocdbt.MANIFEST)), None)
    if TEMPORARY in os.path.basename(folder.path) and UNCOMMITTED not in flaws:
        flaws.append(UNCOMMITTED)
    return Claim(FORMAT, entry, flaws=tuple(flaws)) if entry or flaws else None


def _flaws_of_a_step(folder: Neighbourhood) -> Iterator[Flaw]:
    if not folder.has(OF_A_STEP):
        return
    try:
        with folder.open(OF_A_STEP) as file:
            stated = _parsed(file)
    except (ValueError, ReadError) as error:
        yield damage(f"{OF_A_STEP} cannot be used: it {str(error).removeprefix('it ')}")
        return
    if stated.get("commit_timestamp_nsecs", True) is None:
        yield UNCOMMITTED
        return
    handlers = stated.get("item_handlers")
    for item, handler in handlers.items() if isinstance(handlers, dict) else [(".", handlers)]:
        is_a_tree = str(handler).endswith(OF_TREES) and not leads_out(f"{item}/{OF_AN_ITEM}")
        if is_a_tree and not folder.has(way := os.path.normpath(f"{item}/{OF_AN_ITEM}")):
            yield Flaw("missing-shard", f"The save lacks {way}, without which it cannot be restored")


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header = Header()
    files = Files(folder)
    try:
        stated = _parsed(file) if OF_AN_ITEM in files.keys else {}
        expected = list(_arrays_in(stated)) if OF_AN_ITEM in files.keys else []
    except zarr.MALFORMED:
        return Header(flaws=[damage(f"{OF_AN_ITEM} does not describe a tree of arrays")])
    try:
        is_a_tree = stated.get("use_ocdbt") or any(key.endswith(ocdbt.MANIFEST) for key in files.keys)
        found = zarr.add_arrays(header, ocdbt.Tree(files) if is_a_tree else files, file)
    except FlawedError as error:
        return Header(flaws=[error.flaw])
    if lost := [name for name in expected if name not in found]:
        header.flaws.append(Flaw("missing-shard", f"The save lacks {listed(lost)}, which {OF_AN_ITEM} lists", lost[0]))
    header.flaws += zarr.faults_of(files, (key for key in sorted(files.keys) if key.startswith(OTHER_DOCUMENTS)))
    if SHARDING not in files.keys and any(_arrays_in(stated, ["jax.Array"]) if expected else ()):
        header.flaws.append(NO_SHARDING)
    optax.mark_state(header.tensors, os.path.basename(folder.path))
    header.companions = files.versions_but(file)
    return header


def _parsed(file: OpenFile) -> dict[str, Any]:
    if file.size > limits.MAX_INDEX_BYTES:
        raise limits.beyond(limits.MAX_INDEX_BYTES, "bytes in an index")
    return parse_json(file.read(0, file.size))


def _arrays_in(stated: dict[str, Any], kinds: Sequence[str] = ARRAYS) -> Iterator[str]:
    for leaf in stated["tree_metadata"].values():
        value = leaf["value_metadata"]
        if value["value_type"] in kinds and not value.get("skip_deserialize"):
            yield ".".join(str(step["key"]) for step in leaf["key_metadata"])


FORMAT = Format("an Orbax checkpoint", (), lambda start: False, read_file, holds_state=True)
