"""What each item of an Orbax step must hold, going by the handler that the step names for it."""

import json
import posixpath

from tensorcheck.errors import ReadError
from tensorcheck.formats import orbax_documents as documents
from tensorcheck.formats.base import Neighbourhood, damage, leads_out
from tensorcheck.formats.keyed import FlawedError, check_size
from tensorcheck.formats.parts import FilePart
from tensorcheck.records import Breach, Flaw

OF_A_STEP, OF_AN_ITEM, COMMITTED = "_CHECKPOINT_METADATA", "_METADATA", "commit_success.txt"
OF_TREES = "StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler"
OF_AN_ARRAY = ".ArrayCheckpointHandler"  # which older saves keep without a tree
OF_JSON = ".JsonCheckpointHandler", ".JsonHandler", ".MetricsHandler"
OF_PROTOS = ".ProtoCheckpointHandler", ".ProtoHandler"
USUAL_NAMES = "metadata", "data.json", "metrics", "proto.pbtxt"  # unless the handler was given another
# A random key is two items, NAME and NAME_metadata. This is the handler of the first.
OF_KEYS = {
    "JaxRandomKeyCheckpointHandler": "orbax.ArrayCheckpointHandler",
    "NumpyRandomKeyCheckpointHandler": "orbax.PyTreeCheckpointHandler",
}
MAY_WRITE_NOTHING = "Copy the whole folder again, unless this item's handler writes nothing."
MAY_BE_BLANK = "Copy the whole folder again, unless every field of this message has its default value."
INTERRUPTED = "The save was interrupted, or is still being written. Resume from an earlier one."
UNCOMMITTED = Flaw(Breach.TRUNCATED, "The save was never committed", advice=INTERRUPTED)


class StepCheck:
    """Checks the items of a step, but for the arrays of trees, which are judged when their own folders are read."""

    def __init__(self, folder: Neighbourhood) -> None:
        self.folder = folder
        self.flaws: list[Flaw] = []
        self.gaps: list[str] = []  # why a file or a folder could not be read
        # These go by the way to each item, which is empty if the step is its own one item.
        self.doubts: dict[str, str] = {}  # what cannot be checked without the user's code
        self.custom: set[str] = set()  # whose handlers may write anything
        for way, handler in self._handlers().items():
            try:
                self._check_item(way, handler)
            except ReadError as error:
                self.gaps.append(f"{way or 'its item'}: {error}")

    def _handlers(self) -> dict[str, str]:
        """Gives the handler of each item, by the way to its folder."""
        if not self.folder.has(OF_A_STEP):
            return {}
        try:
            with self.folder.open(OF_A_STEP) as file:
                step = documents.parsed(OF_A_STEP, FilePart.whole(file), documents.Step)
        except FlawedError as error:
            self.flaws.append(error.flaw)
            return {}
        except ReadError as error:
            self.gaps.append(f"{OF_A_STEP}: {error}")
            return {}
        if step.commit_timestamp_nsecs is None:
            self.flaws.append(UNCOMMITTED)
            return {}
        if isinstance(step.item_handlers, str):
            return {"": step.item_handlers}
        return {way: str(handler) for way, handler in (step.item_handlers or {}).items() if not leads_out(way)}

    def _check_item(self, way: str, handler: str) -> None:
        if handler.endswith(OF_TREES):
            tree = posixpath.join(way, OF_AN_ITEM)
            # A folder that may not be entered seems to have no file, and listing it tells why.
            if not self.folder.has(tree) and OF_AN_ITEM not in self._files_of(way):
                self.flaws.append(lacking(tree))
            return
        is_orbaxs, files = handler.startswith("orbax."), self._files_of(way)
        written = [posixpath.join(way, name) for name in [name for name in files if name in USUAL_NAMES] or files]
        if not files:
            flaw = lacking(f"the files of {way or 'its item'}")
            is_in_doubt = not is_orbaxs and self.folder.has(posixpath.join(way, COMMITTED))
            self.flaws.append(flaw._replace(severity="warning", advice=MAY_WRITE_NOTHING) if is_in_doubt else flaw)
        elif is_orbaxs and handler.endswith(OF_JSON):
            self.flaws += filter(None, (_flaw_of_json(name, self._read(name)) for name in written))
        elif is_orbaxs and handler.endswith(OF_PROTOS):
            self.flaws += filter(None, (_flaw_of_a_proto(name, self._read(name)) for name in written))
            self.doubts[way] = "whether its message is whole, which takes its schema"
        elif of_the_key := OF_KEYS.get(handler.rpartition(".")[2]):
            name = next((file for file in files if "/" in file), "key").partition("/")[0].removesuffix("_metadata")
            key = posixpath.join(way, name)
            self._check_item(key, of_the_key)
            self._check_item(f"{key}_metadata", "orbax.JsonCheckpointHandler")
        elif not (is_orbaxs and handler.endswith(OF_AN_ARRAY)):
            self.doubts[way] = f"whether it can be restored, which takes its handler {handler!r:.200}"
            self.custom.add(way)

    def _files_of(self, way: str) -> list[str]:
        """Gives the way from an item's folder to each file that its handler wrote."""
        if way and not self.folder.has(way):
            return []
        files = (file.removeprefix(f"{way}/") for file in self.folder.all_below(way))
        return sorted(own for own in files if own[0] != "." and posixpath.basename(own) not in (COMMITTED, OF_A_STEP))

    def _read(self, way: str) -> bytes:
        with self.folder.open(way) as file:
            check_size(file)
            return bytes(file.read(0, file.size))


def lacking(what: str) -> Flaw:
    return Flaw(Breach.MISSING_SHARD, f"The save lacks {what}, without which it cannot be restored")


def _flaw_of_json(way: str, data: bytes) -> Flaw | None:
    """Parses it as Orbax does, which takes any value, and not only an object."""
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        return damage(f"{way} is not valid JSON: {error}")
    return None


def _flaw_of_a_proto(way: str, text: bytes) -> Flaw | None:
    """Checks a message in text without its schema. Each field ends a line, and those of inner messages are indented."""
    if not text:
        return Flaw(Breach.TRUNCATED, f"{way} is empty", severity="warning", advice=MAY_BE_BLANK)
    if b"\0" in text:
        return damage(f"{way} is not a message in text")
    last_line = text.rstrip().rpartition(b"\n")[2]
    if not text.endswith(b"\n") or last_line.startswith(b" ") or last_line.endswith(b"{"):
        return Flaw(Breach.TRUNCATED, f"{way} ends inside a field")
    return None
