"""Looks at the first members of an archive or a compressed file, to tell whether it holds weights."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO, cast

from tensorcheck.compressions import inflating, is_compressed
from tensorcheck.errors import LimitError
from tensorcheck.formats import archives, foreign, npy, registry, tar
from tensorcheck.formats.base import OpenFile, first_member, has_tar_header
from tensorcheck.formats.parts import FilePart
from tensorcheck.packings import unpacker

MAX_MEMBERS = 100
MAX_INFLATED_BYTES = 16 << 20  # of a compressed tar archive, whose members can only be reached in turn
DAMAGE = zipfile.BadZipFile, zlib.error, lzma.LZMAError, OSError, RuntimeError, EOFError, ValueError
TOO_LARGE = MemoryError, LimitError
MAY_BE_DATA = npy.FORMAT, registry.NPZ, registry.PICKLE, registry.HDF5
# Each of PyTorch's zip archives has one of either set.
TORCH_VERSIONS = {"version", ".data/version", "archive_version"}
TORCH_CONTENTS = {"data.pkl", "archive_format", "serialized_exported_program.json", ".data/extern_modules"}


def is_archive(file: OpenFile, start: bytes) -> bool:
    """Whether it is an archive of files, or a compressed one. PyTorch's and NumPy's own zip archives are not."""
    found = registry.format_of(start)
    if first_member(start):
        return not (found or registry.ends_as_pytorch(file)) or _lists_other_files(file)
    return not found and (is_compressed(start) or tar.recognises(start))


def is_inflated(start: bytes) -> bool:
    """Whether an archive must be inflated before its members can be listed."""
    return is_compressed(start) and not has_tar_header(start)


def _lists_other_files(file: OpenFile) -> bool:
    """Whether a zip's directory shows that it is not NumPy's or PyTorch's, whatever its first and last members are."""
    try:
        names = zipfile.ZipFile(FilePart.whole(file).stream()).namelist()
    except DAMAGE + TOO_LARGE:  # which the format's reader will report
        return False
    if all(name.endswith(".npy") for name in names):
        return False
    top = "".join(names[0].partition("/")[:2]) if "/" in names[0] else ""
    ways = {name.removeprefix(top) for name in names}
    is_in_one_folder = all(name.startswith(top) for name in names)
    return not (is_in_one_folder and ways & TORCH_VERSIONS and ways & TORCH_CONTENTS)


def holds_weights(file: OpenFile, start: bytes) -> bool:
    """Whether an archive's first members hold weights. What is damaged, or past the budget, counts as none."""
    return any(_is_weights(name, head) for name, head in islice(_members(FilePart.whole(file), start), MAX_MEMBERS))


def _is_weights(way: str, start: bytes) -> bool:
    """Whether a member holds weights. Plain arrays and pickles count as data, unless their keys say otherwise."""
    found, name = registry.format_of(start), way.rpartition("/")[2]
    if found in MAY_BE_DATA:
        return foreign.names_weights(way.encode(errors="replace") + b" " + start)
    if found or registry.is_safetensors_name(name) or registry.folder_format_of(name):
        return True
    is_named_so = foreign.MODEL_ARCHIVE.fullmatch(name) or "ocdbt.process_" in way
    return bool(is_named_so) or foreign.kind_of(start, name) in foreign.OF_WEIGHTS


def _members(whole: FilePart, start: bytes) -> Iterator[tuple[str, bytes]]:
    """Gives the name and the first bytes of each. A compressed file that is no archive is its own one member."""
    damage: tuple[type[Exception], ...] = DAMAGE + TOO_LARGE
    try:
        if first_member(start):
            yield from _of_a_zip(whole)
        elif is_inflated(start):
            plain, own_errors = inflating(start, whole.stream())
            damage += own_errors
            yield from _of_a_tar(cast(IO[bytes], plain), MAX_INFLATED_BYTES)
        else:
            yield from _of_a_tar(whole.stream(), whole.size)
    except damage:
        return


def _of_a_tar(stream: IO[bytes], most: int) -> Iterator[tuple[str, bytes]]:
    start = stream.read(registry.SNIFF_BYTES)
    if not tar.recognises(start):
        yield "", start
        return
    for member in tar.members(stream, most):
        is_opened = member.kind in tar.FILES and not foreign.is_spared(member.name)
        yield member.name, stream.read(min(member.size, registry.SNIFF_BYTES)) if is_opened else b""


def _of_a_zip(whole: FilePart) -> Iterator[tuple[str, bytes]]:
    """Follows the members' own headers while they give their sizes, since the directory may be long, or lost."""
    offset, count = 0, 0
    while own := archives.LocalHeader.of(data := whole.read(offset, 3 * registry.SNIFF_BYTES)):
        is_sized = not own.flags & archives.SIZE_FOLLOWS and own.stored_size != 0xFFFFFFFF
        stored = memoryview(data)[own.length :][: own.stored_size if is_sized else None]
        head = unpacker("deflate").unpack(stored, registry.SNIFF_BYTES)[0] if own.method else bytes(stored)
        yield own.name_in(data), head[: registry.SNIFF_BYTES]
        offset, count = offset + own.length + own.stored_size, count + 1
        if not is_sized:
            break
    if not own and data.startswith(b"PK"):  # the directory
        return
    archive = zipfile.ZipFile(whole.stream())
    for info in archive.infolist()[count:]:
        yield info.filename, b"" if foreign.is_spared(info.filename) else archive.open(info).read(registry.SNIFF_BYTES)
