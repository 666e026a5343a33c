"""Names the tensors in a pickle by the way to them, as `state_dict` does: `model.layers.0.weight`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.pickles.arrays import objects_in, scalar_in
from tensorcheck.formats.pickles.standins import Key, StandIn, attributes, fields

REGISTRIES = "_parameters", "_buffers", "_modules"  # of a torch module
SCALARS = frozenset((str, int, float, bool, type(None)))

Children = Iterable[tuple[Any, Any]]


class Place(NamedTuple):
    name: str
    node: Any
    depth: int
    is_constant: bool  # a module's plain attribute, which `state_dict` leaves out


def leaves(root: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Place], list[Place]]:
    """Gives the leaves, and the states of optimizers on the way to them.

    Containers and modules give a tensor each name that it has in them. Other objects often refer to each other, in
    endless ways. So their attributes come last, the nearest first, and name only what has no name yet.
    """
    walk = _Walk(is_leaf)
    walk.visit(Place("", root, 0, False))
    while walk.later:
        if id((place := walk.later.popleft()).node) not in walk.is_fruitful:
            walk.visit(place)
    return walk.found, walk.optimizers


class _Walk:
    def __init__(self, is_leaf: Callable[[Any], bool]) -> None:
        self.is_leaf = is_leaf
        self.found: list[Place] = []
        self.optimizers: list[Place] = []
        self.later: deque[Place] = deque()
        self.is_fruitful: dict[int, bool] = {}  # of each node that was met; not while it is being visited
        self.revisits = self.characters = 0
        self.has_begun_attributes = False

    def visit(self, place: Place) -> None:
        node, before = place.node, len(self.found)
        is_new = id(node) not in self.is_fruitful
        if not is_new and (not self.is_fruitful[id(node)] or self.has_begun_attributes):
            return
        if place.depth > limits.MAX_NESTING:
            raise limits.beyond(limits.MAX_NESTING, "levels of nesting in a pickle")
        self.is_fruitful[id(node)] = False
        is_leaf = self.is_leaf(node)
        if is_leaf:
            self.found.append(place)
        else:
            is_constant = place.is_constant and not _is_module(node)
            for child in self._places(place, _members(node), is_constant, is_new):
                self.visit(child)
        if is_new and "param_groups" in fields(node):
            self.optimizers.append(place)
        if is_new and isinstance(node, StandIn):
            others = attributes(node).items() if is_leaf else _others(node)
            self.later += self._places(place, others, place.is_constant or _is_module(node), is_new)
        self.is_fruitful[id(node)] = len(self.found) > before
        self.has_begun_attributes |= not place.depth

    def _places(self, parent: Place, children: Children, is_constant: bool, is_new: bool) -> Iterator[Place]:
        for key, node in children:
            self.revisits += not is_new
            if self.revisits > limits.MAX_REVISITS:
                raise limits.beyond(limits.MAX_REVISITS, "shared references in a pickle")
            if type(key) is Key and is_new:
                self.later.append(Place(_joined(parent.name, "key"), key.value, parent.depth + 1, is_constant))
            if type(node) not in SCALARS:
                name = _joined(parent.name, _spelled(key))
                self.characters += len(name)
                if self.characters > limits.MAX_NAME_CHARACTERS:
                    raise limits.beyond(limits.MAX_NAME_CHARACTERS, "characters in the names of a pickle's objects")
                yield Place(name, node, parent.depth + 1, is_constant)


def _is_module(node: Any) -> bool:
    return isinstance(node, StandIn) and isinstance(node.state, dict) and "_parameters" in node.state


def _unsaved_buffers(module: StandIn) -> dict[str, Any]:
    """Gives the buffers that `state_dict` leaves out. Older protocols make a set from a list."""
    names, buffers = module.state.get("_non_persistent_buffers_set"), fields(module.state.get("_buffers"))
    names = names.arguments[0] if isinstance(names, StandIn) and names.arguments else names
    known = names[: len(buffers)] if type(names) is list else ()
    return {name: buffers[name] for name in known if type(name) is str and name in buffers}


def _members(node: Any) -> Iterator[tuple[Any, Any]]:
    if type(node) is dict:
        yield from node.items()
    elif type(node) in (list, tuple):
        yield from enumerate(node)
    elif isinstance(node, StandIn):
        if _is_module(node):
            unsaved = _unsaved_buffers(node)
            for registry in REGISTRIES:
                yield from (item for item in fields(node.state.get(registry)).items() if item[0] not in unsaved)
        yield from (node.entries or {}).items()
        yield from enumerate(node.items or ())
        yield from objects_in(node)
        match node.maker, node.arguments:
            case "collections.OrderedDict", (list() as pairs,):  # as Python 2 wrote it
                yield from (
                    (pair[0], pair[1]) if type(pair) is list and len(pair) == 2 else ("", pair) for pair in pairs
                )


def _others(node: StandIn) -> Iterator[tuple[Any, Any]]:
    """Gives an object's attributes, and the arguments from which it is made."""
    if _is_module(node):
        yield from ((key, value) for key, value in node.state.items() if key not in REGISTRIES)
        yield from _unsaved_buffers(node).items()
    elif named := attributes(node):
        yield from named.items()
    else:
        yield "", node.state
    yield "", node.arguments[0] if node.arguments and len(node.arguments) == 1 else node.arguments


def _spelled(key: Any) -> str:
    value = key.value if type(key) is Key else key
    return ".".join(map(_word, value[:8])) if type(value) is tuple else _word(value)


def _word(value: Any) -> str:
    match value := scalar_in(value):
        case str() | float() | None:
            return str(value)
        case int() if value.bit_length() <= 64:
            return str(value)
        case bytes():
            return value.decode(errors="replace")
        case StandIn(arguments=None):  # as Lightning keeps the state of a callback under its class
            return value.maker.rpartition(".")[2]
        case StandIn(arguments=(str() | int() as member,)):  # of an enum
            return _word(member)
    return "?"


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name and key else name or key
