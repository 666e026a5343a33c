"""Names, numbers and tables as a person reads them."""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import compress, repeat
from operator import contains

# The last character of what GitHub's and Azure's runners take for a command in a job's log.
_RUNNER_COMMAND = re.compile(r"(\A *:|##(?:vso)?)((?<=:):|(?<!:)\[)")
_NUMBER = re.compile(r"[0-9]+")
NAMES_AT_ONCE = 1024


def printable(text: str) -> str:
    """Escapes what would move the cursor, start a line or command CI, since anyone may have written a name."""
    text = _RUNNER_COMMAND.sub(lambda match: f"{match[1]}\\x{ord(match[2]):x}", text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@lru_cache(1 << 15)
def matcher(*globs: str) -> Callable[[str], object]:
    """Tells whether a name fits any of the globs. A name with brackets can be given as it is."""
    return re.compile("|".join(f"{translate(glob)}|{re.escape(glob)}" for glob in globs) or "(?!)").fullmatch


def matches(name: str, *globs: str) -> bool:
    return bool(matcher(*globs)(name))


def containing(names: Sequence[str], *words: str, any_case: bool = False) -> list[int]:
    """Gives the places of the names that have one of the words. It takes little time over a million that do not."""
    places: set[int] = set()
    for start in range(0, len(names), NAMES_AT_ONCE):
        some = names[start : start + NAMES_AT_ONCE]
        text = "\n".join(some).lower() if any_case else "\n".join(some)
        for word in filter(text.__contains__, words):
            has_it = map(contains, map(str.lower, some) if any_case else some, repeat(word))
            places.update(compress(range(start, len(names)), has_it))
    return sorted(places)


def plainly(word: str) -> str:
    """Gives a key or a rule's name as it is spelled here, from `Huge_Value` and the like."""
    return word.strip().lower().replace("_", "-")


def nearest(word: str, known: Iterable[str]) -> str:
    """Suggests a known word, for the end of a message about one that is not."""
    from difflib import get_close_matches

    choices = list(known)
    if close := get_close_matches(word, choices, 1, 0.5):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices) if len(choices) < 50 else listed(choices)}"


def natural(name: str) -> str:
    """A key by which `layers.2` sorts before `layers.10`."""
    return _NUMBER.sub(lambda digits: f"\0{chr(min(len(digits[0]), 255))}{digits[0]}", name)


def nan_last(value: float) -> tuple[bool, float]:
    """A key by which NaN sorts after every number."""
    return math.isnan(value), value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(noun, count)}"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def listed(names: Sequence[str], count: int | None = None) -> str:
    """The first three of `count` names."""
    rest = (count or len(names)) - len(names[:3])
    return ", ".join(names[:3]) + (f" and {rest:,} more" if rest else "")


def ranges(numbers: Sequence[int]) -> list[str]:
    """Rising numbers, with neighbours joined: 3, 7-9."""
    starts = [n for i, n in enumerate(numbers) if not i or numbers[i - 1] != n - 1]
    ends = [n for i, n in enumerate(numbers, 1) if i == len(numbers) or numbers[i] != n + 1]
    return [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]


def joined(spans: Iterable[range]) -> list[range]:
    """The fewest spans that cover the same, in order."""
    result: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if result and span.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, span.stop))
        else:
            result.append(span)
    return result


def rounded(count: int, units: Sequence[str]) -> str:
    """A count in the largest unit, of a series that goes up by thousands, that leaves it 1 or more."""
    step = next((step for step in range(len(units)) if count < 999.5 * 1000**step), len(units) - 1)
    scaled = count / 1000**step
    return f"{scaled:.{1 if step and scaled < 99.95 else 0}f}{units[step]}"


def byte_size(count: int) -> str:
    return rounded(count, (" B", " kB", " MB", " GB", " TB", " PB"))


def value_count(count: int) -> str:
    return f"{rounded(count, ('', 'K', 'M', 'B', 'T'))} {plural('value', count)}"


def number(value: float | None) -> str:
    text = "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return text.replace("nan", "NaN").replace("inf", "Inf")


def spelled(setting: object) -> str:
    """Gives a value of a config as it would stand there, but no longer than fits in a message."""
    if isinstance(setting, float):
        return f"{setting:.9g}"
    text = "unset" if setting is None else json.dumps(setting, ensure_ascii=False)
    return text if len(text) <= 70 else f"{text[:67]}..."


def percent(share: float | None) -> str:
    """Spells a share in percent. One that falls short of the whole is never rounded to it."""
    if share is None or not math.isfinite(share):
        return number(share)
    return f"{share * 100:.{8 if 0.9995 <= share < 1 or 10 <= share < 1e4 else 3}g}%"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> Iterator[str]:
    """Aligns the first columns left, and the rest right. One very long cell does not widen its column."""
    widths = [max(len(cell) for cell in column if len(cell) <= 100) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(c.ljust(width) if i < text_columns else c.rjust(width) for i, (c, width) in cells).rstrip()


def crc_name(data: bytes | bytearray) -> str:
    """Names bytes that are compared, and are too many to show."""
    return f"CRC {zlib.crc32(data):08x}"
