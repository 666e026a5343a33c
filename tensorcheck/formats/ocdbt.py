"""OCDBT, the tree of keys in which Orbax keeps Zarr's values. tensorstore parses its nodes, and checks their CRCs."""

import re
from typing import Any
from urllib.parse import unquote

from tensorcheck import libraries
from tensorcheck.errors import OtherFormatError
from tensorcheck.formats import limits
from tensorcheck.formats.base import OpenFile, damage, leads_out
from tensorcheck.formats.keyed import Files, FlawedError, check_size
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.records import Breach, Flaw

MANIFEST = "manifest.ocdbt"
# The ways to its other files: those of values and nodes, and the manifest of each process that wrote a part of it.
PART = re.compile(r"(.*/)?([0-9a-f]{32}|ocdbt\.[^/]+/manifest\.ocdbt)", re.DOTALL)
SIGNATURE = b"\x0c\xdb"  # of manifests and nodes
START_BYTES = 4096


class Tree:
    """The keys and values of the latest version. Raises FlawedError if a node is lost or damaged."""

    def __init__(self, files: Files) -> None:
        self.files, self.manifest = files, files.value(MANIFEST)
        self.keys: dict[str, bytes | str] = {}  # each with its value, or the place of that
        manifest = _dump(MANIFEST, self.manifest, None)
        if "versions" not in manifest:
            raise OtherFormatError("its versions are in numbered manifests, which tensorcheck does not read")
        root = manifest["versions"][-1]["root"].get("location") if manifest["versions"] else None
        pending, seen = [(b"", root)] if root else [], set()
        while pending:
            prefix, place = pending.pop()
            if place in seen:
                raise FlawedError(damage("Its tree of keys reaches one node twice"))
            seen.add(place)
            file = place.removeprefix("btreenode:").rsplit(":", 2)[0]
            for entry in _dump(file.replace(":", "", 1), self._at(place), file)["entries"]:
                if "location" in entry:
                    pending.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                else:
                    key = (prefix + entry["key"]).decode(errors="replace")
                    self.keys[key] = entry.get("indirect_value") or entry["inline_value"]
            if len(self.keys) + len(pending) + len(seen) > limits.MAX_CHUNKS:
                raise limits.beyond(limits.MAX_CHUNKS, "chunks")

    @property
    def size(self) -> int:
        return self.files.size

    def value(self, key: str) -> FilePart:
        value = self.keys[key]
        return self.manifest.holding(value) if isinstance(value, bytes) else self._at(value)

    def _at(self, place: str) -> FilePart:
        """Gives the bytes at `KIND:BASE:PATH:OFFSET:SIZE`."""
        _, base, path, offset, size = map(unquote, place.split(":"))
        if leads_out(name := base + path):
            raise FlawedError(damage(f"Its tree of keys names {name!r}, which is not a file in its folder"))
        file, end = self.files.value(name), int(offset) + int(size)
        if end > file.size:
            raise FlawedError(
                Flaw(Breach.TRUNCATED, f"{name} ends after {file.size:,} bytes, and should have {end:,} or more")
            )
        return file.part(int(offset), int(size))


def strays(files: Files, entry: OpenFile, item_marker: str) -> dict[str, bytes]:
    """Gives the first bytes of the files that are named as its parts, and to which no key leads.

    The nodes of each process's own tree are left out, since every sound save has those.
    """
    markers = (key for key in files.keys if key.endswith((f"/{MANIFEST}", f"/{item_marker}")))
    other_items = tuple(key[: key.rindex("/") + 1] for key in markers if not PART.fullmatch(key))
    parts = filter(PART.fullmatch, files.keys - files.opened.keys())
    unused = sorted(key for key in parts if not key.startswith(other_items))

    def start_of(key: str) -> bytes:
        with files.folder.open(key) as file:
            return bytes(file.read(0, START_BYTES))

    starts = zip(unused, for_each(entry, start_of, unused), strict=True)
    return {key: start for key, start in starts if not start.startswith(SIGNATURE)}


def _dump(name: str, part: FilePart, file: str | None) -> Any:
    """Has tensorstore parse a node that lies in `file`, or else the manifest."""
    check_size(part)
    try:
        return libraries.call("tensorstore", "dump", part.read, part.size, file)
    except libraries.RefusedError as error:
        raise FlawedError(damage(f"{name} is damaged: {error}")) from None
