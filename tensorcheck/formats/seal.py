"""A seal: the names, sizes and block hashes of some files. docs/reports.md describes the format.

Every release opens the seals of those before it. A change to what a field means takes a new version.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from tensorcheck.paths import stays_inside

FORMAT, VERSION = "tensorcheck seal", 1
HASH_BYTES = 16
MAX_SEAL_BYTES = 200_000_000
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 1 << 12, 1 << 30  # that a seal may state

# The writer's choices, which a reader does not rely on.
SMALL_BLOCK_BYTES, LARGE_BLOCK_BYTES = 16 << 10, 1 << 20
BLOCKS_IN_A_FILE, BLOCKS_IN_A_SEAL = 256, 1 << 21


class SealedFile(NamedTuple):
    name: str  # the way from the seal's folder, with / between its steps
    size: int
    block_bytes: int
    hashes: bytes  # of each block in turn

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block_bytes)

    def span(self, block: int) -> range:
        """Gives a block's bytes. The last may be short."""
        return range(block * self.block_bytes, min((block + 1) * self.block_bytes, self.size))

    def hash_of(self, block: int) -> bytes:
        return self.hashes[block * HASH_BYTES : (block + 1) * HASH_BYTES]

    def holds(self, block: int, data: bytes | bytearray | memoryview) -> bool:
        """Whether these are the bytes that were sealed as this block."""
        return hash_block(data) == self.hash_of(block)


def hash_block(data: bytes | bytearray | memoryview) -> bytes:
    return xxh3_128_digest(data)


def block_bytes_for(size: int, total: int) -> int:
    """Chooses a file's block size. Small blocks tell small tensors apart, and past 2 TB in all they grow."""
    usual = min(max(_power_of_two(size // BLOCKS_IN_A_FILE), SMALL_BLOCK_BYTES), LARGE_BLOCK_BYTES)
    return min(max(usual, _power_of_two(total // BLOCKS_IN_A_SEAL)), MAX_BLOCK_BYTES)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def encode(files: Sequence[SealedFile]) -> bytes:
    """Gives JSON in ASCII, with a line for each file."""
    entries = (
        json.dumps({"name": name, "size": size, "block_bytes": block_bytes, "xxh3_128": hashes.hex()})
        for name, size, block_bytes, hashes in files
    )
    head = f'{{"format": "{FORMAT}", "version": {VERSION}, "check": "{_check(files)}", "files": [\n'
    return (head + ",\n".join(entries) + "\n]}\n").encode()


def parse(data: bytes | bytearray) -> list[SealedFile]:
    """Gives a seal's files. Raises ValueError with a phrase, such as "is damaged: ...", if it cannot be used."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError(f"is damaged: it is {'not valid JSON' if data else 'empty'}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("is damaged: it does not say that it is a seal")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(f"has version {version}, and this tensorcheck reads up to {VERSION}; upgrade tensorcheck")
    try:
        if _field(document, "version", int) != VERSION:
            raise ValueError(f"there is no version {version}")
        files = list(map(_sealed_file, _field(document, "files", list)))
        if _field(document, "check", str).lower() != _check(files):
            raise ValueError("it does not match its own checksum")
        if not files or len({file.name for file in files}) < len(files):
            raise ValueError("it lists a file twice" if files else "it lists no file")
    except ValueError as error:
        raise ValueError(f"is damaged: {error}") from None
    return files


def _sealed_file(entry: object) -> SealedFile:
    name, text = _field(entry, "name", str), _field(entry, "xxh3_128", str)
    size, block_bytes = _field(entry, "size", int), _field(entry, "block_bytes", int)
    if "\0" in name or not stays_inside(name):
        raise ValueError(f"{name!r} is not the name of a file in its folder")
    if size < 0 or block_bytes.bit_count() != 1 or not MIN_BLOCK_BYTES <= block_bytes <= MAX_BLOCK_BYTES:
        raise ValueError(f"the sizes of {name!r} are impossible")
    try:
        name.encode("utf-8", "surrogateescape")
        file = SealedFile(name, size, block_bytes, bytes.fromhex(text))
    except ValueError:
        raise ValueError(f"the entry of {name!r} has a character that it cannot have") from None
    if len(file.hashes) != file.blocks * HASH_BYTES:
        raise ValueError(f"{name!r} does not have a hash for each block")
    return file


def _field(owner: object, key: str, kind: type) -> Any:
    if not isinstance(owner, dict) or type(owner.get(key)) is not kind:
        raise ValueError(f"a field {key!r} is absent or of the wrong type")
    return owner[key]


def _check(files: Iterable[SealedFile]) -> str:
    """Hashes what the seal says and not its spelling, so that other line endings or indents do no harm."""
    text = "".join(f"{file.size} {file.block_bytes} {file.hashes.hex()} {file.name}\0" for file in files)
    return hash_block(text.encode("utf-8", "surrogateescape")).hex()
