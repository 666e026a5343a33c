"""Protobuf's wire format, read where it lies. The protobuf library would hold a whole file in memory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.parts import FilePart
from tensorcheck.packings import MAX_VARINT_BYTES

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5  # the kinds of field, which are the lowest three bits of its tag
SHORT_TAGS = frozenset(range(8 | SIZED, 0x80, 8))  # of sized fields, in one byte
MAX_DEPTH, MAX_FIELD_BYTES, MAX_TAG_BYTES = 100, (1 << 31) - 2, 5  # past which the protobuf library refuses a file
MAX_TEXT_BYTES = 1 << 16
MAX_REMEMBERED, MAX_REMEMBERED_BYTES = 4096, 1024  # of sound messages, and of each
_BROKEN_VARINT = re.compile(rb"[\x80-\xff]{%d}" % MAX_VARINT_BYTES)


def varint(data: bytes | bytearray, position: int = 0) -> tuple[int, int]:
    """Gives a number and the position after it. Raises IndexError if it is cut, and ValueError if it has no end."""
    if (value := data[position]) < 0x80:
        return value, position + 1
    value &= 0x7F
    for place in range(1, MAX_VARINT_BYTES):
        byte = data[position + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value & (1 << 64) - 1, position + place + 1
    raise ValueError


class Field(NamedTuple):
    """The bytes of a value. `stop` may lie past the end of the file."""

    kind: int
    start: int
    stop: int
    depth: int  # how many messages it lies in


Message = defaultdict[int, list[Field]]  # by their numbers
_new = tuple.__new__  # which is twice as quick as a NamedTuple's own


class Schema:
    """The numbers of a message's fields, by their types.

    `sized` are strings, and the messages that the caller parses. Those in `checked` are only tested for damage.
    `lists` are repeated numbers, each with the kind of one item.
    """

    def __init__(
        self,
        sized: Iterable[int] = (),
        integers: Iterable[int] = (),
        floats: Iterable[int] = (),
        lists: Mapping[int, int] = {},
        checked: Mapping[int, "Schema"] = {},
    ) -> None:
        groups = (sized, SIZED), (integers, VARINT), (floats, FIXED_32)
        self.plain_tags = {number << 3 | kind for numbers, kind in groups for number in numbers}
        self.plain_tags |= {number << 3 | kind for number, kind in lists.items()}
        self.packed_tags = {number << 3 | SIZED: kind for number, kind in lists.items()}
        self.checked_tags = {number << 3 | SIZED: schema for number, schema in checked.items()}

    def has(self, number: int) -> bool:
        return any(tag >> 3 == number for tag in (*self.plain_tags, *self.checked_tags))


class Wire:
    """Reads the messages of a file. It raises ValueError at damage, and takes note if the file ends early."""

    def __init__(self, part: FilePart) -> None:
        self.part, self.whole = part, Field(SIZED, 0, part.size, 0)
        self.buffer, self.buffer_start = b"", 0
        self.needed = part.size  # bytes, to hold every field that has begun
        self.unknown: list[Field] = []  # sized fields that their schemas lack
        self.sound: set[object] = set()  # fingerprints, since a graph repeats its types and attributes many times
        self.characters = 0
        self.reads_left, self.checks_left = repeat(None, limits.MAX_FIELDS), repeat(None, limits.MAX_CHECKED_FIELDS)

    def message(self, field: Field, schema: Schema | None = None) -> Message:
        found: Message = defaultdict(list)
        for number, inner in self.fields(field, schema):
            found[number].append(inner)
        return found

    def fields(self, message: Field, schema: Schema | None, is_read: bool = True) -> Iterator[tuple[int, Field]]:
        """Gives a message's fields in their order, but for those that its schema checks or lacks."""
        kind, position, stop, depth = message
        if depth > MAX_DEPTH:
            raise ValueError(f"the message at byte {position:,} lies within more than {MAX_DEPTH} others")
        end = min(stop, self.part.size)
        if position >= end or kind != SIZED:
            return
        for _ in self.reads_left if is_read else self.checks_left:
            # Most fields are sized, with one byte for the tag and one or two for the length.
            buffer, index, stop = self.buffer, position - self.buffer_start, end + 1
            if 0 <= index < len(buffer) - 2 and buffer[index] in SHORT_TAGS:
                tag, length = buffer[index], buffer[index + 1]
                if length < 0x80:
                    start, stop = position + 2, position + 2 + length
                elif buffer[index + 2] < 0x80:
                    start, stop = position + 3, position + 3 + (length & 0x7F | buffer[index + 2] << 7)
            if stop > end:
                tag, start, stop = self._any_field(position, message)
                if start > end:
                    return
            if schema is None or tag in schema.plain_tags:
                if is_read:
                    yield tag >> 3, _new(Field, (tag & 7, start, stop, depth + 1))
            elif tag in schema.checked_tags:
                self.check(_new(Field, (SIZED, start, stop, depth + 1)), schema.checked_tags[tag])
            elif tag in schema.packed_tags:
                field = Field(SIZED, start, stop, depth + 1)
                self.check_list(field, schema.packed_tags[tag])
                yield tag >> 3, field
            elif schema.has(tag >> 3):  # the library passes over it, and so loses whatever it was
                raise ValueError(f"the field at byte {position:,} is not of the type that its number calls for")
            elif is_read and tag & 7 == SIZED:
                self.unknown.append(Field(SIZED, start, stop, depth + 1))
            if stop >= end:
                return
            position = stop
        raise limits.beyond(limits.MAX_FIELDS if is_read else limits.MAX_CHECKED_FIELDS, "fields in a protobuf")

    def fingerprint(self, field: Field, schema: Schema) -> object:
        """Gives a key that only the same message has, or None if it is too long to remember."""
        _, start, stop, depth = field
        return (self.read(start, stop - start), schema, depth) if stop - start <= MAX_REMEMBERED_BYTES else None

    def remember(self, fingerprint: object) -> None:
        """Notes that a message is sound, and that there is nothing in it to read."""
        if len(self.sound) == MAX_REMEMBERED:
            self.sound.clear()
        if fingerprint:
            self.sound.add(fingerprint)

    def check(self, field: Field, schema: Schema) -> None:
        """Checks a message in which nothing is read."""
        fingerprint = self.fingerprint(field, schema)
        if fingerprint not in self.sound:
            for _ in self.fields(field, schema, False):
                pass
            self.remember(fingerprint)

    def check_list(self, field: Field, item_kind: int) -> None:
        """Checks that a packed list holds whole numbers."""
        _, start, stop, _ = field
        if start == stop or stop > self.part.size:
            return
        if item_kind == VARINT:
            pieces = (
                self.read(at, min(MAX_TEXT_BYTES + MAX_VARINT_BYTES, stop - at))
                for at in range(start, stop, MAX_TEXT_BYTES)
            )
            is_whole = not any(map(_BROKEN_VARINT.search, pieces)) and self.read(stop - 1, 1) < b"\x80"
        else:
            is_whole = (stop - start) % (4 if item_kind == FIXED_32 else 8) == 0
        if not is_whole:
            raise ValueError(f"the list at byte {start:,} holds a broken number")

    def integer(self, fields: list[Field], default: int = 0) -> int:
        """Reads a single number, of which the last value counts."""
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
        _, start, stop, _ = fields[-1]
        size = min(stop - start, MAX_TEXT_BYTES)
        self.characters += size
        if self.characters > limits.MAX_NAME_CHARACTERS:
            raise limits.beyond(limits.MAX_NAME_CHARACTERS, "characters in a protobuf's names")
        return self.read(start, size).decode(errors="replace")

    def joined(self, fields: list[Field]) -> FilePart:
        """Gives the values of a repeated field as they would lie if it were packed."""
        if len(fields) == 1:
            return self.part.part(fields[0].start, fields[0].stop - fields[0].start)
        if sum(field.stop - field.start for field in fields) > limits.MAX_UNPACKED_BYTES:
            raise limits.beyond(limits.MAX_UNPACKED_BYTES, "bytes in a list that is not packed in one piece")
        return self.part.holding(b"".join(self.read(start, stop - start) for _, start, stop, _ in fields))

    def read(self, start: int, size: int) -> bytes:
        index = start - self.buffer_start
        if not 0 <= index <= len(self.buffer) - size:
            self.buffer = bytes(self.part.read(start, max(size, self.part.buffer_bytes)))
            self.buffer_start, index = start, 0
        return self.buffer[index : index + size]

    def _any_field(self, position: int, message: Field) -> tuple[int, int, int]:
        """Gives the tag of the field that begins here, and where its value starts and stops."""
        tag, start = self._varint(position)
        kind, is_valid = tag & 7, 8 <= tag < 1 << 32 and start - position <= MAX_TAG_BYTES
        if kind == SIZED:
            length, after = self._varint(start)
            if length > MAX_FIELD_BYTES:
                raise ValueError(f"the field at byte {position:,} is longer than the 2 GiB that a protobuf can hold")
            is_valid &= after - start <= MAX_TAG_BYTES
            start, stop = after, after + length
        elif kind == VARINT:
            stop = self._varint(start)[1]
        else:
            is_valid &= kind in (FIXED_32, FIXED_64)
            stop = start + (4 if kind == FIXED_32 else 8)
        overruns = message.depth > 0 and stop > message.stop
        is_cut = start > self.part.size  # in its tag or its length, so that nothing is known of it
        if overruns or not (is_valid or is_cut):
            raise ValueError(f"no field can begin at byte {position:,}")
        self.needed = max(self.needed, stop)
        return tag, start, stop

    def _varint(self, position: int) -> tuple[int, int]:
        """Gives its value, and the position after it. That lies past the end if the file ends inside it."""
        index = position - self.buffer_start
        if 0 <= index < len(self.buffer) and self.buffer[index] < 0x80:
            return self.buffer[index], position + 1
        try:
            value, length = varint(self.read(position, MAX_VARINT_BYTES))
        except IndexError:
            return 0, self.part.size + 1
        except ValueError:
            raise ValueError(f"the number at byte {position:,} has no end") from None
        return value, position + length
