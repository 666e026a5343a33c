"""The step at which something was saved, as its path tells it."""

import os
import re
from typing import NamedTuple

_NUMBER = r"(\d{1,18})(k(?![a-z]))?(?!\d)"
_PATTERNS = [  # the surest first
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?:steps?|iter(?:ation)?s?|updates?)[-_=. ]?{_NUMBER}",
        rf"(?:checkpoint|ckpt|epoch)[-_=. ]?{_NUMBER}",
        rf"(?:\A|(?<=[-_. ])[se]?){_NUMBER}(?=\Z|[-_.][^\d]*\Z)",
    )
]
_DECORATION = re.compile(r"-(\d+|\*)-of-\d+|[._-](bf|fp?)(8|16|32)\b|\.safetensors.*", re.IGNORECASE | re.DOTALL)


class Save(NamedTuple):
    """`path` ends with the name that holds the step, and `role` is what stays the same from step to step."""

    step: int
    path: str
    role: str


def save_of(path: str) -> Save | None:
    """`path` leads from the run's folder to a checkpoint."""
    names = path.split(os.sep)
    plain = [_DECORATION.sub("", name) for name in names]
    for pattern in _PATTERNS:
        for depth, name in enumerate(plain):
            if match := pattern.search(name):
                role = os.path.join(re.sub(r"\d+", "", name), *plain[depth + 1 :])
                return Save(int(match[1]) * (1000 if match[2] else 1), os.path.join(*names[: depth + 1]), role)
    return None
