"""Paths that stand for several: a glob, or a list on standard input."""

import codecs
import os
from collections.abc import Sequence

from tensorcheck import system
from tensorcheck.errors import TensorcheckError
from tensorcheck.paths import as_typed, is_url
from tensorcheck.words import natural

MAX_BYTES = 1 << 30
SNIFF_BYTES = 4096


def with_globs(paths: Sequence[str]) -> list[str]:
    """Expands `*` and `?`, as Windows' shells do not. A path that exists, or matches nothing, stands for itself."""
    return [match for path in paths for match in _matches(path) or [path]]


def _matches(path: str) -> list[str]:
    if ("*" not in path and "?" not in path) or is_url(path) or os.path.lexists(path):
        return []
    import glob

    return sorted(glob.glob(path.replace("[", "[[]"), recursive=True), key=natural)


def expanded(paths: Sequence[str]) -> list[str]:
    """Reads the list, if there is one, in place of the first `-`."""
    if "-" not in paths:
        return list(paths)
    place = paths.index("-")
    return [*paths[:place], *_read(), *(path for path in paths[place:] if path != "-")]


def _read() -> list[str]:
    """Reads one path from each line, or as `find -print0` gives them."""
    try:
        with open(0, "rb", closefd=False) as stream:
            start = stream.read(SNIFF_BYTES)
            if b"\0\0\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise TensorcheckError(
                    "standard input must be a list of paths, not UTF-16 or a checkpoint; save a stream to a file first"
                )
            data = (start + stream.read(MAX_BYTES)).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise TensorcheckError(f"cannot read standard input: {system.explain(error)}") from None
    if len(data) > MAX_BYTES:
        raise TensorcheckError(f"the list on standard input is longer than {MAX_BYTES:,} bytes")
    lines = data.split(b"\0") if b"\0" in data else data.splitlines()
    paths = [system.decode_path(line) for line in lines if line.strip()]
    if not paths:
        raise TensorcheckError("the list of paths on standard input is empty")
    bare = [path.strip().strip("\"'") for path in paths]  # a URL taken for a path would have its secrets shown
    return [url if is_url(url) else as_typed(path) for path, url in zip(paths, bare, strict=True)]
