"""Reads as much of a 64-bit Mach-O object as a linker needs."""

import struct
from typing import NamedTuple

MAGIC = b"\xcf\xfa\xed\xfe"
SYMBOL_TABLE, SEGMENT = 0x2, 0x19  # LC_*
EXTERNAL, IN_A_SECTION = 0x1, 0xE  # N_EXT and N_SECT


class MachO(NamedTuple):
    cpu_type: int
    defined: set
    undefined: set
    relocations: set  # their types


def read(code):
    assert code.startswith(MAGIC)
    cpu_type, _, _, commands = struct.unpack_from("<4I", code, 4)
    found, place = MachO(cpu_type, set(), set(), set()), 32
    for _ in range(commands):
        command, size = struct.unpack_from("<2I", code, place)
        if command == SEGMENT:
            for section in range(place + 72, place + size, 80):
                start, count = struct.unpack_from("<2I", code, section + 56)
                entries = struct.iter_unpack("<2I", code[start : start + 8 * count])
                found.relocations.update(word >> 28 for _, word in entries)
        elif command == SYMBOL_TABLE:
            start, count, names, _ = struct.unpack_from("<4I", code, place + 8)
            for offset, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                name = code[names + offset : code.index(0, names + offset)].decode()
                if kind & EXTERNAL:
                    (found.defined if kind & IN_A_SECTION else found.undefined).add(name)
        place += size
    return found
