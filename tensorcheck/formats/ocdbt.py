"""OCDBT, the tree of keys in which Orbax keeps Zarr's values. tensorstore parses its nodes, and checks their CRCs."""

from typing import Any
from urllib.parse import unquote

from tensorcheck import libraries
from tensorcheck.errors import OtherFormatError
from tensorcheck.formats import limits
from tensorcheck.formats.base import damage, leads_out
from tensorcheck.formats.keyed import Files, FlawedError, check_size
from tensorcheck.formats.parts import FilePart
from tensorcheck.records import Flaw

MANIFEST = "manifest.ocdbt"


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
                Flaw("truncated", f"{name} ends after {file.size:,} bytes, and should have {end:,} or more")
            )
        return file.part(int(offset), int(size))


def _dump(name: str, part: FilePart, file: str | None) -> Any:
    """Has tensorstore parse a node that lies in `file`, or else the manifest."""
    check_size(part)
    try:
        return libraries.call("tensorstore", "dump", part.read, part.size, file)
    except libraries.RefusedError as error:
        raise FlawedError(damage(f"{name} is damaged: {error}")) from None
