"""What all parts of a page share: escaped text, short names, and the frame of a figure."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from itertools import takewhile
from typing import Literal

from tensorcheck.paths import slashed
from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.words import printable

Level = Literal["", "warning", "error"]  # of a row, a cell or a save; it is also the class that styles them
LEVELS: tuple[Level, ...] = ("", "warning", "error")

_HUB_CACHE = regex(r"(?:\A|/)models--([^/]+)/snapshots/[^/]+")
_NAMES_NO_MODEL = regex(r"(\w+_)?(model|weights|consolidated|checkpoint|step|epoch|final|best|last)([-_=.\d].*)?")


def text(words: str) -> str:
    return escape(printable(words))


def shortened(words: str, length: int) -> str:
    """Keeps the start, which names the model or its part, and the end, which tells its neighbours apart."""
    start = (length - 1) // 2
    return words if len(words) <= length else f"{words[:start]}…{words[start + 1 - length :]}"


def model_name(path: str) -> str:
    """Gives the end of a path, from the last part that is more than `model.safetensors` or `checkpoint-200`."""
    with suppress(FileNotFoundError):  # the working directory has been deleted
        path = path if "://" in path else os.path.abspath(path)
    *folders, name = _HUB_CACHE.sub(r"/\1", slashed(path)).rstrip("/").split("/")
    parts = [name]
    while folders and len(parts) < 3 and _NAMES_NO_MODEL.fullmatch(parts[0]):
        parts.insert(0, folders.pop())
    return shortened("/".join(parts), 80)


def shared_folder(paths: Sequence[str]) -> str:
    """Gives the start that all paths have, up to its last slash."""
    levels = zip(*(slashed(path).split("/")[:-1] for path in paths), strict=False)
    length = sum(len(names[0]) + 1 for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return paths[0][:length] if length else ""


def level_of(findings: Iterable[Finding]) -> Level:
    severities = {finding.severity for finding in findings}
    return "error" if "error" in severities else "warning" if "warning" in severities else ""


def key(look: str, meaning: str) -> str:
    """Gives one entry of a legend. Only its swatch is coloured, so its words keep their contrast."""
    return f'<li><i class="{look}"></i>{text(meaning)}</li>'


def figure(look: str, title: str, drawing: str, legend: Iterable[str], note: str = "") -> str:
    caption = f"<figcaption><h2>{text(title)}</h2>{f'<p>{text(note)}</p>' if note else ''}</figcaption>"
    picture = f'<div class="drawing" role="img" aria-label="{text(title)}">{drawing}</div>'
    return f'<figure class="{look}">{caption}<ul class="legend">{"".join(legend)}</ul>{picture}</figure>'
