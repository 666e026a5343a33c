"""The JSON files of an Orbax save, with all that a restore requires of each. The field names are Orbax's."""

import math
import re
from itertools import zip_longest
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, convert

from tensorcheck.formats.base import damage
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.keyed import MALFORMED, FlawedError, document_in
from tensorcheck.formats.parts import FilePart

JAX_ARRAY, SCALAR, STRING = "jax.Array", "scalar", "string"
ARRAYS = JAX_ARRAY, "np.ndarray", SCALAR
EMPTY = "None", "Dict", "List", "Tuple", "NamedTuple"
OWN_TYPES = *ARRAYS, STRING, *EMPTY  # any other has a handler of the user's
IN_A_SEQUENCE = 1
GENERATOR = re.compile(r"(pallas_)?(threefry|philox)[24]x32|(unsafe_)?rbg|pallas_tpu")  # JAX's, of random numbers

AxisName = str | int
Parsed = TypeVar("Parsed")


def parsed(name: str, part: FilePart, form: type[Parsed]) -> Parsed:
    try:
        return convert(document_in(name, part), form)
    except MALFORMED as error:
        raise FlawedError(damage(f"{name} is not as Orbax writes it: {error!s:.200}")) from None


class Step(Struct):
    """`_CHECKPOINT_METADATA`. Older saves lack any of its fields."""

    item_handlers: str | dict[str, Any] | None = None
    init_timestamp_nsecs: int | None = None
    commit_timestamp_nsecs: int | None = 0  # None until it is committed
    metrics: dict[str, Any] | None = None
    performance_metrics: dict[str, Any] | None = None
    custom_metadata: dict[str, Any] | None = None


class _Key(Struct):
    key: str
    key_type: Literal[1, 2]

    def __post_init__(self) -> None:
        if self.key_type == IN_A_SEQUENCE and not self.key.isdecimal():
            raise ValueError("a place in a list is no number")


class _Value(Struct):
    value_type: str
    skip_deserialize: bool  # if it is empty, or lies in the msgpack file of an older save
    write_shape: list[int] = []

    def __post_init__(self) -> None:
        if self.skip_deserialize and self.value_type not in OWN_TYPES:
            raise ValueError("a value that was not stored has an unknown type")


class Leaf(Struct):
    key_metadata: list[_Key]
    value_metadata: _Value

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(step.key for step in self.key_metadata)

    @property
    def name(self) -> str:
        return ".".join(self.keys)


class Item(Struct):
    """`_METADATA`."""

    tree_metadata: Annotated[dict[str, Leaf], Meta(min_length=1)]
    use_ocdbt: bool | None = None  # None if the files have to tell
    use_zarr3: bool | None = False

    def __post_init__(self) -> None:
        containers: dict[tuple[str, ...], int] = {}
        for label, leaf in self.tree_metadata.items():
            keys = leaf.keys
            if label != str(keys):
                raise ValueError(f"{label} has other keys")
            for depth, step in enumerate(leaf.key_metadata):
                if containers.setdefault(keys[:depth], step.key_type) != step.key_type:
                    raise ValueError(f"{label} lies in what is both a list and a dict")

    def is_empty(self) -> bool:
        """Whether it holds only empty values. Those in a list do not count, since that is the state of plain SGD."""
        leaves = self.tree_metadata.values()
        is_in_a_list = any(step.key_type == IN_A_SEQUENCE for leaf in leaves for step in leaf.key_metadata)
        return not is_in_a_list and all(leaf.value_metadata.value_type in EMPTY for leaf in leaves)

    def stored_types(self) -> dict[str, str]:
        """Gives the type of each leaf that a handler has stored, by its name."""
        values = ((leaf.name, leaf.value_metadata) for leaf in self.tree_metadata.values())
        return {name: value.value_type for name, value in values if not value.skip_deserialize}


class _Extras(Struct):
    random_key_impl: str | None = None


class _Written(Struct):
    param_name: str
    write_shape: list[int]
    chunk_shape: list[int]
    ext_metadata: _Extras | None = None


class _WrittenEntry(Struct):
    array_metadata: _Written


class Process(Struct):
    """`array_metadatas/process_N`."""

    array_metadatas: list[_WrittenEntry]

    def odd_keys(self) -> dict[str, str]:
        """Gives the generator of each random key, by the key's name, if it is not known to be one of JAX's."""
        arrays = (entry.array_metadata for entry in self.array_metadatas)
        generators = {own.param_name: own.ext_metadata.random_key_impl for own in arrays if own.ext_metadata}
        return {name: own for name, own in generators.items() if own and not GENERATOR.fullmatch(own)}


class Sharding(Struct, tag_field="sharding_type"):
    """A value of `_sharding`. Whether its devices exist depends on the host that restores it, so that is not asked."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        return True


class _OnOneDevice(Sharding, tag="SingleDeviceSharding"):
    device_str: str


class _Positional(Sharding, tag="PositionalSharding"):
    shape: list[int]


class _DeviceMesh(Struct):
    mesh: Any  # lists within each other, one level for each axis


class _Named(Sharding, tag="NamedSharding"):
    shape: list[Annotated[int, Meta(ge=1)]]
    axis_names: list[AxisName]
    partition_spec: list[AxisName | list[AxisName] | None]
    axis_types: list[Literal["AxisType.Auto", "AxisType.Explicit", "AxisType.Manual"]] | None = None
    device_mesh: _DeviceMesh | None = None

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if not rank == len(self.axis_names) == len(set(self.axis_names)) == len(self.axis_types or self.shape):
            raise ValueError("the mesh's axes do not each have a size, a name and a type")
        used = [name for names in self._cuts() for name in names]
        if len(set(used)) < len(used) or not set(used).issubset(self.axis_names):
            raise ValueError("it uses an axis twice, or one that the mesh lacks")
        if self.device_mesh:
            devices = [self.device_mesh.mesh]
            for _ in range(rank):
                devices = [device for row in devices for device in row]
            if not math.prod(self.shape) == len(devices) == len({device["id"] for device in devices}):
                raise ValueError("the mesh does not have one device in each place")

    def _cuts(self) -> list[list[AxisName]]:
        """Gives, for each axis of the array, the axes of the mesh along which it is cut."""
        return [[] if own is None else own if isinstance(own, list) else [own] for own in self.partition_spec]

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = dict(zip(self.axis_names, self.shape, strict=True))
        pieces = (math.prod(sizes[name] for name in names) for names in self._cuts())
        return not any(length % count for length, count in zip_longest(shape, pieces, fillvalue=1))


def parse_sharding(text: str) -> Sharding:
    sharding: Sharding = convert(parse_json(text.encode()), _OnOneDevice | _Positional | _Named)
    return sharding
