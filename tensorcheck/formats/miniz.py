"""Damage to an archive's directory that `zipfile` lets through, and for which PyTorch's reader, miniz, refuses it."""

import struct
import zipfile

from tensorcheck.formats.parts import Part

RECORD = struct.Struct("<28x3H12x")  # of a member, with the lengths of its name, extra field and comment, which follow
END = struct.Struct("<4x4H2L")
END_64 = struct.Struct("<4xQ4x2L4Q4xLQL")  # with the locator that follows it
MAGIC, MAGIC_64 = b"PK\x05\x06", b"PK\x06\x06"
UNSUPPORTED = 0x20 | 0x40 | 0x2000  # flags: a patch, and two kinds of encryption
IS_FOLDER = 0x10  # an attribute, for which it gives memory that it has not filled


def fault(part: Part, archive: zipfile.ZipFile) -> str | None:
    members, start = archive.infolist(), archive.start_dir
    directory, size = part.read(start, part.size), 0
    for info in members:
        is_hidden = info.external_attr & IS_FOLDER and not info.is_dir()
        is_uneven = info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size
        if info.volume or info.flag_bits & UNSUPPORTED or is_hidden or is_uneven:
            return f"its entry for {info.filename} is invalid"
        size += RECORD.size + sum(RECORD.unpack_from(directory, size))
    end, expected = directory[size:], (0, 0, len(members), len(members), size, start)  # the first two number disks
    if end.startswith(MAGIC_64) and len(end) >= END_64.size:
        is_right = END_64.unpack_from(end) == (44, *expected, 0, start + size, 1)
    else:
        is_right = end.startswith(MAGIC) and len(end) >= END.size and END.unpack_from(end) == expected
    return None if is_right else "its end disagrees with its records"
