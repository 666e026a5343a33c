"""Protobuf's wire format, read where it lies. The protobuf library would hold a whole file in memory."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.parts import LOCAL_BUFFER, REMOTE_BUFFER, Part

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5  # the kinds of field
SHORT_TAGS = frozenset(range(8 | SIZED, 0x80, 8))  # of sized fields, in one byte
MAX_VARINT_BYTES = 10
MAX_TEXT_BYTES = 1 << 16


class Field(NamedTuple):
    """The bytes of a value. `stop` may lie past the end of the file."""

    kind: int
    start: int
    stop: int


Message = defaultdict[int, list[Field]]  # by their numbers
_new = tuple.__new__  # which is twice as quick as a NamedTuple's own


class Wire:
    """Raises ValueError at damage, and takes note if the file ends early."""

    def __init__(self, part: Part) -> None:
        self.part, self.whole = part, Field(SIZED, 0, part.size)
        self.buffer_bytes = REMOTE_BUFFER if part.version.is_remote else LOCAL_BUFFER
        self.buffer: bytes | bytearray = b""
        self.start = self.steps = self.characters = 0  # the first is that of the buffer
        self.needed = part.size  # bytes, to hold every field that has begun

    def message(self, field: Field) -> Message:
        found: Message = defaultdict(list)
        for number, inner in self.fields(field):
            found[number].append(inner)
        return found

    def fields(self, message: Field) -> Iterator[tuple[int, Field]]:
        """A field of another kind than its schema says is an unknown one, which protobuf passes over."""
        position, size = message.start, self.part.size
        end = min(message.stop, size) if message.kind == SIZED else position
        while position < end:
            self.steps += 1
            if self.steps > limits.MAX_FIELDS:
                raise limits.beyond(limits.MAX_FIELDS, "fields in a protobuf")
            if 0 <= (index := position - self.start) < len(self.buffer) - 1:
                tag, length = self.buffer[index], self.buffer[index + 1]
                if tag in SHORT_TAGS and length < 0x80 and position + 2 + length <= end:  # as most fields are
                    start, position = position + 2, position + 2 + length
                    yield tag >> 3, _new(Field, (SIZED, start, position))
                    continue
            tag, start = self._varint(position)
            if (kind := tag & 7) == SIZED:
                length, start = self._varint(start)
                stop = start + length
            elif kind == VARINT:
                stop = self._varint(start)[1]
            elif kind in (FIXED_32, FIXED_64):
                stop = start + (4 if kind == FIXED_32 else 8)
            else:
                tag = stop = 0
            if start <= size and (tag < 8 or (stop > message.stop and message is not self.whole)):
                raise ValueError(f"no field can begin at byte {position:,}")
            if stop > size:
                self.needed = max(self.needed, stop)
            if start <= size:
                yield tag >> 3, Field(kind, start, stop)
            position = max(start, stop)

    def integer(self, fields: list[Field], default: int = 0) -> int:
        """The last value counts."""
        return self._varint(fields[-1].start)[0] if fields and fields[-1].kind == VARINT else default

    def integers(self, fields: list[Field]) -> list[int]:
        """Reads a shape, whether it is packed or not."""
        found = []
        for field in fields:
            position = field.start
            while position < min(field.stop, self.part.size):
                value, position = self._varint(position)
                found.append(value - (1 << 64) if value >> 63 else value)
                if len(found) > limits.MAX_RANK:
                    raise limits.beyond(limits.MAX_RANK, "axes in a tensor")
        return found

    def text(self, fields: list[Field]) -> str:
        if not fields:
            return ""
        _, start, stop = fields[-1]
        self.characters += (size := min(stop - start, MAX_TEXT_BYTES))
        if self.characters > limits.MAX_NAME_CHARACTERS:
            raise limits.beyond(limits.MAX_NAME_CHARACTERS, "characters in a protobuf's names")
        return self.read(start, size).decode(errors="replace")

    def joined(self, fields: list[Field]) -> Part:
        """Gives the values of a repeated field as they would lie if it were packed."""
        if len(fields) == 1:
            return self.part.part(fields[0].start, fields[0].stop - fields[0].start)
        if sum(field.stop - field.start for field in fields) > limits.MAX_UNPACKED_BYTES:
            raise limits.beyond(limits.MAX_UNPACKED_BYTES, "bytes in a list that is not packed in one piece")
        return self.part.holding(b"".join(self.read(start, stop - start) for _, start, stop in fields))

    def read(self, start: int, size: int) -> bytes | bytearray:
        if not self.start <= start <= self.start + len(self.buffer) - size:
            self.buffer, self.start = self.part.read(start, max(size, self.buffer_bytes)), start
        return self.buffer[start - self.start : start - self.start + size]

    def _varint(self, position: int) -> tuple[int, int]:
        """Gives its value, and the position after it. That lies past the end if the file ends inside it."""
        if 0 <= (index := position - self.start) < len(self.buffer) and (byte := self.buffer[index]) < 0x80:
            return byte, position + 1
        value, data = 0, self.read(position, MAX_VARINT_BYTES)
        for place, byte in enumerate(data):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value & (1 << 64) - 1, position + place + 1
        if len(data) == MAX_VARINT_BYTES:
            raise ValueError(f"the number at byte {position:,} has no end")
        self.needed = max(self.needed, self.part.size + 1)
        return 0, self.part.size + 1
