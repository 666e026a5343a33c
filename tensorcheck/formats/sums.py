"""Lists of SHA-256 sums, as each system's tools write them."""

import json
import re
from typing import NamedTuple

MAX_SUMS_BYTES, MAX_LINE = 64_000_000, 10_000

_HASH, _NAME = "(?P<hash>[0-9a-f]{64})", "(?P<name>.+?)"
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(?P<escaped>\\)?{_HASH}(?: [ *^]|[ \t]+\*?){_NAME}",  # sha256sum, shasum and sha256 -r
        rf"(?P<escaped>\\)?SHA2?-?256 ?\({_NAME}\) ?= ?{_HASH}",  # BSD, --tag and OpenSSL
        rf"(?:sha256[:=] ?)?{_HASH}",
        rf"SHA256 +{_HASH} +{_NAME}",  # PowerShell's table
        rf'"SHA256"[,;]"{_HASH}"[,;]"{_NAME}"',  # its CSV
        rf"Hash +: {_HASH}\nPath +: {_NAME}",  # its list
        rf"SHA256 hash of (?:file )?{_NAME}:\n(?P<hash>(?:[0-9a-f]{{2}} ?){{32}})",  # certutil
    )
]
_LIKE_A_HASH = re.compile(r"[0-9a-fA-F]{32}")
_ESCAPES = {"n": "\n", "r": "\r"}


class Sum(NamedTuple):
    digest: bytes
    name: str | None  # with / between its steps, or None for a bare hash


def parse(data: bytes | bytearray) -> tuple[list[Sum], list[int]]:
    """Gives the sums, and the numbers of the lines that look like one and are none. Raises ValueError if not text."""
    text = data.decode(json.detect_encoding(bytes(data[:4])), "surrogateescape")
    lines = [line.strip(" \t\ufeff\x1a")[:MAX_LINE] for line in re.split(r"\r\n|[\r\n\0]", text)]
    sums, bad, number = [], [], 0
    while number < len(lines):
        line, pair = lines[number], "\n".join(lines[number : number + 2])
        matches = (form.fullmatch(text) for text in (line, pair) for form in _FORMS)
        found = next(filter(None, matches), None)
        if found:
            sums.append(Sum(bytes.fromhex(found["hash"]), _name(found.groupdict())))
            number += found[0].count("\n")
        elif _LIKE_A_HASH.search(line) and not line.startswith(("#", ";")):
            bad.append(number + 1)
        number += 1
    return sums, bad


def _name(parts: dict[str, str | None]) -> str | None:
    name = parts.get("name")
    if not name or name in ("-", "stdin"):
        return None
    if parts.get("escaped"):
        return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), name)
    return name.replace("\\", "/")


def with_another_digest(data: bytes, old: bytes, new: bytes) -> bytes | None:
    """Gives a list in which one sum is replaced, in its encoding and letter case. None unless it is there just once."""
    for encoding in ("ascii", "utf-16-le", "utf-16-be"):
        for case in (str.lower, str.upper):
            before, after = (case(digest.hex()).encode(encoding) for digest in (old, new))
            if data.count(before) == 1:
                return data.replace(before, after)
    return None
