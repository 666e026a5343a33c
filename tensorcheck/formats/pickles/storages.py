"""The storages of PyTorch's tensors, and its older format, in which they follow five pickles."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pickle import PROTO
from typing import NamedTuple

from tensorcheck.dtypes import DType, dtype_named
from tensorcheck.formats.base import damage, ignored_tail
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import arrays
from tensorcheck.formats.pickles.standins import PERSISTENT, StandIn
from tensorcheck.formats.pickles.unpickler import Pickle, unpickle
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Extent

MAGIC_NUMBER, VERSION = 0x1950A86A20F9469CFC6C, 1001
DEVICE = re.compile(r"[a-z][a-z_0-9]*(:\d+)?")
COUNT_BYTES = 8  # before each storage
KINDS = {  # of storage, each with its dtype and the bytes of one value
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("int8", 1),
    "QUInt8": ("uint8", 1),
    "QInt32": ("int32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}
DTYPES = {name: dtype_named(name) for name, _ in KINDS.values()}


class TorchStorage(NamedTuple):
    """A storage as a pickle describes it. In the oldest files, one may be a view from `offset` bytes into another."""

    key: str
    dtype_name: str
    width: int
    size: int
    offset: int

    @property
    def dtype(self) -> DType | None:
        return DTYPES[self.dtype_name]


@dataclass
class Saved:
    """A pickle, and the places of those of its storages that are whole."""

    pickle: Pickle
    places: dict[str, Extent] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    missing_bytes: int = 0  # at least
    surplus: int = 0  # bytes after its last storage
    has_more_tensors: bool = False  # in a pickle that follows a plain one
    is_big_endian: bool = False

    @cached_property
    def by_node(self) -> dict[StandIn, TorchStorage]:
        return {node: storage for node in self.pickle.persistent if (storage := storage_in(node))}

    @cached_property
    def storages(self) -> dict[str, TorchStorage]:
        """By their keys. As in `torch.load`, what is said first of a key counts."""
        return {storage.key: storage for storage in reversed(self.by_node.values())}


def storage_in(node: object) -> TorchStorage | None:
    if not isinstance(node, StandIn) or node.maker != PERSISTENT:
        return None
    match node.arguments:
        case ("storage", StandIn(maker=maker), str() | int() as key, str() as device, int() as count, *view):
            kind = KINDS.get(maker.rpartition(".")[2].removesuffix("Storage"))
            if kind and 0 <= count < 1 << 63 and DEVICE.fullmatch(device):
                name, width = kind
                match view:
                    case [(_, int() as first, _)] if 0 <= first <= count:
                        return TorchStorage(str(key), name, width, count * width, first * width)
                return TorchStorage(str(key), name, width, count * width, 0)
    return None


def read_pickles(part: FilePart, budget: Budget) -> Saved:
    """Reads a file in the older format, or one that is a plain pickle."""
    pickles = [unpickle(part, 0, budget)]
    is_plain = type(pickles[0].root) is not int or pickles[0].root != MAGIC_NUMBER
    # The magic number is followed by a version, facts about the machine, the object, and the keys of its storages.
    while not is_plain and len(pickles) < 5 and not pickles[-1].error:
        pickles.append(unpickle(part, pickles[-1].end, budget))
    last, saved = pickles[-1], Saved(pickles[min(3, len(pickles) - 1)])
    for other in pickles:
        saved.pickle.names |= other.names
    if last.error:
        saved.flaws.append(last.flaw(part.size))
    elif not is_plain and (type(pickles[1].root) is not int or pickles[1].root != VERSION):
        saved.flaws.append(damage(f"It does not have the version {VERSION} after its magic number"))
    else:
        saved.flaws += _place_storages(saved, [] if is_plain else last.root, part, last.end)
        saved.has_more_tensors = is_plain and _has_tensors_from(last.end, part, budget)
    return saved


def _has_tensors_from(offset: int, part: FilePart, budget: Budget) -> bool:
    """Whether more pickles follow, with tensors. Scripts dump several objects into one file."""
    while offset < part.size and part.read(offset, 1) == PROTO:
        pickle = unpickle(part, offset, budget)
        is_of_torch = pickle.nested or (type(pickle.root) is int and pickle.root == MAGIC_NUMBER)
        if is_of_torch or not arrays.MAKERS.isdisjoint(pickle.names):
            return True
        offset = part.size if pickle.error else pickle.end
    return False


def _place_storages(saved: Saved, keys: object, part: FilePart, end: int) -> Iterator[Flaw]:
    storages = saved.storages
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(storages):
        yield damage("Its list of storages is not that of its tensors")
        return
    counts = []
    for key in keys:
        counts.append(range(end, end + COUNT_BYTES))
        end += COUNT_BYTES + storages[key].size
        if end > part.size:
            counts.pop()
    for key, span, count in zip(keys, counts, part.read_each(counts), strict=False):
        storage = storages[key]
        if int.from_bytes(count, "little") * storage.width == storage.size:
            saved.places[key] = part.part(span.stop, storage.size).extent()
        else:
            yield damage(f"The storage at byte {span.start:,} has another size than its pickle says")
            return
    saved.missing_bytes = max(end - part.size, 0)
    if end < part.size:
        saved.surplus = part.size - end if keys else 0  # a plain pickle may be followed by another
        yield ignored_tail(part.size - end, "end", "Loaders ignore")
