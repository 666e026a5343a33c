"""Every format, and how a file's own is told."""

from tensorcheck.formats import impostors, npy, npz, safetensors
from tensorcheck.formats.base import Format, Header, OpenFile
from tensorcheck.records import Flaw

SAFETENSORS = safetensors.FORMAT
FORMATS = [npy.FORMAT, npz.FORMAT, SAFETENSORS]
SNIFF_BYTES = 4096


def format_named(path: str) -> Format | None:
    """Gives the format that a file's suffix claims."""
    return next((known for known in FORMATS if path.lower().endswith(known.suffixes)), None)


def format_of(start: bytes) -> Format | None:
    return next((known for known in FORMATS if known.recognises(start)), None)


def read_header(file: OpenFile, path: str) -> tuple[Format, Header]:
    """A file is known by its first bytes, unless it is named as safetensors, whose loader goes by the suffix."""
    start, claimed = bytes(file.read(0, SNIFF_BYTES)), format_named(path)
    found = SAFETENSORS if claimed is SAFETENSORS else format_of(start)
    if found or not claimed:
        return found or SAFETENSORS, (found or SAFETENSORS).read(file, start)
    if claimed is npz.FORMAT and start.startswith(b"PK"):  # its first member need not be an array
        return claimed, claimed.read(file, start)
    kind = impostors.identify(start)
    problem = f"This is {kind}" if kind else f"The file does not begin as {claimed.name} does, but with {start[:40]!r}"
    return claimed, Header(flaws=[Flaw("not-safetensors", problem, advice="Download or save the file again.")])
