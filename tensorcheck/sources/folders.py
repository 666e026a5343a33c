"""From the paths that a user names to the files to scan."""

import os
from collections.abc import Callable, Iterable, Iterator

from tensorcheck.records import NotChecked
from tensorcheck.sources.files import DANGLING, same_file

# The Hugging Face cache remembers which files a repository lacks as empty files in this folder.
ABSENCE_MARKERS = ".no_exist"


def is_checkpoint_name(name: str) -> bool:
    """macOS keeps a file's attributes beside it, in `._name`, on disks that cannot hold them."""
    return name.lower().endswith(".safetensors") and not name.startswith("._")


def find_files(paths: Iterable[str], wanted: Callable[[str], bool] = is_checkpoint_name) -> list[str | NotChecked]:
    """Each named file, and the files with a wanted name below each named folder in the order of their names."""
    found: dict[str | NotChecked, None] = {}
    for path in paths:
        if os.path.isdir(path):
            nothing = NotChecked(path=path, reason="no .safetensors files in this folder", blocking=True)
            found |= dict.fromkeys(list(_walk(path, wanted)) or [nothing])
        else:
            found[path] = None
    return list(found)


def is_among(path: str, inputs: Iterable[str]) -> bool:
    """Whether the path names one of the files that the inputs lead to, by whatever link."""
    return os.path.isfile(path) and any(same_file(path, file) for file in find_files(inputs) if isinstance(file, str))


def _walk(top: str, wanted: Callable[[str], bool]) -> Iterator[str | NotChecked]:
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
        if not names and not subfolders and is_checkpoint_name(os.path.basename(folder)):
            yield NotChecked(path=folder, reason="an empty folder in place of a file", blocking=True)
        for name in sorted(names):
            path = os.path.join(folder, name)
            if wanted(name):
                yield path
            elif os.path.islink(path) and not os.path.exists(path):  # it may have led to a folder of checkpoints
                yield NotChecked(path=path, reason=DANGLING, blocking=True)
    for failure in errors:
        yield NotChecked(path=failure.filename, reason=str(failure.strerror).lower(), blocking=True)
