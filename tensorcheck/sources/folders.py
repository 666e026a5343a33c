"""From the paths that a user names to what lies below them."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorcheck.records import NotChecked
from tensorcheck.sources.files import DANGLING, same_file
from tensorcheck.words import natural

# The Hugging Face cache remembers which files a repository lacks as empty files in this folder.
ABSENCE_MARKERS = ".no_exist"


class Folder(NamedTuple):
    path: str
    names: list[str]  # of its files
    depth: int  # below the folder that was named


def is_checkpoint_name(name: str) -> bool:
    return name.lower().endswith(".safetensors") and not name.startswith("._")


def is_among(path: str, inputs: Iterable[str]) -> bool:
    """Whether the path names one of the checkpoints that the inputs lead to, by whatever link."""
    return os.path.isfile(path) and any(same_file(path, file) for top in inputs for file in _checkpoints(top))


def _checkpoints(top: str) -> Iterator[str]:
    yield top
    for folder in walk(top) if os.path.isdir(top) else ():
        if isinstance(folder, Folder):
            yield from (os.path.join(folder.path, name) for name in folder.names if is_checkpoint_name(name))


def walk(top: str) -> Iterator[Folder | NotChecked]:
    """Each folder before those in it, with `step-2` before `step-10`. Follows symbolic links, but never in a loop."""
    errors: list[OSError] = []
    seen: set[tuple[int, int]] = set()
    depths = {top: 0}
    for folder, subfolders, names in os.walk(top, onerror=errors.append, followlinks=True):
        try:
            status = os.stat(folder)
        except OSError as error:
            errors.append(error)
            continue
        if (status.st_dev, status.st_ino) in seen:
            subfolders.clear()
            continue
        seen.add((status.st_dev, status.st_ino))
        subfolders[:] = sorted((name for name in subfolders if name != ABSENCE_MARKERS), key=natural)
        depth = depths.pop(folder)
        depths |= {os.path.join(folder, name): depth + 1 for name in subfolders}
        # macOS keeps a file's attributes beside it, in `._name`, on disks that cannot hold them.
        names = sorted((name for name in names if not name.startswith("._")), key=natural)
        yield Folder(folder, names, depth)
        if not names and not subfolders and is_checkpoint_name(os.path.basename(folder)):
            yield NotChecked(path=folder, reason="an empty folder in place of a file", blocking=True)
        for path in (os.path.join(folder, name) for name in names if not is_checkpoint_name(name)):
            if os.path.islink(path) and not os.path.exists(path):  # it may have led to a folder of checkpoints
                yield NotChecked(path=path, reason=DANGLING, blocking=True)
    for failure in errors:
        yield NotChecked(path=failure.filename, reason=str(failure.strerror).lower(), blocking=True)
