"""The numbers in the name of one file or folder, and what each may count."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from tensorcheck.formats.registry import FORMATS


class Unit(IntEnum):
    """What the word beside a number says that it counts. The surest sign of a step comes first."""

    STEP = 0
    SAVE = 1  # `checkpoint-200`
    EPOCH = 2  # or a stage, in which steps may start afresh
    UNKNOWN = 3


class Number(NamedTuple):
    unit: Unit
    value: float
    series: str  # the name up to it, with `#` for each number


class Name(NamedTuple):
    numbers: tuple[Number, ...]  # that may tell when it was saved
    pattern: str  # the whole name, with `#` for each number
    tag: str  # the words that tell it from others of its step, such as `ema` or `rank1`


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.DOTALL | re.ASCII)


_STEP = r"steps?|iter(?:ation)?s?|updates?"
_UNITS = {
    Unit.STEP: _pattern(rf".*({_STEP})|ba|it"),
    Unit.SAVE: _pattern(r".*(checkpoint|ckpt)"),
    Unit.EPOCH: _pattern(r".*epoch|ep|stage|phase"),
}
_PART = _pattern(r".*rank|shard|part|gpu|worker|node|layer|[tpdm]p")
_SETTING = _pattern(r"v|version|seed|fold|lr|bs|dim|alpha|tokens|.*(loss|acc|accuracy|score|reward)|ppl|fid|bleu|wer")
_NUMBER = _pattern(
    r"(?:(?<![a-z])(?P<label>[a-z]+)(?P<gap>[-_=. ]?))?"  # step-
    r"(?P<digits>\d+(?P<fraction>\.\d+)?)(?P<exponent>e-\d+)?"  # 1.5
    r"(?:(?P<scale>[kmb])(?![a-z]))?"  # M
    rf"(?:[-_ ]?(?P<after>{_STEP}|bits?)(?![a-z]|[-_=. ]?\d)"  # _steps, unless that labels the next number
    r"|(?P<letters>[a-z]+(?![a-z\d])))?"  # px
)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
MAX_DIGITS = 18

_SUFFIXES = "".join(rf"|{re.escape(suffix)}\Z" for known in FORMATS for suffix in known.suffixes)
_DECORATION = _pattern(
    r"-(\d+|\*)-of-\d+|[._-](bf|fp?)(8|16|32)(?![a-z\d])|[._-]i?q\d_\w+|\.safetensors.*|\.bin\.index.*"
    r"|(__\d+)?\.metadata\Z|(\.pth)?\.tar\Z|\.pkl\Z"
    r"|\.orbax-checkpoint-tmp.*|\.weights\.h5\Z|\.(keras|nemo|zarr|zip|tgz|tar\.(gz|bz2|xz|zst))\Z" + _SUFFIXES
)
_HASH = _pattern(r"[-_.](?!(e|ba)\d+\b|\d+b\b)(?=[\da-f]*[a-f])(?=[a-f]*\d)[\da-f]{4,}(?![a-z\d])")
_TIME = _pattern(r"(?<!\d)(20\d\d)-?([01]\d)-?([0-3]\d)(?:[-_t ](\d\d)[-_:]?(\d\d)[-_:]?(\d\d))?(?!\d)")
_EPOCH_AND_STEP = _pattern(r"(?<![a-z\d])e(\d+)[-_]s(\d+)(?![a-z\d])")
# A folder for one of several runs, and a module of sentence-transformers.
_NO_SAVE = re.compile(r"(version|run|exp|seed|fold|trial)[-_]?\d+|\d\d?_[A-Z][A-Za-z]+", re.ASCII)
_MOMENT = _pattern(r"(?<![a-z])(final|last|latest|best|tmp)(?![a-z])[-_. ]?")
_FILLER = _pattern(rf"checkpoint|ckpt|epoch|{_STEP}|global|final|last|latest|best|tmp|model|pytorch|diffusion|val|\D")
_WORD = re.compile(r"[^\W_]+")


@lru_cache(1 << 14)
def parse(name: str, is_folder: bool) -> Name:
    plain = _EPOCH_AND_STEP.sub(r"epoch\1-step\2", _DECORATION.sub("", name))
    plain = _TIME.sub(lambda time: "".join(time.groups("00")), _HASH.sub("", _MOMENT.sub("", plain)))
    numbers, pattern, words, end = [], "", "", 0
    for match in _NUMBER.finditer(plain):
        before, label, end = plain[end : match.start()], match["label"] or "", match.end()
        pattern += before + label + (match["gap"] or "")
        if (unit := _unit_of(match)) is not None:
            value = float(match["digits"]) if match["fraction"] else int(match["digits"])
            value *= _SCALES[(match["scale"] or "").lower()]
            numbers.append(Number(unit, value if unit is Unit.EPOCH else round(value), pattern))
        words += f"{before} {_words_of(match, unit)} "
        pattern += "#"
    is_no_save = is_folder and _NO_SAVE.fullmatch(name)
    return Name(() if is_no_save else tuple(numbers), pattern + plain[end:], _joined(words + plain[end:]))


def role_of(name: str) -> str:
    """Gives what stays the same from step to step in the name of something inside a save, such as `text_encoder_2`."""

    def kept(match: re.Match[str]) -> str:
        is_passing = match["fraction"] or _unit_of(match) not in (None, Unit.UNKNOWN)
        return " " if is_passing else match[0]

    return _joined(_NUMBER.sub(kept, _DECORATION.sub("", name)))


def moment_of(name: str) -> str:
    """Gives the word, such as `last` or `best`, that stands in a name in place of a step."""
    return match[1].lower() if (match := _MOMENT.search(name)) else ""


def _unit_of(match: re.Match[str]) -> Unit | None:
    """Says what a number counts, or None for a score, a size, a setting or a rank."""
    label, after = match["label"] or "", (match["after"] or "").lower()
    if match["exponent"] or after.startswith("bit") or len(match["digits"]) > MAX_DIGITS:
        return None
    unit = Unit.STEP if after else next((unit for unit, words in _UNITS.items() if words.fullmatch(label)), None)
    if unit in (Unit.STEP, Unit.EPOCH):
        return unit
    if match["letters"] or match["scale"] in ("b", "B") or (match["fraction"] and not match["scale"]):
        return None
    is_in_a_word = label and not match["gap"] and label.lower() not in ("s", "e")
    return unit or (None if is_in_a_word or _PART.fullmatch(label) or _SETTING.fullmatch(label) else Unit.UNKNOWN)


def _words_of(match: re.Match[str], unit: Unit | None) -> str:
    """Gives what is left of a number and its label in a tag."""
    label = match["label"] or ""
    if _PART.fullmatch(label):
        return label + match["digits"]
    if unit is Unit.UNKNOWN or (match["fraction"] and not _SETTING.fullmatch(label)):
        return label
    return "" if unit is not None or _SETTING.fullmatch(label) else match[0]


def _joined(words: str) -> str:
    return "_".join(word for word in _WORD.findall(words) if not _FILLER.fullmatch(word))
