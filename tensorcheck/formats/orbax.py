"""Orbax's saves. An item is a folder of Zarr's arrays, named by the keys of a tree, and a step is a folder of items."""

import os
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from tensorcheck.formats import limits, ocdbt, optax, zarr
from tensorcheck.formats import orbax_documents as documents
from tensorcheck.formats.base import Claim, Format, Header, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.keyed import MALFORMED, Files, FlawedError, Store, document
from tensorcheck.formats.orbax_items import OF_AN_ITEM, UNCOMMITTED, StepCheck, lacking
from tensorcheck.formats.parts import FilePart
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.words import listed

SHARDING, STRINGS, OF_A_PROCESS = "_sharding", "_strings.json", "array_metadatas/process_"
AGGREGATE = "checkpoint"  # the msgpack file in which older saves keep their tree
TEMPORARY = ".orbax-checkpoint-tmp"  # in a folder's name until it is committed
MAY_BE_MEANT = "Copy the whole folder again, unless it was saved without shardings on purpose."

Shapes = Mapping[str, tuple[int, ...]]


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim | None:
    """Claims an item. The folder of a step has no tensors of its own, so it is claimed only for flaws and gaps."""
    step = StepCheck(folder)
    flaws = step.flaws
    entry = next(filter(folder.has, (OF_AN_ITEM, ocdbt.MANIFEST)), None)
    if TEMPORARY in os.path.basename(folder.path):
        flaws.append(UNCOMMITTED)
    if entry == ocdbt.MANIFEST and UNCOMMITTED not in flaws and _has_lost_its_tree(folder):
        flaws.append(lacking(OF_AN_ITEM))
    if not (entry or flaws or step.gaps):
        return None
    return Claim(FORMAT, entry, flaws=tuple(dict.fromkeys(flaws)), gaps=tuple(step.gaps))


def _has_lost_its_tree(folder: Neighbourhood) -> bool:
    """Whether an item without `_METADATA` had one. Other libraries write OCDBT too."""
    return (folder.has(SHARDING) or folder.has(f"{OF_A_PROCESS}0")) and not folder.has(AGGREGATE)


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, files = Header(), Files(folder)
    try:
        item = documents.parsed(OF_AN_ITEM, FilePart.whole(file), documents.Item) if OF_AN_ITEM in files.keys else None
        store = ocdbt.Tree(files) if _uses_ocdbt(item, files) else files
        arrays = zarr.add_arrays(header, store, file)
    except FlawedError as error:
        return Header(flaws=[error.flaw])
    optax.mark_state(header.tensors, os.path.basename(folder.path))
    _check_inflated_size(header.tensors, store.size)
    if item:
        _compare_with_the_tree(header, item, files, store, arrays)
    if not arrays and (not item or item.is_empty()):
        header.flaws.append(zarr.NO_ARRAYS)
    header.strays = ocdbt.strays(files, file, OF_AN_ITEM)
    header.companions = files.versions_but(file)
    return header


def _uses_ocdbt(item: documents.Item | None, files: Files) -> bool:
    """An item without arrays, such as the state of plain SGD, has no manifest, whatever it says."""
    if item and item.use_ocdbt is not None and _of_type(item.stored_types(), *documents.ARRAYS):
        return item.use_ocdbt
    return any(key.endswith(ocdbt.MANIFEST) for key in files.keys)


def _check_inflated_size(tensors: Sequence[Tensor], stored: int) -> None:
    """An optimizer that has taken no step holds only zeros, so its state has a limit of its own."""
    limits.check_views((tensor for tensor in tensors if tensor.purpose is not Purpose.OPTIMIZER), stored)
    limits.check_views(tensors, stored, may_be_blank=True)


def _compare_with_the_tree(header: Header, item: documents.Item, files: Files, store: Store, arrays: set[str]) -> None:
    """Requires that the tree, the stored arrays, the shardings and the strings name each other."""
    types, by_dotted_name = item.stored_types(), {tensor.name: tensor.shape for tensor in header.tensors}
    dotted = {name: name.replace("/", ".") for name in types}
    shapes = {name: by_dotted_name[own] for name, own in dotted.items() if own in by_dotted_name}
    header.flaws += _flaws_of_arrays(item, store, arrays, shapes)
    odd_keys: dict[str, str] = {}
    try:
        strings = document(files, STRINGS) if STRINGS in files.keys else {}
        header.flaws += _lost([name for name in _of_type(types, documents.STRING) if _top(name) not in strings])
        header.flaws += _flaws_of_shardings(files, types, shapes)
        for key in sorted(key for key in files.keys if key.startswith(OF_A_PROCESS)):
            odd_keys |= documents.parsed(key, files.value(key), documents.Process).odd_keys()
    except FlawedError as error:
        header.flaws.append(error.flaw)
        return
    for name, generator in odd_keys.items():
        header.skipped.append(Skipped(f"{name}: its generator {generator!r:.100} is not one of JAX's", True))
    for name, kind in types.items():
        if kind not in documents.OWN_TYPES:
            # If it lies where Orbax's own handlers put a value, its type may as well be one of theirs that is damaged.
            is_in_doubt = name in arrays or _top(name) in strings
            header.skipped.append(Skipped(f"{name}: its type {kind!r:.100} is not one of Orbax's", is_in_doubt))


def _of_type(types: Mapping[str, str], *kinds: str) -> list[str]:
    return [name for name, kind in types.items() if kind in kinds]


def _top(name: str) -> str:
    """Gives the key under which tensorstore puts a name into a JSON object, where a slash begins a new level."""
    return name.partition("/")[0]


def _lost(names: Sequence[str]) -> Iterator[Flaw]:
    if names:
        yield Flaw(Breach.MISSING_SHARD, f"The save lacks {listed(names)}, which {OF_AN_ITEM} lists", names[0])


def _flaws_of_arrays(item: documents.Item, store: Store, arrays: set[str], shapes: Shapes) -> Iterator[Flaw]:
    types = item.stored_types()
    expected = _of_type(types, *documents.ARRAYS)
    yield from _lost([name for name in expected if name not in arrays])
    other_version = zarr.ARRAY if item.use_zarr3 else zarr.NODE
    if item.use_zarr3 is not None and any(f"{name}/{other_version}" in store.keys for name in expected):
        yield damage(f"{OF_AN_ITEM} gives another version of Zarr than its arrays have")
    other_items = tuple(key.removesuffix(OF_AN_ITEM) for key in store.keys if key.endswith(f"/{OF_AN_ITEM}"))
    unlisted = sorted(way for way in arrays.difference(expected) if not way.startswith(other_items))
    if unlisted and set(types.values()).issubset(documents.OWN_TYPES):  # a user's handler may write any arrays
        yield damage(f"{OF_AN_ITEM} does not list {listed(unlisted)}, so a restore would leave that out")
    for name in _of_type(types, documents.SCALAR):
        if shapes.get(name):
            yield damage(f"{OF_AN_ITEM} lists it as a single number, and it has the shape {list(shapes[name])}", name)


def _flaws_of_shardings(files: Files, types: Mapping[str, str], shapes: Shapes) -> Iterator[Flaw]:
    """One that is absent gives only a warning, since Orbax can be told to write none, and has no form for some."""
    stated = document(files, SHARDING) if SHARDING in files.keys else {}
    parse = cache(documents.parse_sharding)  # since most arrays share theirs, and a mesh may be large
    unsharded, keys = [], set[str]()
    for name in _of_type(types, documents.JAX_ARRAY):
        key = urlsafe_b64encode(name.encode(errors="replace")).decode()
        keys |= {key, _top(name)}  # the second is that of older saves
        try:  # older saves have an empty entry for a sharding that has no form
            if stated.get(key, "") != "" and name in shapes and not parse(stated[key]).fits(shapes[name]):
                yield damage(f"Its shape cannot be cut as {SHARDING} says", name)
        except MALFORMED as error:
            yield damage(f"Its entry in {SHARDING} is not as Orbax writes it: {error!s:.200}", name)
        if key not in stated and _top(name) not in stated:
            unsharded.append(name)
    if unsharded and not keys.issuperset(stated):
        yield damage(f"{SHARDING} has no entry for {listed(unsharded)}, and has one for no array")
    elif unsharded:
        lost = f"the sharding of {listed(unsharded)}" if stated else SHARDING
        problem = f"The save lacks {lost}, so it can be restored only into a given target"
        yield Flaw(Breach.MISSING_SHARD, problem, severity="warning", advice=MAY_BE_MEANT)


FORMAT = Format("an Orbax checkpoint", (), lambda start: False, read_file, holds_state=True)
