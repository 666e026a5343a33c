"""Shortens the names in a header and keeps its length, so that no value has to move."""

import json
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

_JSON_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')
_LENGTH_BYTES = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4, "BINUNICODE8": 8, "SHORT_BINSTRING": 1, "BINSTRING": 4}
# Each notes the finished object in the memo, which has no effect. `torch.load(weights_only=True)` allows both.
_PAD_2, _PAD_5 = pickle.BINPUT + bytes(1), pickle.LONG_BINPUT + bytes(4)


def in_json(text: bytes, names: Mapping[str, str]) -> bytes:
    """Replaces each string that is one of the names, and leaves all other bytes as they are."""

    def renamed(string: re.Match[bytes]) -> bytes:
        name = json.loads(string[0])
        return json.dumps(names[name], ensure_ascii=False).encode() if name in names else string[0]

    return _JSON_STRING.sub(renamed, text)


def in_pickle(data: bytes, names: Mapping[str, str], unwrapped: Callable[[str], str]) -> bytes:
    """Unwraps the keys that spell the names. Raises ValueError unless that gives each tensor its new name.

    The keys of a state dict's `_metadata`, which are those of the modules on the way to a tensor, change with them.
    """
    opcodes = list(pickletools.genops(data))
    strings = {text for opcode, text, _ in opcodes if opcode.name in _LENGTH_BYTES}
    keys: set[str] = set()
    for old, new in names.items():
        spelled = (key for key in _ends(old) if key in strings and old.removesuffix(key) + unwrapped(key) == new)
        key = next(spelled, None)
        if key is None:
            raise ValueError(f"the wrapper in {old} is not part of a key in a state dict")
        keys.update(key[: dot.start()] for dot in re.finditer(r"\.|\Z", key))
    body = bytearray()
    for (opcode, text, start), (_, _, stop) in pairwise(opcodes):
        code = data[start:stop]
        width = _LENGTH_BYTES.get(opcode.name)
        if width and isinstance(text, str) and text in keys:
            shorter = unwrapped(text).encode("utf-8" if "UNICODE" in opcode.name else "latin-1")
            code = code[:1] + len(shorter).to_bytes(width, "little") + shorter
        if opcode.name != "FRAME":  # a hint, whose length would no longer be right
            body += code
    end = opcodes[-1][2] or 0
    odd = _PAD_5 if (end - len(body)) % 2 else b""
    return bytes(body) + odd + _PAD_2 * ((end - len(body) - len(odd)) // 2) + data[end:]


def _ends(name: str) -> Iterator[str]:
    """Gives the name, and what follows each of its dots."""
    return (name[start.end() :] for start in re.finditer(r"\A|\.", name))
