"""The code of Keras's Lambda layers, which Python's `marshal` wrote. That module is not safe on a stranger's bytes."""

import base64
import io
import zlib

IS_REMEMBERED = 0x80  # a bit of an object's type, which says that later ones may refer to it
FIXED_SIZES = {"N": 0, "T": 0, "F": 0, ".": 0, "i": 4, "g": 8, "y": 16}  # constants and numbers, by their types
LENGTH_BYTES = dict.fromkeys("sutaAl(>", 4) | dict.fromkeys("zZ)", 1)  # of texts, long integers, tuples and sets
MAX_CHARACTERS = 1_000_000


def fingerprint(text: object) -> str | None:
    """Gives a checksum of code in base64, without the file and the lines where it stood. Other values give None."""
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        return None
    try:
        data = base64.b64decode(text)
        return f"code with the CRC {_checksum(io.BytesIO(data), []):08x}" if data[:1] in (b"c", b"\xe3") else None
    except (ValueError, LookupError, RecursionError):
        return None


def _checksum(stream: io.BytesIO, remembered: list[int]) -> int:
    """Reads one object."""
    first = stream.read(1)[0]
    kind, place = chr(first & ~IS_REMEMBERED), len(remembered)
    if kind == "r":
        return remembered[int.from_bytes(stream.read(4), "little")]
    if first & IS_REMEMBERED:
        remembered.append(0)

    def objects(count: int) -> list[int]:
        return [_checksum(stream, remembered) for _ in range(count)]

    content: object
    if kind in FIXED_SIZES:
        content = kind, stream.read(FIXED_SIZES[kind])
    elif kind == ":":  # a slice
        content = kind, objects(3)
    elif kind == "c":
        is_before_3_11 = stream.read(24)[20:21] not in (
            b"s",
            b"\xf3",
        )  # which has six counts, where later ones have five
        if not is_before_3_11:
            stream.seek(-4, io.SEEK_CUR)
        content = objects(8)[:3]  # the bytecode, its constants and its names; the rest names its variables and its file
        stream.read(4)  # its first line
        objects(1 if is_before_3_11 else 2)  # its tables of lines and of exceptions
    else:
        length = int.from_bytes(stream.read(LENGTH_BYTES[kind]), "little", signed=kind == "l")
        if kind in "()>":
            content = sorted(objects(length)) if kind == ">" else objects(length)
        else:
            content = length, stream.read(2 * abs(length) if kind == "l" else length)
    checksum = zlib.crc32(repr(content).encode())
    if first & IS_REMEMBERED:
        remembered[place] = checksum
    return checksum
