"""Every format, and how a file's own is told."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tensorcheck.formats import foreign, impostors, npy, safetensors
from tensorcheck.formats.base import (
    Claim,
    FolderFormat,
    Format,
    Header,
    Neighbourhood,
    OpenFile,
    first_member,
    has_tar_header,
    is_a_zip,
)
from tensorcheck.patterns import regex
from tensorcheck.records import Breach, Flaw

SNIFF_BYTES = 4096
USER_BLOCKS = 512, 1024, 2048  # the sizes of what may come before HDF5's signature, within those bytes
# Other programs use these suffixes too, so only the names that libraries give say what such a file must be.
VAGUE_NAME = regex(r"(?is)(?!(\w*pytorch_|adapter_(model|weights)|optimizer|scheduler|training_args)).*\.(bin|ckpt)")
OF_AN_EXPORT = regex(
    rb"([^/]*/)?(archive_format|serialized_exported_program\.json"
    rb"|data/(aotinductor/.*|(weights|constants)/(weight_\d+|tensor_\d+|\w+_config\.json|model\.pt)))"
)


def _lazy(module: str, function: str = "read_file") -> Callable[..., Any]:
    """Gives a format's function, whose module is imported on first use so that the start stays quick."""
    return lambda *arguments: getattr(import_module(f"tensorcheck.formats.{module}"), function)(*arguments)


def _begins(pattern: bytes) -> Callable[[bytes], object]:
    return lambda start: re.match(pattern, start, re.DOTALL)


_is_older_pytorch = _begins(
    rb"(\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L)"
)

SAFETENSORS = safetensors.FORMAT
NPZ = Format(
    "a .npz file", (".npz",), lambda start: first_member(start).endswith(b".npy"), _lazy("npz"), _lazy("npz", "write")
)
PYTORCH = Format(
    "a PyTorch file",
    (".pt", ".pth", ".bin", ".ckpt"),
    lambda start: first_member(start).endswith(b"data.pkl") or _is_older_pytorch(start),
    _lazy("pytorch"),
    is_pickled=True,
)
PICKLE = Format(
    "a pickle",
    (".pdparams", ".pdopt", ".pdema"),
    _begins(
        rb"\x80[\x02\x03][c}\](X]|\x80[\x04\x05][\x95\x8c}\](]|[(}\]]*c[\w.]+\n[\w.]+\n|\([dl]p\d+\n|[}\]]q[\0\1][(XU]"
    ),
    _lazy("pytorch", "read_pickle"),
    is_pickled=True,
)
ONNX = Format("an ONNX model", (".onnx",), _begins(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"), _lazy("onnx"))
PADDLE = Format("a .pdiparams file", (".pdiparams",), _begins(rb"\0{16}[\x02-\xff]\0\0\0\x08"), _lazy("paddle"))
GGUF = Format("a GGUF file", (".gguf",), _begins(rb"GGUF"), _lazy("gguf"))
EXPORTED = Format(
    "a torch.export archive", (".pt2",), lambda start: OF_AN_EXPORT.fullmatch(first_member(start)), _lazy("exported")
)
HDF5 = Format("an HDF5 file", (".h5", ".hdf5"), _begins(rb"\x89HDF\r\n\x1a\n"), _lazy("hdf5"), holds_state=True)
FLAX = Format(
    "a Flax msgpack file",
    (".msgpack",),
    _begins(rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9].{1,2000}?(\xc7.|\xc8..|\xc9....|\xd8)[\1\3]\x93[\x90-\x9f]"),
    _lazy("flax"),
    holds_state=True,
)
FORMATS = [npy.FORMAT, NPZ, SAFETENSORS, PYTORCH, PICKLE, ONNX, PADDLE, GGUF, EXPORTED, HDF5, FLAX]
FOLDER_FORMATS = [
    FolderFormat(regex(r"(_CHECKPOINT)?_METADATA|manifest\.ocdbt"), _lazy("orbax", "claim")),
    FolderFormat(regex(r"\.zarray|\.zgroup|zarr\.json"), _lazy("zarr", "claim")),
    FolderFormat(regex(r"(?a)\d{1,9}\.metadata|\d{1,9}_\d{1,9}\.distcp"), _lazy("distributed.paddle", "claim")),
    FolderFormat(regex(r"(?is)(__\d+)?\.metadata|.*\.distcp"), _lazy("distributed.pytorch", "claim")),
    FolderFormat(regex(r"(?a)shard-\d{1,6}-model-\d+-of-\d+\.safetensors"), _lazy("distributed.huggingface", "claim")),
]


def is_checkpoint_name(name: str) -> bool:
    return format_named(name) is not None


def is_safetensors_name(name: str) -> bool:
    return name.lower().endswith(SAFETENSORS.suffixes)


def folder_format_of(name: str) -> FolderFormat | None:
    for known in FOLDER_FORMATS:
        if known.members.fullmatch(name):
            return known
    return None


def format_named(path: str) -> Format | None:
    """Gives the format that a file's suffix claims."""
    lower = path.lower()
    return next((known for known in FORMATS if lower.endswith(known.suffixes)), None)


def format_of(start: bytes) -> Format | None:
    """Gives the format that a file's first bytes show. A signature further in counts only if they show nothing else."""
    if has_tar_header(start):
        return None
    if found := next((known for known in FORMATS if known.recognises(start)), None):
        return found
    has_a_user_block = any(HDF5.recognises(start[size:]) for size in USER_BLOCKS)
    return HDF5 if has_a_user_block and not _is_foreign(start) else None


def _is_foreign(start: bytes) -> bool:
    """Whether it has the signature of an archive, or of a format that is not read."""
    return bool(foreign.container_of(start) or foreign.kind_signed(start))


def read_header(file: OpenFile, path: str, folder: Neighbourhood, claim: Claim | None = None) -> tuple[Format, Header]:
    """Reads a file in the format that its first bytes show. Only a claim or a name of safetensors overrules them."""
    start = bytes(file.read(0, SNIFF_BYTES))
    if claim:
        return claim.format, claim.format.read(file, start, folder)
    named = format_named(path)
    found = SAFETENSORS if named is SAFETENSORS else format_of(start)
    if found:
        return found, _with_its_tail_judged(file, found, found.read(file, start, folder))
    if is_a_zip(start) and named in (NPZ, PYTORCH, EXPORTED, None):  # its first member need not tell
        return named or PYTORCH, (named or PYTORCH).read(file, start, folder)
    if named and named in (HDF5, FLAX) and not _is_foreign(start):  # what shows their format may come later
        return named, named.read(file, start, folder)
    if not (named is PYTORCH and ends_as_pytorch(file)) and (kind := other_kind(start, path)):
        raise foreign.refusal(kind)
    if not named:
        return SAFETENSORS, SAFETENSORS.read(file, start, folder)
    return named, impostors.header_of(named.name, start)


def _with_its_tail_judged(file: OpenFile, format_: Format, header: Header) -> Header:
    """Makes an error of trailing bytes that a loader ignores, if they may mean that the values have shifted."""
    if header.surplus and format_ is not SAFETENSORS:
        from tensorcheck.formats.tails import is_foreign

        is_a_second_save = format_of(bytes(file.read(file.size - header.surplus, SNIFF_BYTES)))
        if not is_a_second_save and not is_foreign(file, header):
            header.flaws = [
                Flaw(flaw.rule, f"{flaw.problem}, so its values may have shifted")
                if flaw.rule == Breach.TRAILING_BYTES
                else flaw
                for flaw in header.flaws
            ]
    return header


def ends_as_pytorch(file: OpenFile) -> bool:
    """Whether the last names in a zip's directory are PyTorch's, which tells even if its start is damaged."""
    end = file.read(max(file.size - SNIFF_BYTES, 0), SNIFF_BYTES)
    end = end[end.rfind(b"PK\x05\x06", 0, -22) + 1 :]  # without the directory of an archive that it holds
    return bool(re.search(rb"/(version|data/\d+)PK.*PK\x05\x06.{18}\Z|/versionPK\x05\x06.{18}\Z", end, re.DOTALL))


def other_kind(start: bytes, path: str) -> str | None:
    """Says what a file of a format that is not read is. A pointer or an error reply in its place is none."""
    name = os.path.basename(path)
    is_vague, is_blank = VAGUE_NAME.fullmatch(name), not start.strip(b"\0")
    # Bare values may well begin with zeros, or as JSON does.
    is_bare = is_vague and name.lower().endswith(".bin") and (is_blank or not start.isascii() or b"\0" in start)
    if not is_bare and impostors.identify(start, impostors.NOT_WEIGHTS):
        return None
    return foreign.kind_of(start, path) or (foreign.UNKNOWN if is_vague else None)
