"""The scalars in TensorBoard's files of events. Each event is a protobuf, between its length and a checksum."""

import io
import struct
from collections.abc import Iterator
from functools import lru_cache

from tensorcheck.formats.logs import LossLog, Point, Wants
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.protobuf import FIXED_32, FIXED_64, SIZED, VARINT, varint

FRAME = struct.Struct("<QL")  # the length of an event, and that length's checksum
CHECKSUM_BYTES = 4
MAX_EVENT_BYTES = 1 << 16  # a larger one is a picture or a graph
CASTAGNOLI, MASK = 0x82F63B78, 0xA282EAD8

WALL_TIME, STEP, SUMMARY = 1, 2, 5  # the fields of an event
TAG, SIMPLE_VALUE, TENSOR = 1, 2, 8  # of each value in its summary
DTYPE, CONTENT, FLOATS, DOUBLES = 1, 4, 5, 6  # of a tensor
FLOAT_CODES = {1: "<f", 2: "<d"}  # by that dtype


def read_events(part: FilePart, wants: Wants) -> LossLog:
    """Reads the wanted scalars. A last event that is cut short is no damage, as the writer may still be at work."""
    log, stream, start = LossLog(), part.stream(), 0
    while len(frame := stream.read(FRAME.size)) == FRAME.size:
        size, checksum = FRAME.unpack(frame)
        stop = start + FRAME.size + size + CHECKSUM_BYTES
        try:
            if checksum != _checksum(size):
                raise ValueError
            if stop > part.size:
                break
            if size <= MAX_EVENT_BYTES:
                _add_event(log, stream.read(size), wants)
        except (ValueError, LookupError, TypeError, struct.error):
            is_unwritten = not any(frame) and not any(part.read(part.size - FRAME.size, FRAME.size))  # after a crash
            log.damage = None if is_unwritten else f"its events are damaged from byte {start:,} on"
            break
        start = stream.seek(stop, io.SEEK_SET)
    return log


@lru_cache(4096)
def _checksum(size: int) -> int:
    """The CRC-32C of a length, rotated and offset as TensorFlow stores it."""
    crc = size ^ 0xFFFFFFFF
    for _ in range(64):
        crc = crc >> 1 ^ (CASTAGNOLI if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + MASK) & 0xFFFFFFFF


def _add_event(log: LossLog, data: bytes, wants: Wants) -> None:
    event = dict(_fields(data))
    if not log.started and WALL_TIME in event:
        (log.started,) = struct.unpack("<d", event[WALL_TIME])
    for _, entry in _fields(event.get(SUMMARY, b"")):
        value = dict(_fields(entry))
        name = value.get(TAG, b"").decode(errors="replace")
        if wants(name) and (number := _scalar(value)) is not None:
            step = varint(event.get(STEP, b"\0"))[0]
            if step < 1 << 63:  # or else it is negative
                log.series[name].append(Point(step, None, number))


def _scalar(value: dict[int, bytes]) -> float | None:
    code, data = "<f", value.get(SIMPLE_VALUE, b"")
    if TENSOR in value:
        tensor = dict(_fields(value[TENSOR]))
        code = FLOAT_CODES.get(varint(tensor.get(DTYPE, b"\0"))[0], "")
        data = tensor.get(CONTENT) or tensor.get(FLOATS) or tensor.get(DOUBLES, b"")
    return struct.unpack(code, data)[0] if data and len(data) == struct.calcsize(code) else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Gives each field's number and bytes. A log has millions of tiny messages, for which `Wire` is too heavy."""
    position = 0
    while position < len(message):
        tag, start = varint(message, position)
        if tag & 7 == SIZED:
            length, start = varint(message, start)
            position = start + length
        elif tag & 7 == VARINT:
            position = varint(message, start)[1]
        else:
            position = start + {FIXED_32: 4, FIXED_64: 8}[tag & 7]
        yield tag >> 3, message[start:position]
