"""The step at which something was saved, as its path tells it."""

import os
import re
from typing import NamedTuple

from tensorcheck.checkpoints.names.saves import SAVE_FOLDER
from tensorcheck.formats.registry import FORMATS

_NUMBER = r"(?:(\d{1,9}(?:\.\d{1,3})?)k(?![a-z])|(\d{1,18}))(?!\d)"
_PATTERNS = [  # the surest first
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?:steps?|iter(?:ation)?s?|updates?)[-_=. ]?{_NUMBER}",
        rf"(?:checkpoint|ckpt|epoch)[-_=. ]?{_NUMBER}",
        rf"(?:\A|(?<=[-_. ])[se]?){_NUMBER}(?=\Z|[-_.][^\d]*\Z)",
    )
]
_EPOCH = re.compile(r"epoch[-_=. ]?(\d{1,18})", re.IGNORECASE | re.ASCII)
_SUFFIXES = "".join(rf"|{re.escape(suffix)}\Z" for known in FORMATS for suffix in known.suffixes)
_DECORATION = re.compile(
    r"-(\d+|\*)-of-\d+|[._-](bf|fp?)(8|16|32)\b|\.safetensors.*|\.bin\.index.*|(__\d+)?\.metadata\Z" + _SUFFIXES,
    re.IGNORECASE | re.DOTALL,
)
_FILLER = re.compile(
    r"checkpoint|ckpt|epoch|steps?|iter(ation)?s?|updates?|global|final|last|best|tmp|model|pytorch|diffusion|.",
    re.IGNORECASE,
)


class Save(NamedTuple):
    """`path` ends with the name that holds the step. Some tools count steps afresh in each epoch."""

    epoch: int
    step: int
    path: str


def save_of(path: str) -> Save | None:
    """`path` leads from the run's folder to a checkpoint."""
    names = path.split(os.sep)
    saves = (depth for depth, name in enumerate(names) if SAVE_FOLDER.fullmatch(name))
    names = names[: next(saves, len(names)) + 1]  # DeepSpeed's `global_step100` lies in a Trainer's save
    for pattern in _PATTERNS:
        for depth, name in enumerate(names):
            if match := pattern.search(_DECORATION.sub("", name)):
                epoch, step = _EPOCH.search(name), int(match[2]) if match[2] else round(float(match[1]) * 1000)
                return Save(int(epoch[1]) if epoch else 0, step, os.path.join(*names[: depth + 1]))
    return None


def role_of(path: str) -> str:
    """What tells a checkpoint from the others of its step, and stays the same from step to step, such as `unet`."""
    save, names = save_of(path), _DECORATION.sub("", path).split(os.sep)
    numbered = save.path.count(os.sep) if save else None
    words = (re.findall(r"[^\W_\d]+" if depth == numbered else r"[^\W_]+", name) for depth, name in enumerate(names))
    kept = ("_".join(w for w in some if w.isdigit() or not _FILLER.fullmatch(w)) for some in words)
    return "/".join(filter(None, kept))
