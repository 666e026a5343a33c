"""What takes the place of the objects that a pickle would make."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tensorcheck.formats.parts import FilePart

PERSISTENT = "a persistent id"  # the maker of an object that lies outside the pickle, as a tensor's storage does
DICTS = "collections.OrderedDict", "collections.defaultdict"


class StandIn:
    """The class or function `maker` itself if there are no `arguments`, and else what a call of it would give."""

    __slots__ = ("arguments", "entries", "items", "maker", "state")

    def __init__(self, maker: str, arguments: tuple[Any, ...] | None = None, state: Any = None) -> None:
        self.maker, self.arguments, self.state = maker, arguments, state
        self.items: list[Any] | None = None  # if it is a kind of list
        self.entries: dict[Any, Any] | None = None  # if it is a kind of dict

    def extend(self, items: Iterable[Any]) -> None:
        self.items = self.items or []
        self.items += items

    def append(self, item: Any) -> None:
        self.extend([item])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries = self.entries or {}
        self.entries[key] = value


class Key:
    """A key of a dict whose hash could take for ever, or be made to collide."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True, slots=True)
class Payload:
    """A long string, which stays in the file. Before protocol 3, bytes are written as text."""

    part: FilePart
    holds: Literal["bytes", "text", "bytes as text"]


def key_for(value: Any) -> Any:
    is_plain = type(value) is str or value is None or (isinstance(value, int) and abs(value) < 1 << 60)
    return value if is_plain else Key(value)


def fields(node: Any) -> dict[Any, Any]:
    """Gives the entries of a dict, or else the attributes of an object."""
    if isinstance(node, StandIn):
        return node.entries or attributes(node)
    return node if isinstance(node, dict) else {}


def attributes(node: StandIn) -> dict[Any, Any]:
    match node.state:
        case dict() as state:
            return state
        case (dict() | None as state, dict() as slots):
            return {**(state or {}), **slots}
    return {}


def is_dict(node: Any) -> bool:
    return type(node) is dict or (isinstance(node, StandIn) and node.maker in DICTS)


def is_module(node: Any) -> bool:
    return isinstance(node, StandIn) and isinstance(node.state, dict) and "_parameters" in node.state


def call(maker: str, arguments: tuple[Any, ...]) -> Any:
    """Stands in for a call. One that merely wraps or copies a value gives that value."""
    shortcut = SHORTCUTS.get(maker)
    return (shortcut and shortcut(arguments)) or StandIn(maker, arguments)


def _first(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if arguments and isinstance(arguments[0], StandIn) else None


def _with_state(arguments: tuple[Any, ...]) -> Any:
    match arguments:
        case (StandIn() as data, _, _, state):
            data.state = state
            return data


def _subclass(arguments: tuple[Any, ...]) -> Any:
    match arguments:
        case (StandIn(maker=maker), _, tuple() as inner, state):
            return StandIn(maker, inner, state)


def _jax_array(arguments: tuple[Any, ...]) -> Any:
    """Gives the NumPy array of a JAX array, which is saved as the call that makes it and its state."""
    match arguments:
        case (StandIn(maker=maker), tuple() as inner, state, _):
            return StandIn(maker, inner, state)


def _bytes(arguments: tuple[Any, ...]) -> Any:
    match arguments:
        case (bytes() | Payload() as data,):
            return data
        case (Payload(part, "text"), "latin1" | "latin-1"):
            return Payload(part, "bytes as text")
        case (str() as text, "latin1" | "latin-1"):
            return text.encode("latin-1")


def _named_array(arguments: tuple[Any, ...]) -> Any:
    """Gives the array of a Paddle tensor, which is saved as a tuple of its internal name and that array."""
    match arguments:
        case ((str(), StandIn() as array),):
            return array


SHORTCUTS: dict[str, Callable[[tuple[Any, ...]], Any]] = {
    "torch._utils._rebuild_parameter": _first,
    "torch.nn.parameter.Parameter": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_parameter_with_state": _with_state,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "jax._src.array._reconstruct_array": _jax_array,
    "_codecs.encode": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.tuple": _named_array,
}
