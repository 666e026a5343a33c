"""Lists a folder and all below it, one folder at a time."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from tensorcheck.errors import ReadError
from tensorcheck.formats.foreign import is_spared
from tensorcheck.formats.registry import SNIFF_BYTES, format_of, is_checkpoint_name, is_safetensors_name
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Listing
from tensorcheck.storage.location import Location
from tensorcheck.storage.outputs import DRAFT_NAME
from tensorcheck.words import natural

# The Hugging Face cache remembers which files a repository lacks as empty files in this folder.
ABSENCE_MARKERS = ".no_exist"
LISTINGS_AHEAD = 32  # that are asked of a server before their turn

Skips = Callable[[str, str | None], object]  # by a subfolder's name, and its real path if it is a link


class Folder(NamedTuple):
    location: Location
    identity: Hashable
    names: list[str]  # of its files
    depth: int  # below the folder that was named
    target: str | None  # the real path, if it is a link


def walk(
    top: Location, seen: set[Hashable], skips: Skips = lambda name, target: False
) -> Iterator[Folder | NotChecked]:
    """Gives each folder before those in it, and `step-2` before `step-10`. It follows links, but to none in `seen`."""
    pending: list[tuple[Location, int, str | None]] = [(top, 0, None)]
    asked: dict[Location, Future[Listing]] = {}
    while pending:
        for folder, _, _ in () if top.is_local else reversed(pending[-LISTINGS_AHEAD:]):
            if folder not in asked:
                asked[folder] = _listers().submit(folder.listing)
        location, depth, target = pending.pop()
        try:
            identity, folders, names, gaps = asked.pop(location).result() if asked else location.listing()
        except ReadError as error:
            yield NotChecked(path=location.path, reason=str(error), blocking=True)
            continue
        if identity in seen:
            continue
        seen.add(identity)
        for name in sorted(folders, key=natural, reverse=True):
            if not (name.startswith(".") and is_passed_over(location / name)) and not skips(name, folders[name]):
                pending.append((location / name, depth + 1, folders[name]))
        attributes = {name for name in names if name.startswith("._") and _holds_attributes(location / name)}
        names = sorted((name for name in names if name not in attributes), key=natural)
        yield Folder(location, identity, names, depth, target)
        if not names and not folders and is_safetensors_name(location.name):
            yield NotChecked(path=location.path, reason="an empty folder in place of a file", blocking=True)
        for gap in sorted(gaps, key=lambda gap: natural(gap.path or "")):
            name = location.at(gap.path or "").name
            if not is_checkpoint_name(name) and name not in attributes:  # opening a checkpoint will say the same
                yield gap


def is_passed_over(folder: Location) -> bool:
    """Whether it is the draft of one of our outputs, or holds nothing but markers of absence."""
    if folder.name != ABSENCE_MARKERS:
        return bool(DRAFT_NAME.fullmatch(folder.name))
    return all(isinstance(inner, Folder) and _has_only_empty_files(inner) for inner in walk(folder, set()))


def _has_only_empty_files(folder: Folder) -> bool:
    try:
        for location in folder.location.children(folder.names):
            with location.open() as file:
                if file.size:
                    return False
    except ReadError:
        return False
    return True


@cache
def _listers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(LISTINGS_AHEAD, "tensorcheck")


def _holds_attributes(file: Location) -> bool:
    """Whether a `._name` is the file in which macOS keeps another's attributes, on a disk that cannot hold them."""
    return is_spared(file.name) or not format_of(file.start(SNIFF_BYTES))
