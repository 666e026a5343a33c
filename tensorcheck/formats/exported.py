"""What `torch.export.save` writes: a zip archive of a graph, and of weights and constants that JSON describes.

Older versions keep those two as files of PyTorch's within the archive, as newer ones keep tensors of subclasses.
"""

import re
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from tensorcheck.dtypes import dtype_named
from tensorcheck.formats import archives, limits, pytorch
from tensorcheck.formats.base import Header, Names, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.keyed import MALFORMED
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles import views
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Purpose
from tensorcheck.words import counted

# By their numbers in the schema of `torch.export`.
DTYPES = dict(enumerate("- u8 i8 i16 i32 i64 f16 f32 f64 - c64 c128 bool bf16".split()))  # noqa: SIM905
DTYPES |= enumerate("u16 f8_e4m3 f8_e5m2 f8_e4m3fnuz f8_e5m2fnuz f8_e8m0 u32 u64".split(), 28)  # noqa: SIM905
CONFIG = re.compile(r"data/(?:weights|constants)/([^/]+)_(?:weights|constants)_config\.json")
PICKLED = re.compile(r"data/(?:weights|constants)/([^/]+)\.pt|serialized_(?:state_dict|constants)\.(?:pt|json)")
NO_WEIGHTS = re.compile(r"models/.*|extra\w*/.*|data/sample_inputs/.*|serialized_(exported_program|example_inputs).*")
MARKER, USUAL_MODEL = "archive_format", "model"  # the first lies in the folder that holds all members


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, whole = Header(), FilePart.whole(file)
    entries = archives.entries(whole, header, archives.miniz_fault)
    if entries is None:
        return Header(flaws=[archives.cut_short(whole)])
    top = next((entry.name.removesuffix(MARKER) for entry in entries if entry.name.endswith(f"/{MARKER}")), "")
    members = {entry.name.removeprefix(top): entry for entry in entries}
    for name, entry in members.items():
        if found := PICKLED.fullmatch(name):
            _add_pickled(header, entry, _prefix(found[1]).rstrip("."), "constants" in name)
        elif found := CONFIG.fullmatch(name):
            faults = list(entry.check())
            header.flaws += faults
            if not faults:
                _add_described(header, members, name, _prefix(found[1]))
    _check_the_rest(header, members)
    if not any(map(CONFIG.fullmatch, members)) and not any(map(PICKLED.fullmatch, members)) and not header.flaws:
        reason = "its weights, which are not where torch.export.save puts them; they may be compiled into its code"
        header.skipped.append(Skipped(reason, has_numbers=True))
    Names().tell_apart(header.tensors)
    limits.check_views(header.tensors, file.size)
    return header


def _prefix(model: str | None) -> str:
    return "" if model in (None, USUAL_MODEL) else f"{model}."


def _add_described(header: Header, members: dict[str, archives.ZipMember], config: str, prefix: str) -> None:
    """Adds the tensors that one of the archive's configs describes."""
    if members[config].size > limits.MAX_CONFIG_BYTES:
        raise limits.beyond(limits.MAX_CONFIG_BYTES, "bytes in such a file")
    contents, folder = members[config].contents(), config.rpartition("/")[0]
    is_constant = folder.endswith("constants")
    try:
        for name, stated in parse_json(contents.read(0, contents.size) if contents else b"")["config"].items():
            way = f"{folder}/{stated['path_name']}"
            entry = members.get(way)
            if not entry:
                header.flaws.append(damage(f"The archive lacks {way}", prefix + name))
            elif stated["use_pickle"]:
                _add_pickled(header, entry, prefix + name, is_constant)
            else:
                _add_plain(header, entry, prefix + name, stated["tensor_meta"], is_constant)
    except MALFORMED:
        header.flaws.append(damage(f"{config} does not describe the archive's tensors"))


def _add_plain(header: Header, entry: archives.ZipMember, name: str, stated: dict[str, Any], is_constant: bool) -> None:
    dtype = dtype_named(DTYPES.get(stated["dtype"], ""))
    shape, steps = (views.sizes([axis["as_int"] for axis in stated[key]]) for key in ("sizes", "strides"))
    (first,) = views.sizes([stated["storage_offset"]["as_int"]])
    if not dtype:
        header.skipped.append(Skipped(f"{name}: its dtype is not known", has_numbers=True))
    elif not entry.size and 0 not in shape:
        header.flaws.append(Flaw(Breach.EMPTY_TENSOR, "It was saved without values, and is loaded as zeros", name))
    else:
        tensor = views.view(name, dtype, Extent(entry.member(), 0), entry.size, first, shape, steps)
        header.tensors.append(replace(tensor, purpose=Purpose.CONSTANT if is_constant else Purpose.MODEL))


def _add_pickled(header: Header, entry: archives.ZipMember, name: str, is_constant: bool) -> None:
    if entry.is_deflated:
        header.skipped.append(Skipped(f"{entry.name}: it is a file of PyTorch's that was deflated", has_numbers=True))
    elif entry.size:
        inner, _ = pytorch.read_part(entry.stored, name)
        for tensor in inner.tensors if is_constant else ():
            tensor.purpose = Purpose.CONSTANT
        header.include(inner)


def _check_the_rest(header: Header, members: dict[str, archives.ZipMember]) -> None:
    """Checks the members that hold no tensor, and lists those of them that might."""
    starts = sorted(tensor.bytes_in(tensor.extents[0])[1].start for tensor in header.tensors)
    used = {tensor.extents[0].source for tensor in header.tensors}
    for name, entry in members.items():
        if entry.member() in used or CONFIG.fullmatch(name):
            continue
        header.flaws += entry.check()
        stored = entry.stored
        holds_any = bisect_left(starts, stored.offset) < bisect_left(starts, stored.offset + stored.size)
        if entry.size >= pytorch.MIN_UNKNOWN_BYTES and not (holds_any or NO_WEIGHTS.fullmatch(name)):
            reason = f"{name}: {counted(entry.size, 'byte')} that no tensor holds"
            header.skipped.append(Skipped(reason, has_numbers=name.startswith("data/weights/")))
