"""Names the tensors in a pickle by the way to them, as `state_dict` does: `model.layers.0.weight`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.pickles.arrays import objects_in, scalar_in
from tensorcheck.formats.pickles.standins import Key, StandIn, attributes, fields, is_dict, is_module
from tensorcheck.formats.pickles.training import Holder
from tensorcheck.records.tensors import Purpose

REGISTRIES = "_parameters", "_buffers", "_modules"  # of a torch module
SCALARS = frozenset((str, int, float, bool, type(None)))

Children = Iterable[tuple[Any, Any]]


class NamedNode(NamedTuple):
    name: str
    node: Any
    depth: int
    purpose: Purpose


class Walk:
    """Finds the leaves of a pickle, and the states of optimizers on the way to them.

    Containers and modules give a tensor each name that it has in them. Other objects often refer to each other, in
    endless ways. So their attributes come last, the nearest first, and name only what has no name yet.
    """

    def __init__(self, root: Any, is_leaf: Callable[[NamedNode], bool]) -> None:
        self.leaves: list[NamedNode] = []
        self.optimizers: list[NamedNode] = []
        self.weights: list[NamedNode] = []  # objects in a model that have a weight's name, and are no leaves
        self._is_leaf = is_leaf
        self._later: deque[NamedNode] = deque()
        self._has_leaves: dict[int, bool] = {}  # of each node that was met; False while it is being visited
        self._revisits = self._characters = 0
        self._allows_revisits = True
        self._visit(NamedNode("", root, 0, Purpose.UNKNOWN))
        self._allows_revisits = False
        while self._later:
            self._visit(self._later.popleft())

    def _visit(self, place: NamedNode) -> None:
        node, before = place.node, len(self.leaves)
        is_new = id(node) not in self._has_leaves
        if not is_new and not (self._allows_revisits and self._has_leaves[id(node)]):
            return
        if place.depth > limits.MAX_NESTING:
            raise limits.beyond(limits.MAX_NESTING, "levels of nesting in a pickle")
        self._has_leaves[id(node)] = False
        if self._is_leaf(place):
            self.leaves.append(place)
            if is_new and isinstance(node, StandIn) and node.state:
                self._later += self._places(place, attributes(node).items(), lambda *_: place.purpose, is_new)
        else:
            self._enter(place, is_new)
        self._has_leaves[id(node)] = len(self.leaves) > before

    def _enter(self, place: NamedNode, is_new: bool) -> None:
        node, holder = place.node, Holder(place.node, place.purpose, is_root=not place.depth)
        for child in self._places(place, _members(node), holder.purpose_of_member, is_new):
            self._visit(child)
        if is_new and "param_groups" in fields(node):
            self.optimizers.append(place)
        if is_new and isinstance(node, StandIn):
            self._later += self._places(place, _others(node), holder.purpose_of_attribute, is_new)
            if place.purpose is Purpose.MODEL and place.name.endswith(".weight") and not is_dict(node):
                self.weights.append(place)

    def _places(
        self, parent: NamedNode, children: Children, purpose_of: Callable[[Any, Any], Purpose], is_new: bool
    ) -> Iterator[NamedNode]:
        for key, node in children:
            self._revisits += not is_new
            if self._revisits > limits.MAX_REVISITS:
                raise limits.beyond(limits.MAX_REVISITS, "shared references in a pickle")
            if type(key) is Key and is_new:  # an optimizer that was pickled whole has its parameters as keys
                purpose = Purpose.MODEL if parent.purpose is Purpose.OPTIMIZER else parent.purpose
                self._later.append(NamedNode(_joined(parent.name, "key"), key.value, parent.depth + 1, purpose))
            if type(node) not in SCALARS:
                name = _joined(parent.name, _spelled(key))
                self._characters += len(name)
                if self._characters > limits.MAX_NAME_CHARACTERS:
                    raise limits.beyond(limits.MAX_NAME_CHARACTERS, "characters in the names of a pickle's objects")
                yield NamedNode(name, node, parent.depth + 1, purpose_of(key, node))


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
        if is_module(node):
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
    if is_module(node):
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
