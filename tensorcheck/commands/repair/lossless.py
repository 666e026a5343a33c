"""The mends that lose nothing: an index, and a wrapper's prefix."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile, bare
from tensorcheck.checkpoints.names.shards import index_names, split_of, stem_of
from tensorcheck.commands.repair.archives import DIRECTORY_ERRORS, Crcs
from tensorcheck.commands.repair.copies import Copy
from tensorcheck.commands.repair.diagnosis import Diagnosis
from tensorcheck.commands.repair.file_bytes import contents, read_at, whole
from tensorcheck.formats import renaming
from tensorcheck.formats.index import encode_index, parse_index
from tensorcheck.formats.pytorch_layout import pickle_span
from tensorcheck.formats.registry import PYTORCH, SAFETENSORS
from tensorcheck.formats.safetensors import PREFIX_BYTES
from tensorcheck.paths import below, join
from tensorcheck.records import Breach, Cause, Finding
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.names import WRAPPER_PREFIX
from tensorcheck.rules.shards import INDEX_MISMATCH, MISSING_INDEX, MISSING_SHARD, STALE_INDEX
from tensorcheck.words import counted, listed

COMPILED, PARALLEL = "_orig_mod.", "module."


def mend(copy: Copy, crcs: Crcs, diagnosis: Diagnosis, spared: Container[str]) -> None:
    about: defaultdict[str | None, list[Finding]] = defaultdict(list)
    for finding in diagnosis.findings:
        about[finding.path].append(finding)
    for checkpoint in diagnosis.checkpoints:
        if not checkpoint.files or any(file.path in spared for file in checkpoint.files):
            continue
        index = checkpoint.group.index.path if checkpoint.group and checkpoint.group.index else None
        findings = [finding for path in {checkpoint.path, index, _place_of(checkpoint)} for finding in about[path]]
        is_of_keras = checkpoint.group and checkpoint.group.keras_index  # whose index has another form
        if copy.tree.is_folder and not is_of_keras and any(_is_of_the_index(finding, index) for finding in findings):
            index = _rebuild_index(copy, checkpoint, index or _index_for(checkpoint))
        if any(finding.rule == WRAPPER_PREFIX.name for finding in findings):
            _unwrap(copy, crcs, checkpoint, index)


def _place_of(checkpoint: Checkpoint) -> str:
    """Gives the path by which shards without an index are known, before they take their folder's."""
    folder, name = os.path.split(checkpoint.files[0].path)
    split = split_of(name) if len(checkpoint.files) > 1 else None
    return os.path.join(folder, f"{split[0].before}*{split[0].after}" if split else name)


def _is_of_the_index(finding: Finding, index: str | None) -> bool:
    """Whether a finding calls for a new index. A wrong `total_size` does not, since healthy ones often have it."""
    if finding.rule == INDEX_MISMATCH.name:
        return finding.severity != "note" or finding.cause is Cause.UNLISTED
    is_oddly_encoded = finding.rule == BAD_CONFIG.name and finding.path == index
    return is_oddly_encoded or finding.rule in (MISSING_INDEX.name, STALE_INDEX.name)


def _index_for(checkpoint: Checkpoint) -> str:
    folder, name = os.path.split(checkpoint.files[0].path)
    return os.path.join(folder, index_names(stem_of(name), os.path.splitext(name)[1].lower())[-1])


def _rebuild_index(copy: Copy, checkpoint: Checkpoint, path: str) -> str | None:
    """Writes a new index if that is safe, and gives its path if there is one by then."""
    older, folder = contents(path), os.path.dirname(path)
    homes = {t.name: below(file.path, folder) for file in checkpoint.files for t in file.header.tensors}
    if reason := _against_an_index(checkpoint.files, homes, older, folder):
        copy.leave(path, f"it was not rebuilt, since {reason}")
    else:
        copy.rewrite(path, encode_index(homes, sum(tensor.size for tensor in checkpoint.tensors.values()), older))
        copy.note_rewritten(path)
        shards = counted(len(checkpoint.files), "shard")
        copy.note("rebuilt", path, f"the index of {counted(len(homes), 'tensor')} in {shards}", count=len(homes))
    return path if os.path.exists(path) else None


def _against_an_index(
    files: Sequence[CheckpointFile], homes: Mapping[str, str], older: bytes, folder: str
) -> str | None:
    """Says why no index may be written. The old one may be the only sign that something is missing."""
    if any(
        not file.header.tensors or any(flaw.rule == Breach.BAD_HEADER for flaw in file.header.flaws) for file in files
    ):
        return "the header of a shard is damaged"
    if len(homes) < sum(len(file.header.tensors) for file in files):
        return "a tensor is in two shards"
    if (split := split_of(os.path.basename(files[0].path))) and len(files) < split[0].shards:
        return "a shard is missing"
    try:
        named, _ = parse_index(older)
    except ValueError:
        return None if split else "it cannot be read, and the names of the shards do not say how many there are"
    present = {name for name in named if os.path.exists(join(folder, name))}
    if present and present.isdisjoint(homes.values()):
        return "some of the shards that it names are here too, so it is not known which save is meant"
    held = set(map(bare, homes))
    lost = [name for names in named.values() for name in names if bare(name) not in held]
    return f"no shard holds {listed(lost)}" if lost else None


def _unwrap(copy: Copy, crcs: Crcs, checkpoint: Checkpoint, index: str | None) -> None:
    """Renames in all of a checkpoint's files, or in none."""
    depth, names = 0, [name.replace(COMPILED, "") for name in checkpoint.tensors]
    while all(name.startswith(PARALLEL * (depth + 1)) for name in names):
        depth += 1
    unwrapped = partial(_unwrapped, depth)
    renamed = {name: unwrapped(name) for name in checkpoint.tensors if unwrapped(name) != name}
    try:
        if len(set(map(unwrapped, checkpoint.tensors))) < len(checkpoint.tensors):
            raise ValueError("two tensors would then have one name")
        if any(finding.rule == MISSING_SHARD.name and finding.severity == "error" for finding in checkpoint.findings):
            raise ValueError("a shard is missing, and its names would keep the prefix")
        edits = [(file, *_renamed_header(file, renamed, unwrapped)) for file in checkpoint.files]
    except ValueError as reason:
        copy.leave(checkpoint.files[0].path, f"the wrapper's prefix stays, since {reason}")
        return
    for file, span, header in edits:
        if own := [tensor.name for tensor in file.header.tensors if tensor.name in renamed]:
            crcs.before(file.path, span)
            copy.write(file.path, span.start, header)
            description = f"{counted(len(own), 'tensor')}, such as {own[0]} to {renamed[own[0]]}"
            copy.note("renamed", file.path, description, count=len(own))
    if index and (text := renaming.in_json(contents(index), renamed)) != contents(index):
        copy.rewrite(index, text)
        copy.note("renamed", index, "the same tensors")


def _unwrapped(depth: int, name: str) -> str:
    """Strips the wrappers from a tensor's name, or from a module's in `_metadata`, which may end in one."""
    name = name.replace(COMPILED, "").removesuffix(f".{COMPILED[:-1]}")
    return re.sub(rf"\A({re.escape(PARALLEL)}){{,{depth}}}", "", name)


def _renamed_header(
    file: CheckpointFile, names: Mapping[str, str], unwrapped: Callable[[str], str]
) -> tuple[range, bytes]:
    """Gives the header's place and its new bytes. Raises ValueError, with the reason, if names cannot be changed."""
    if file.format is SAFETENSORS and file.header.tensors:
        length = int.from_bytes(read_at(file.path, range(PREFIX_BYTES)), "little")
        span = range(PREFIX_BYTES, PREFIX_BYTES + length)
        return span, renaming.in_json(bytes(read_at(file.path, span)), names).ljust(length)
    if file.format is not PYTORCH or not file.header.tensors:
        raise ValueError(f"it is {file.format.name}" if file.header.tensors else "its header is damaged")
    try:
        with whole(file.path) as part:
            span = pickle_span(part)
    except DIRECTORY_ERRORS:
        raise ValueError("its directory is damaged") from None
    own = {tensor.name: names[tensor.name] for tensor in file.header.tensors if tensor.name in names}
    return span, renaming.in_pickle(bytes(read_at(file.path, span)), own, unwrapped)
