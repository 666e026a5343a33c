"""Names the files that turn up in place of a checkpoint."""

import re
from collections.abc import Sequence

from tensorcheck.formats.base import Header
from tensorcheck.records import Breach, Flaw

# The first bytes, what such a file is, and how it usually came to be there.
NOT_WEIGHTS = (
    (rb"\Z", "an empty file", "a save or a download stopped before its first byte"),
    (rb"\0+\Z", "a file that begins with nothing but zero bytes", "its space was reserved and never written"),
    (rb"version https://git-lfs", "a Git LFS pointer", "`git lfs pull` fetches what it stands for"),
    (
        rb"(?i)\s*<(!doctype html|html|head|body)",
        "a web page",
        "a login or error page was saved, or a page's address used",
    ),
    (rb"\s*<(\?xml|Error)", "an XML document", "a storage service's error reply was saved"),
    (rb'\s*(\{\s*["}]|\[\s*["{\]])', "JSON text", "a server's error reply was saved, or this is a config or index"),
)
OTHER_FORMATS = (
    (rb"PK\x03\x04", "a zip archive", "torch.save and numpy.savez write these"),
    (rb"\x80[\x02-\x05]", "a pickle", "older versions of torch.save write these"),
    (rb"GGUF", "a GGUF file", "llama.cpp reads these"),
    (rb"\x93NUMPY", "a NumPy .npy file", "numpy.save writes these"),
    (rb"\x89HDF", "an HDF5 file", "Keras writes these"),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ", "a compressed file", "it must be unpacked first"),
)


def identify(start: bytes, signatures: Sequence[tuple[bytes, str, str]] = NOT_WEIGHTS + OTHER_FORMATS) -> str | None:
    """What a file that begins with these bytes is, if it is a known kind."""
    start = start.removeprefix(b"\xef\xbb\xbf") or start
    return next((f"{kind} ({cause})" for pattern, kind, cause in signatures if re.match(pattern, start)), None)


def header_of(claimed: str, start: bytes) -> Header:
    """Gives the header of a file that is not of the format that its name claims."""
    kind = identify(start)
    problem = f"This is {kind}" if kind else f"The file does not begin as {claimed} does, but with {start[:40]!r}"
    return Header(flaws=[Flaw(Breach.NOT_SAFETENSORS, problem, advice="Download or save the file again.")])
