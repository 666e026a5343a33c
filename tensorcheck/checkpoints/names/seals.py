"""Where seals lie."""

import os

from tensorcheck.storage.urls import is_url
from tensorcheck.words import absolute

SEAL = "tensorcheck.seal"  # of the folder in which it lies


def seal_of_file(path: str) -> str:
    return f"{path}.{SEAL}"


def is_seal_name(name: str) -> bool:
    return name == SEAL or name.endswith(f".{SEAL}")


def seals_above(folder: str) -> list[str]:
    """Lists where the seals of the folders around a local one would lie, the nearest first, by link and in fact."""
    places = []
    for path in () if is_url(folder) else (os.path.normpath(absolute(folder)), os.path.realpath(folder)):
        while path != (path := os.path.dirname(path)):
            places.append(os.path.join(path, SEAL))
    return list(dict.fromkeys(places))
