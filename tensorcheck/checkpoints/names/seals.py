"""Where seals and lists of checksums lie, and which files a seal covers."""

import os
import re

from tensorcheck import system
from tensorcheck.formats.registry import folder_format_of
from tensorcheck.paths import absolute, below, is_url, join

SEAL = "tensorcheck.seal"  # of the folder in which it lies
SUMS = "SHA256SUMS"
SUMS_NAME = r"(?is)(?!\._)(?:(?P<stem>.*)[._-])?sha-?256(?:sums?)?(?:\.txt)?"  # compiled on first use


def seal_of_file(path: str) -> str:
    return f"{path}.{SEAL}"


def is_seal_name(name: str) -> bool:
    return name.endswith(SEAL) and (name == SEAL or name.endswith(f".{SEAL}"))


def subject_of(path: str) -> str:
    """Gives the file or the folder that a seal is for. Any other path stands for itself."""
    if os.path.basename(path) == SEAL:
        return path.removesuffix(SEAL) or os.curdir
    return path.removesuffix(f".{SEAL}")


def is_list_of_sums(name: str) -> bool:
    return bool(re.fullmatch(SUMS_NAME, name))


def is_sealable(name: str) -> bool:
    return not is_seal_name(name) and (not name.startswith(".") or bool(folder_format_of(name)))


def is_hidden_folder(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def is_document(name: str) -> bool:
    """Whether it may be a config or a part of a tokenizer."""
    return name.endswith((".json", ".txt", ".model", ".tiktoken", ".jinja"))


def path_in(folder: str, name: str) -> str:
    """Gives the path of a file that a seal or a list of sums names, which they do in UTF-8 whatever the locale."""
    return join(folder, name if is_url(folder) else os.fsdecode(name.encode("utf-8", "surrogateescape")))


def name_in(folder: str, path: str) -> str:
    """The reverse of `path_in`, for a local file."""
    return os.fsencode(below(path, folder)).decode("utf-8", "surrogateescape")


def folders_above(path: str) -> list[str]:
    """Lists the folders around a local path, the nearest first, by link and in fact."""
    folders = []
    for place in () if is_url(path) else _spellings(path):
        while place != os.path.dirname(place):
            place = os.path.dirname(place)
            folders.append(place)
    return list(dict.fromkeys(folders))


def seals_above(folder: str) -> list[str]:
    """Lists where the seals of the folders around a local one would lie, the nearest first."""
    return [os.path.join(above, SEAL) for above in folders_above(folder)]


def reaches(above: str, folder: str) -> bool:
    """Whether the way down from one folder to another passes no hidden one. The step `..` counts as hidden."""
    ways = (below(place, above).split("/") for place in _spellings(folder))
    return any(not any(map(is_hidden_folder, way)) for way in ways)


def _spellings(path: str) -> dict[str, None]:
    return dict.fromkeys((os.path.normpath(absolute(path)), system.real_path(path)))
