"""From the paths that a user names to what lies below them."""

import os
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tensorcheck.errors import ReadError
from tensorcheck.formats.registry import SAFETENSORS, format_named
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage
from tensorcheck.storage.outputs import DRAFT_NAME
from tensorcheck.words import natural

# The Hugging Face cache remembers which files a repository lacks as empty files in this folder.
ABSENCE_MARKERS = ".no_exist"


Skips = Callable[[str, str | None], object]  # by a subfolder's name and target


class Folder(NamedTuple):
    path: str
    identity: Hashable
    names: list[str]  # of its files
    depth: int  # below the folder that was named
    target: str | None  # the real path, if it is a link


def is_checkpoint_name(name: str) -> bool:
    return format_named(name) is not None and not name.startswith("._")


def is_safetensors_name(name: str) -> bool:
    return name.lower().endswith(SAFETENSORS.suffixes) and not name.startswith("._")


def walk(
    storage: Storage, top: str, seen: set[Hashable], skips: Skips = lambda name, target: False
) -> Iterator[Folder | NotChecked]:
    """Gives each folder before those in it, and `step-2` before `step-10`. It follows links, but to none in `seen`."""
    pending: list[tuple[str, int, str | None]] = [(top, 0, None)]
    while pending:
        path, depth, target = pending.pop()
        try:
            identity, folders, names, gaps = storage.listing(path)
        except ReadError as error:
            yield NotChecked(path=path, reason=str(error), blocking=True)
            continue
        if identity in seen:
            continue
        seen.add(identity)
        for name in sorted(folders, key=natural, reverse=True):
            if name != ABSENCE_MARKERS and not DRAFT_NAME.fullmatch(name) and not skips(name, folders[name]):
                pending.append((os.path.join(path, name), depth + 1, folders[name]))
        # macOS keeps a file's attributes beside it, in `._name`, on disks that cannot hold them.
        names = sorted((name for name in names if not name.startswith("._")), key=natural)
        yield Folder(path, identity, names, depth, target)
        if not names and not folders and is_safetensors_name(os.path.basename(path)):
            yield NotChecked(path=path, reason="an empty folder in place of a file", blocking=True)
        for gap in sorted(gaps, key=lambda gap: natural(gap.path or "")):
            name = os.path.basename(gap.path or "")
            if not is_checkpoint_name(name) and not name.startswith("._"):  # opening a checkpoint will say the same
                yield gap
