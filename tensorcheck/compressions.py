"""The ways in which whole files and chunks are compressed, each of which can only be read from its start."""

import io
import lzma
import sys
from types import ModuleType
from typing import IO, cast

from zlib_ng import gzip_ng, zlib_ng

GZIP, BZIP2, XZ, ZSTD = b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"


def is_compressed(start: bytes) -> bool:
    return start.startswith((GZIP, XZ, ZSTD)) or (start.startswith(BZIP2) and start[4:7] == b"1AY")


def zstd() -> ModuleType:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def inflating(start: bytes, packed: IO[bytes]) -> tuple[io.BufferedIOBase, tuple[type[Exception], ...]]:
    """Gives a stream of the plain bytes, and what it raises if they are damaged. If they are cut, it is EOFError."""
    if start.startswith(GZIP):
        plain = gzip_ng.open(packed)  # type: ignore[no-untyped-call]
        return plain, (OSError, cast(type[Exception], zlib_ng.error))
    if start.startswith(XZ):
        return lzma.LZMAFile(packed), (lzma.LZMAError,)
    if start.startswith(ZSTD):
        return zstd().ZstdFile(packed), (zstd().ZstdError,)
    import bz2

    return bz2.BZ2File(packed), (OSError,)


def decompressed(method: str, packed: bytes, most: int) -> bytes:
    """Gives all the plain bytes. Raises if they are damaged, lack their end or its checksum, or are over `most`."""
    if method == "zlib":
        inflater = zlib_ng.decompressobj()
        plain = inflater.decompress(packed, most + 1)
        if not inflater.eof or inflater.unused_data:
            raise ValueError("its compressed data does not end where it should")
    else:
        stream, _ = inflating({"gzip": GZIP, "bz2": BZIP2, "zstd": ZSTD}[method], io.BytesIO(packed))
        plain = stream.read(most + 1)
    if len(plain) > most:
        raise ValueError("it is too long")
    return plain
