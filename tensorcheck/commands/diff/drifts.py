"""The drift of each pair of tensors, and of each layer and each kind."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import itemgetter, or_, sub
from typing import Any

from tensorcheck.checkpoints.pair import Pair
from tensorcheck.devices import as_npu
from tensorcheck.devices.base import Device
from tensorcheck.devices.workspace import Tolerance
from tensorcheck.execution import plan
from tensorcheck.execution.bundles import Bundle, bundled_pairs
from tensorcheck.execution.compare import compare
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.drift import NO_DRIFT, Counts, Drift, Products, finish_drift, merge_drifts
from tensorcheck.formulas.layout import Layout
from tensorcheck.records.comparisons import GroupDiff, TensorDiff
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.arrays import Array
from tensorcheck.words import nan_last, natural

DRIFT = Layout(NO_DRIFT)
EMBEDDING = re.compile(r"emb(?!ed_out)|wte|wpe|shared|stem")
LAYER = re.compile(r"(.*?(?:\A|\.)\d+)\.(.*)", re.DOTALL)  # and the rest of the name


def drifts_of(
    pairs: Sequence[Pair], tolerance: Callable[[Tensor, Tensor], Tolerance], reader: Reader
) -> dict[str, Drift]:
    """Gives each pair's drift, by its name in A. The tolerance may depend only on the types."""

    def work(device: Device, tile: Tile, *sides: Array) -> list[Drift]:
        x, y = tile.tensors
        if not isinstance(x, Bundle):
            return [drift_of(device, tile, sides, tolerance(x, y))]
        records = compare(device, "drift", sides, x.counts[0], DRIFT.size, tolerance(x, y))
        places = list(map(sub, DRIFT.column(records, "place"), range(0, x.count, x.counts[0])))
        return list(DRIFT.unpack_many(records, place=places))

    drifts = {x.name: NO_DRIFT for x, _ in pairs}
    in_turn = pairs if as_npu(reader.device) else bundled_pairs(pairs)  # whose register tells of one tensor at a time
    size = plan.TILE_BYTES * reader.device.tiles_at_once
    tiles = (tile for pair in in_turn for tile in plan.flat(*reader.in_row_order(*pair), tile_bytes=size))
    for tile, found in reader.map(work, tiles, size):
        bundle = tile.tensors[0]
        if isinstance(bundle, Bundle):
            drifts.update(zip([part.name for part in bundle.parts], found, strict=True))
        else:
            drifts[tile.name] = merge_drifts(drifts[tile.name], *found)
    return drifts


def drift_of(device: Device, tile: Tile, sides: Sequence[Array], tolerance: Tolerance) -> Drift:
    if sides[0].dtype.is_complex:
        sides = [replace(x, dtype=x.dtype.real, shape=(2 * x.count,), strides=(x.dtype.real.size(1),)) for x in sides]
    (drift,) = DRIFT.unpack(compare(device, "drift", sides, sides[0].count, DRIFT.size, tolerance))
    return drift._replace(place=tile.first * reals_in(tile.tensors[0]) + drift.place)


def reals_in(tensor: Tensor) -> int:
    """Counts the real numbers in one value, since a complex one is compared as two."""
    return 2 if tensor.dtype.is_complex else 1


def total(drifts: Iterable[Drift]) -> Drift:
    """Joins drifts, whose place then means nothing. Nearly all have the same units, and add up by the column."""
    by_units = defaultdict(list)
    for drift in drifts:
        by_units[drift.units].append(drift)
    return reduce(merge_drifts, map(_total_of_alike, by_units.values()), NO_DRIFT)


def _total_of_alike(drifts: Sequence[Drift]) -> Drift:
    changed, beyond, marks, largest = _columns([drift.counts for drift in drifts])
    counts = Counts(sum(changed), sum(beyond), reduce(or_, marks), max(largest))
    products = Products(*map(sum, _columns([drift.products for drift in drifts])))
    return drifts[0]._replace(counts=counts, products=products)


def _columns(rows: Sequence[tuple[Any, ...]]) -> list[Iterable[Any]]:
    """Transposes rows. `zip` would make an iterator for each."""
    return [map(itemgetter(place), rows) for place in range(len(rows[0]))]


def errors_by_layer(pairs: Iterable[TensorDiff], drifts: Mapping[str, Drift]) -> tuple[GroupDiff, ...]:
    """Gives each layer's error, in the order that names suggest: embeddings, an encoder, other layers, the rest."""

    def place(layer: GroupDiff) -> tuple[object, ...]:
        is_numbered, name = LAYER.fullmatch(f"{layer.name}."), layer.name
        return 1 if is_numbered else 0 if EMBEDDING.search(name) else 2, "encoder" not in name, natural(name)

    return tuple(sorted(_errors_by_group(pairs, drifts, layer_of), key=place))


def errors_by_kind(pairs: Iterable[TensorDiff], drifts: Mapping[str, Drift]) -> tuple[GroupDiff, ...]:
    return tuple(sorted(_errors_by_group(pairs, drifts, kind_of), key=lambda kind: nan_last(kind.rel_l2), reverse=True))


def _errors_by_group(
    pairs: Iterable[TensorDiff], drifts: Mapping[str, Drift], key: Callable[[str], str]
) -> Iterator[GroupDiff]:
    groups = defaultdict(list)
    for pair in pairs:
        if pair.b.count:
            groups[key(pair.a.name)].append(pair)
    for name, members in groups.items():
        bits = sum(pair.b.bits * pair.b.count for pair in members) / sum(pair.b.count for pair in members)
        _, rel_l2, cosine = finish_drift(total(drifts[pair.a.name] for pair in members))
        yield GroupDiff(name, len(members), rel_l2, bits, was_zero=rel_l2 == math.inf and cosine is None)


def layer_of(name: str) -> str:
    """Gives the layer that a tensor is in. What is in no layer, as an embedding is, stands for itself."""
    found = LAYER.fullmatch(name)
    return found[1] if found else name.removesuffix(".weight").removesuffix(".bias")


def kind_of(name: str) -> str:
    """Gives what a tensor is called in every layer and expert, as in `mlp.experts.*.up_proj`."""
    found = LAYER.fullmatch(name)
    rest = found[2] if found else name
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", re.sub(r"(\.weight)?(\[\d+\])?\Z", "", rest))
