"""Describes the torch module that a TorchModuleWrapper keeps pickled in Keras's config. The pickle is not run."""

import base64
import io
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.formats.limits import Budget
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.standins import PERSISTENT, Key, Payload, StandIn, fields, is_dict, is_module
from tensorcheck.formats.pickles.unpickler import ERRORS, unpickle
from tensorcheck.records.tensors import Source
from tensorcheck.words import counted, crc_name

PICKLE, SET = "data.pkl", "builtins.set"
MAX_KEY_CHARACTERS, MAX_AXES = 500, 16
# Keras sets the mode at each call. The others say what is stored with the weights, and is compared there.
NO_SETTINGS = "training", "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"


@dataclass(frozen=True)
class _HeldFile:
    data: bytes
    version: Source

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]


def module_settings(key: str, text: str) -> dict[str, Any]:
    """Gives the classes and the attributes of a module in base64. One that cannot be read goes by its checksum."""
    try:
        members = _members(base64.b64decode(text))
        found = unpickle(FilePart.whole(_HeldFile(members[PICKLE], Source())), 0, Budget())
        if not found.error:
            return dict(_Flattener(members).settings(key, found.root))
    except (*ERRORS, ReadError, RuntimeError, zipfile.BadZipFile):
        pass
    return {key: f"an unreadable module with the {crc_name(text.encode(errors='replace'))}"}


def _members(data: bytes) -> dict[str, bytes]:
    """Opens what `torch.save` wrote, which is a zip archive of one folder, and is not compressed."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if any(own.compress_type != zipfile.ZIP_STORED for own in members) or sum(
            own.file_size for own in members
        ) > len(data):
            raise ValueError("torch did not write it")
        return {member.filename.partition("/")[2]: archive.read(member) for member in members}


class _Flattener:
    """Turns a pickle's objects into keys and plain values. An object that is met again goes by its first key."""

    def __init__(self, members: Mapping[str, bytes]) -> None:
        self.checksums = {name: crc_name(data) for name, data in members.items()}
        self.first_keys: dict[int, str] = {}

    def settings(self, key: str, node: Any) -> Iterator[tuple[str, Any]]:
        if len(key) > MAX_KEY_CHARACTERS:
            raise ValueError("it is nested too deeply")
        if isinstance(node, StandIn) and node.arguments is None:  # a class or a function
            yield key, node.maker
        elif isinstance(node, StandIn) and node.maker == PERSISTENT:  # a tensor's values, on whichever device
            _, kind, name, *_ = node.arguments or ()
            yield key, f"a {kind.maker} with the {self.checksums['data/' + name]}"
        elif not isinstance(node, StandIn | Key | Payload | dict | list | tuple):
            yield key, repr(node) if isinstance(node, bytes) else node
        elif isinstance(node, tuple) and len(node) <= MAX_AXES and all(isinstance(item, int | float) for item in node):
            yield key, list(node)  # such as a stride, of which it is chance whether two layers share one
        elif id(node) in self.first_keys:
            yield key, f"the same as {self.first_keys[id(node)]}"
        elif isinstance(node, Payload):
            self.first_keys[id(node)] = key
            yield key, crc_name(node.part.read(0, node.part.size))
        elif parts := _parts(node):
            self.first_keys[id(node)] = key
            yield key, node.maker if isinstance(node, StandIn) else counted(len(parts), "item")
            for name, part in parts:
                yield from self.settings(f"{key}.{name}", part)
        elif isinstance(node, StandIn) and not is_dict(node):  # each version of torch has other empty dicts of hooks
            yield key, node.maker


def _parts(node: Any) -> list[tuple[str, Any]]:
    """Names what an object holds. A module holds its children, its attributes, and the buffers that are not saved."""
    if isinstance(node, Key):
        return [("key", node.value)]
    if isinstance(node, dict):
        odd_keys = [(f"key {place}", name) for place, name in enumerate(node) if isinstance(name, Key)]
        values = ((place if isinstance(name, Key) else name, value) for place, (name, value) in enumerate(node.items()))
        return odd_keys + [(str(name), value) for name, value in values]
    if not isinstance(node, StandIn):
        return [(str(place), item) for place, item in enumerate(node)]
    if node.maker == SET:  # whose order changes from one run of Python to the next
        return _parts(sorted(_members_of_a_set(node), key=lambda item: str(item) if isinstance(item, str) else ""))
    if is_module(node):
        state = node.state
        children, unsaved = fields(state.get("_modules")), _members_of_a_set(state.get("_non_persistent_buffers_set"))
        buffers = {name: value for name, value in fields(state.get("_buffers")).items() if name in unsaved}
        settings = {name: value for name, value in state.items() if name not in NO_SETTINGS}
        return [*_parts(children | buffers | settings), ("children()", ", ".join(children))]
    parts = {"arguments": node.arguments, "items": node.items, "entries": node.entries, "state": node.state}
    return [(name, part) for name, part in parts.items() if part not in (None, ())]


def _members_of_a_set(node: Any) -> list[Any]:
    match node:
        case StandIn(arguments=(list() as members,)):
            return members
    return []
