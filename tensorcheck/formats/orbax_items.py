"""What each item of an Orbax step must hold, going by the handler that the step names for it."""

import json
import posixpath
from collections.abc import Iterator

from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Neighbourhood, damage
from tensorcheck.formats.keyed import check_size
from tensorcheck.records import Flaw

OF_A_STEP, OF_AN_ITEM, COMMITTED = "_CHECKPOINT_METADATA", "_METADATA", "commit_success.txt"
OF_TREES = "StandardCheckpointHandler", "PyTreeCheckpointHandler", "PyTreeHandler"
OF_JSON = ".JsonCheckpointHandler", ".JsonHandler", ".MetricsHandler"
JSON_NAMES = "metadata", "data.json", "metrics"  # unless the handler was given another
# A random key is two items, NAME and NAME_metadata. This is the handler of the first.
OF_KEYS = {
    "JaxRandomKeyCheckpointHandler": "orbax.ArrayCheckpointHandler",
    "NumpyRandomKeyCheckpointHandler": "orbax.PyTreeCheckpointHandler",
}
MAY_WRITE_NOTHING = "Copy the whole folder again, unless this item's handler writes nothing."


def flaws_of_an_item(step: Neighbourhood, way: str, handler: str) -> Iterator[Flaw]:
    """`way` is empty if the step is its own one item. A tree's arrays are judged when its own folder is read."""
    if handler.endswith(OF_TREES):
        if not step.has(tree := posixpath.join(way, OF_AN_ITEM)):
            yield lacking(tree)
        return
    is_orbaxs, files = handler.startswith("orbax."), _files_of(step, way)
    if not files:
        flaw = lacking(f"the files of {way or 'its item'}")
        is_in_doubt = not is_orbaxs and step.has(posixpath.join(way, COMMITTED))
        yield flaw._replace(severity="warning", advice=MAY_WRITE_NOTHING) if is_in_doubt else flaw
    elif is_orbaxs and handler.endswith(OF_JSON):
        for name in [name for name in files if name in JSON_NAMES] or files:
            yield from _flaws_of_json(step, posixpath.join(way, name))
    elif of_the_key := OF_KEYS.get(handler.rpartition(".")[2]):
        name = next((file for file in files if "/" in file), "key").partition("/")[0].removesuffix("_metadata")
        key = posixpath.join(way, name)
        yield from flaws_of_an_item(step, key, of_the_key)
        yield from flaws_of_an_item(step, f"{key}_metadata", "orbax.JsonCheckpointHandler")


def lacking(what: str) -> Flaw:
    return Flaw("missing-shard", f"The save lacks {what}, without which it cannot be restored")


def _files_of(step: Neighbourhood, way: str) -> list[str]:
    """Gives the way from an item's folder to each file that its handler wrote."""
    try:
        files = [file.removeprefix(f"{way}/") for file in step.all_below(way)]
    except ReadError:
        return []
    return sorted(file for file in files if file[0] != "." and posixpath.basename(file) not in (COMMITTED, OF_A_STEP))


def _flaws_of_json(step: Neighbourhood, way: str) -> Iterator[Flaw]:
    """Parses it as Orbax does, which takes any value, and not only an object."""
    try:
        with step.open(way) as file:
            check_size(file)
            json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        yield damage(f"{way} is not valid JSON: {error}")
    except ReadError as error:
        yield damage(f"{way} cannot be used: {error}")
