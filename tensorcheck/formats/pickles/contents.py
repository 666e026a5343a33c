"""From the objects in a pickle to a header."""

import math
import re
import struct
from collections import defaultdict
from typing import Any

from tensorcheck.dtypes import F4, F64, DType, dtype_named
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, Names, Skipped, damage, stem_of
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import arrays, dangers, training
from tensorcheck.formats.pickles.standins import PERSISTENT, Payload, StandIn, fields, is_dict
from tensorcheck.formats.pickles.storages import Saved, TorchStorage, read_pickles, storage_in
from tensorcheck.formats.pickles.unpickler import FROM_BYTES
from tensorcheck.formats.pickles.views import UnreadableError, big_endian, sizes, view
from tensorcheck.formats.pickles.walk import NamedNode, Walk
from tensorcheck.patterns import regex
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Purpose, Tensor
from tensorcheck.words import counted, listed

REBUILD = "torch._utils._rebuild_"
KINDS = "tensor", "tensor_v2", "tensor_v3", "qtensor", "sparse_tensor", "sparse_csr_tensor"
ON_META = Flaw(
    Breach.EMPTY_TENSOR,
    "It has a shape and no values, as it was on the meta device",
    advice="The model was made on the meta device, and this weight was never loaded. Load it, and save again.",
)
LAZY = Flaw(
    Breach.EMPTY_TENSOR,
    "It has no values, as its lazy module had not run",
    advice="Run the model once, so that this layer gets its shape and values, or remove the layer. Then save again.",
)
WITHOUT_VALUES = {  # by their makers
    f"{REBUILD}meta_tensor_no_storage": ON_META,
    "torch.nn.parameter.UninitializedParameter": LAZY,
    "torch.nn.parameter.UninitializedBuffer": LAZY,
}
MAKERS = frozenset((PERSISTENT, FROM_BYTES, *(REBUILD + kind for kind in KINDS), *WITHOUT_VALUES))
MIN_BYTES, MIN_FLOATS = 256, 64  # in a string or a list that is listed
OF_A_WEIGHT = regex(r"(^|\.)(weight|bias|kernel)(\.\d+)*\Z")  # the numbers are those of an object's arguments
# How the files of torch.save, new and old, of NumPy and of safetensors begin.
A_FILE_OF_TENSORS = regex(r'(?s)PK\x03\x04.*data\.pkl|\x80.{1,12}l\xfc\x9cF\xf9|\x93NUMPY|.{4}\0{4}\{"')
START_BYTES = 256
TRAINING_KEY = regex(r"(?i)[^.]*(opt|sched|callback|loop|rng|random|scaler|loss|best_(score|fitness))")


def describe(saved: Saved, file: FilePart, budget: Budget, root_name: str = "") -> Header:
    """Gives the tensors and flaws of a pickle. Every name starts with `root_name`, if there is one."""
    contents = _Contents(saved, file, budget)
    header, pickle = contents.header, saved.pickle
    header.flaws += *dangers.harms(pickle.names), *saved.flaws
    header.surplus = saved.surplus
    if saved.has_more_tensors:
        header.skipped.append(Skipped("the tensors of a second pickle, which follows the first", has_numbers=True))
    if not pickle.error:
        walk = Walk(pickle.root, _is_leaf)
        for place in walk.leaves:
            name = ".".join(filter(None, (root_name, place.name)))
            header.names_tensors &= bool(name)
            contents.add(name or stem_of(file), place)
        for place in _without_tensors(walk):
            contents.unread[f"objects of {place.node.maker}", True].append(place.name)
        for (what, has_numbers), names in contents.unread.items():
            header.skipped.append(Skipped(f"{listed(names)}: {what}, which are not read", has_numbers))
        header.metadata = training.metadata(pickle.root)
        header.world_sizes = training.world_sizes(pickle.root)
        for place in walk.optimizers:
            header.optimised += training.parameter_groups(place.name, place.node)
    if saved.missing_bytes:
        header.flaws.append(_cut_short(header.tensors, file.size, saved.missing_bytes))
    return header


def _without_tensors(walk: Walk) -> list[NamedNode]:
    """Gives the weights that are objects of an unknown kind, in which no tensor was found."""
    objects = [place for place in walk.weights if place.node.maker not in arrays.SCALAR_MAKERS]
    if not objects:
        return []
    holders = {leaf.name[: found.end()] for leaf in walk.leaves for found in re.finditer(r"\.weight\b", leaf.name)}
    return [place for place in objects if place.name not in holders]


def is_empty(root: Any) -> bool:
    """Whether it is a state dict without entries, alone or under a key."""
    return is_dict(root) and all(is_dict(value) and not _entries(value) for value in _entries(root).values())


def has_lost_its_model(root: Any, tensors: list[Tensor]) -> bool:
    """Whether a trainer's save has an empty place for the weights, and tensors only in the state of its training."""
    places = (value for key, value in fields(root).items() if key in training.MODEL_KEYS)
    has_an_empty_place = any(value is None or (is_dict(value) and not _entries(value)) for value in places)
    return has_an_empty_place and all(map(_is_of_training, tensors))


def _is_of_training(tensor: Tensor) -> bool:
    if tensor.purpose is Purpose.UNKNOWN:
        return bool(TRAINING_KEY.match(tensor.name))
    return tensor.purpose.is_training_state


class _Contents:
    def __init__(self, saved: Saved, file: FilePart, budget: Budget) -> None:
        self.saved, self.file, self.header, self.names = saved, file, Header(), Names()
        self.unread: dict[tuple[str, bool], list[str]] = defaultdict(list)  # names, by what they hold, and if surely
        self.nested: dict[StandIn, tuple[TorchStorage, Extent]] = {}
        for node in saved.pickle.nested:
            self._open_nested(node, budget)

    def _open_nested(self, node: StandIn, budget: Budget) -> None:
        """Finds a storage that `pickle.dump` wrote as a whole PyTorch file, which is loaded with no safeguard."""
        match node.arguments:
            case (bytes() as data,):
                part: FilePart | None = self.file.holding(data)
            case (Payload(stored, holds),):
                part = stored if holds == "bytes" else stored.unpacked("text")
            case _:
                part = None
        inner, names = read_pickles(part, budget) if part else None, self.saved.pickle.names
        if inner:
            names |= inner.pickle.names
        if not inner or inner.pickle.nested:
            names["torch.load"] = len("torch")  # of bytes that cannot be seen
        elif (storage := storage_in(inner.pickle.root)) and storage.key in inner.places:
            self.nested[node] = storage, inner.places[storage.key]

    def add(self, name: str, place: NamedNode) -> None:
        if not isinstance(place.node, StandIn):
            what = "Python floats" if type(place.node) is list else "bytes that may be values"
            self.unread[what, _surely_holds_weights(place)].append(name)
            return
        try:
            for tensor in self._tensors(name, place.node):
                is_loose = place.purpose is Purpose.UNKNOWN
                tensor.purpose = training.purpose_of_loose(tensor, place.name) if is_loose else place.purpose
                tensor.name = self.names.unique(tensor.name)
                self.header.tensors.append(tensor)
        except UnreadableError as kind:
            self.unread[str(kind), place.purpose not in (Purpose.TRAINING, Purpose.LOG)].append(name)
        except ValueError as error:
            self.header.flaws.append(damage(f"It {error}", name))

    def _tensors(self, name: str, node: StandIn) -> list[Tensor]:
        if node.maker in WITHOUT_VALUES:
            self.header.flaws.append(WITHOUT_VALUES[node.maker]._replace(tensor=name))
            raise UnreadableError("tensors without values")
        if node.maker in arrays.MAKERS:
            return list(filter(None, [arrays.tensor_of(name, node, self.file)]))
        match node.maker.removeprefix(REBUILD), node.arguments:
            case "sparse_tensor" | "sparse_csr_tensor", (_, tuple() as data):
                return self._sparse(name, data)
            case "qtensor", (storage, first, shape, steps, (_, scale, *rest), *_):
                codes = self._view(name, storage, first, shape, steps)
                if type(scale) is float:
                    held = self.file.holding(struct.pack("<d", scale)).extent()
                    return [codes, Tensor(f"{name}.scale", F64, (), (held,))]
                return [codes, self._plain(f"{name}.scale", scale), self._plain(f"{name}.zero_point", rest and rest[0])]
        return [self._plain(name, node)]

    def _sparse(self, name: str, data: tuple[Any, ...]) -> list[Tensor]:
        """Gives the indices and the stored values, which take the tensor's name."""
        is_compressed = len(data) > 2 and isinstance(data[2], StandIn) and data[2].maker.startswith(REBUILD)
        ends = (".compressed_indices", ".plain_indices", "") if is_compressed else (".indices", "")
        if len(data) < len(ends):
            raise ValueError("is a sparse tensor without values")
        return [self._plain(name + end, part) for end, part in zip(ends, data, strict=False)]

    def _plain(self, name: str, node: Any) -> Tensor:
        if isinstance(node, StandIn) and node.maker in (PERSISTENT, FROM_BYTES):
            storage, _ = self._storage(node)
            return self._view(name, node, 0, [(storage.size - storage.offset) // storage.width], [1])
        match (node.maker.removeprefix(REBUILD), node.arguments) if isinstance(node, StandIn) else None:
            case "tensor_v3", (data, first, shape, steps, _, _, StandIn(maker=kind), *flags):
                spelled = kind.removeprefix("torch.")
                dtype = F4 if spelled == "float4_e2m1fn_x2" else dtype_named(spelled)
                if not dtype:
                    raise UnreadableError(f"{spelled} values")
            case "tensor_v2", (data, first, shape, steps, _, _, *flags):
                dtype = None
            case "tensor", (data, first, shape, steps, *flags):
                dtype = None
            case _:
                raise ValueError("is not described as PyTorch describes a tensor")
        if flags and fields(flags[0]).get("neg"):  # the statistics of a complex number are those of its conjugate
            raise UnreadableError("values that are negated as they are loaded")
        return self._view(name, data, first, shape, steps, dtype)

    def _view(self, name: str, data: Any, first: Any, shape: Any, steps: Any, dtype: DType | None = None) -> Tensor:
        storage, place = self._storage(data)
        dtype = dtype or storage.dtype
        if not dtype:
            raise UnreadableError(f"{storage.dtype_name} values")
        start = Extent(place.source, place.offset + storage.offset) if place else self.file.extent()
        tensor = view(name, dtype, start, storage.size - storage.offset, sizes([first])[0], sizes(shape), sizes(steps))
        tensor.is_readable = place is not None
        return big_endian(tensor) if self.saved.is_big_endian else tensor

    def _storage(self, node: Any) -> tuple[TorchStorage, Extent | None]:
        if isinstance(node, StandIn) and node in self.nested:
            return self.nested[node]
        storage = self.saved.by_node.get(node) if isinstance(node, StandIn) else None
        if not storage:
            raise ValueError("has a storage that is damaged, or of an unknown kind")
        first = self.saved.storages[storage.key]
        return first if first is storage else first._replace(offset=storage.offset), self.saved.places.get(storage.key)


def _is_leaf(place: NamedNode) -> bool:
    """Whether it is a tensor, or else bytes or a list of floats that may hold the values of one."""
    node = place.node
    if isinstance(node, StandIn):
        return (node.maker in MAKERS and node.arguments is not None) or arrays.is_array(node)
    if isinstance(node, Payload):
        return node.holds != "text"
    if type(node) is not list:
        return type(node) is bytes and len(node) >= MIN_BYTES
    if len(node) >= MIN_FLOATS and all(type(arrays.scalar_in(item)) is float for item in node):
        return True
    return _count_nested_floats(node) >= MIN_FLOATS and bool(OF_A_WEIGHT.search(place.name))


def _surely_holds_weights(place: NamedNode) -> bool:
    """Whether it has a weight's name, or is a file of tensors. Transformer Engine's `_extra_state` holds scales."""
    if OF_A_WEIGHT.search(place.name):
        return True
    if not isinstance(place.node, Payload) or place.purpose.is_training_state or "_extra_state" in place.name:
        return False
    start = place.node.part.read(0, START_BYTES)
    return bool(A_FILE_OF_TENSORS.match(start.decode("latin-1" if place.node.holds == "bytes" else "utf-8", "ignore")))


def _count_nested_floats(node: Any) -> int:
    """Counts the floats in nested lists, taking each to be as long as the first of its depth."""
    shape: list[int] = []
    while type(node) is list and node and len(shape) < limits.MAX_RANK:
        shape.append(len(node))
        node = node[0]
    return math.prod(shape) if len(shape) > 1 and type(node) is float else 0


def _entries(node: Any) -> dict[Any, Any]:
    return node if type(node) is dict else node.entries or dict.fromkeys(range(len(node.arguments or ())))


def _cut_short(tensors: list[Tensor], size: int, missing: int) -> Flaw:
    cut = [tensor.name for tensor in tensors if not tensor.is_readable]
    left = f"{len(tensors) - len(cut):,} of {counted(len(tensors), 'tensor')} are whole"
    problem = f"The file has {size:,} of at least {size + missing:,} bytes, and {left}"
    return Flaw(Breach.TRUNCATED, f"{problem}; it cuts off {listed(cut)}" if cut else problem, cut[0] if cut else None)
