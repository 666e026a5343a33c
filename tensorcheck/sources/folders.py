"""From the paths that a user names to the files to scan."""

import os
from collections.abc import Iterable, Iterator

from tensorcheck.records import NotChecked

# The Hugging Face cache remembers which files a repository lacks as empty files in this folder.
ABSENCE_MARKERS = ".no_exist"


def is_checkpoint_name(name: str) -> bool:
    """macOS keeps a file's attributes beside it, in `._name`, on disks that cannot hold them."""
    return name.lower().endswith(".safetensors") and not name.startswith("._")


def find_files(paths: Iterable[str]) -> list[str | NotChecked]:
    """Each named file, and the safetensors files below each named folder in the order of their names."""
    found: dict[str | NotChecked, None] = {}
    for path in paths:
        if os.path.isdir(path):
            nothing = NotChecked(path=path, reason="no .safetensors files in this folder", blocking=True)
            found |= dict.fromkeys(list(_walk(path)) or [nothing])
        else:
            found[path] = None
    return list(found)


def _walk(top: str) -> Iterator[str | NotChecked]:
    """Follows symbolic links, and enters each folder once."""
    errors: list[OSError] = []
    seen: set[tuple[int, int]] = set()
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
        subfolders[:] = sorted(name for name in subfolders if name != ABSENCE_MARKERS)
        yield from (os.path.join(folder, name) for name in sorted(names) if is_checkpoint_name(name))
    for failure in errors:
        yield NotChecked(path=failure.filename, reason=str(failure.strerror).lower(), blocking=True)
