"""Rules about the files of one checkpoint, taken together."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import filterfalse

from tensorcheck.records import Breach, Cause, Finding, Index
from tensorcheck.rules import documents
from tensorcheck.rules.contexts import Shards
from tensorcheck.rules.structure import file_rule

TITLE = "Folders and shards"

MISSING_WEIGHTS = file_rule(
    "missing-weights",
    "error",
    "A checkpoint folder that has no weights in it or below it. A folder should have weights if it is named "
    "`checkpoint-N`, has a `trainer_state.json` or an `adapter_config.json`, or is a model of a diffusers pipeline "
    "whose other models have weights. So should one with a model's `config.json` beside training state or the remains "
    "of a killed save or download, except in the Hugging Face cache. Weights under a temporary name do not count, nor "
    "do earlier saves in an adapter's subfolders. It also reports a pipeline's component whose folder is absent, "
    "unless that is a safety checker or a feature extractor.",
    "A save crashed, a download stopped, or either is still going on. Use an earlier checkpoint, or fetch it again.",
)
MISSING_SHARD = file_rule(
    Breach.MISSING_SHARD.value,
    "error",
    "A file of a multi-file checkpoint is missing. It may be a shard that the index or the file names call for, a "
    "rank's file, the `.metadata` of a distributed save, the external data of an ONNX model, or a blob of Ollama's. "
    "It also reports a chunk of Orbax, Zarr or HDF5 that was never written, and a split of GGUF whose header gives "
    "another number or count than its name. It is only a note if all shards in the index are there and the file names "
    "count more, or if you asked for one shard alone.",
    "A download, copy or save stopped early. Fetch what is missing, or save again.",
)
MISSING_INDEX = file_rule(
    "missing-index",
    "error",
    "Numbered shards that have no index. But for Keras's, it is only a note if no `config.json` is beside them.",
    "transformers finds shards only by their index. Fetch it, or rebuild it with `tensorcheck repair`.",
)
SHADOWED_WEIGHTS = file_rule(
    "shadowed-weights",
    "warning",
    "One model saved both as a single file and as shards. An example is `model.safetensors` beside "
    "`model-00001-of-00002.safetensors`.",
    "transformers loads the single file, which is usually the older. Delete the one that you do not want.",
)
STALE_INDEX = file_rule(
    "stale-index",
    "error",
    "An index that lists another set of shards than the one on disk. The set on disk is complete. It is only a "
    "warning if none of the listed shards is left, and the weights are in the single file that transformers prefers.",
    "The weights were saved again beside an old index, which loaders will follow. Save into an empty folder, or "
    "rebuild the index with `tensorcheck repair`.",
)
PASSED_OVER = (
    "transformers loads the single file, and leaves such an index when it saves one over shards. Programs that follow "
    "the index fail, so delete it. If the index is the newer, fetch its shards and delete the single file."
)
INDEX_MISMATCH = file_rule(
    "index-mismatch",
    "error",
    "An index that is damaged, or that disagrees with its shards. It cannot be parsed, an entry leads out of its "
    "folder, or a tensor is not in the shard that the index names. A wrong `total_size`, and tensors that the index "
    "leaves out, give a note.",
    "The index is damaged, or belongs to another save than the shards. Fetch or save them again, together. If the "
    "shards all come from one save, `tensorcheck repair` rebuilds the index.",
)
HARMLESS = "Loaders ignore this, so there is nothing to do unless the index is from another save."
UNLISTED = "A loader that goes by the index will not find them. `tensorcheck repair` adds them."
DUPLICATE_TENSOR = file_rule(
    "duplicate-tensor",
    "error",
    "The same tensor name in two shards of one checkpoint.",
    "Shards of two saves are mixed, and a loader takes whichever it reads last. Save into an empty folder.",
)
STRAY_SHARDS = file_rule(
    "stray-shards",
    "warning",
    "A second set of shards for the same model, which is not in the index.",
    "They are left from another save, and a loader that takes every file will mix them in. Delete them.",
)


def shards_agree(shards: Shards) -> Iterator[Finding]:
    index = shards.listed_in
    if not index and len(shards.held) < 2:
        return
    names = {path: [tensor.name for tensor in tensors] for path, tensors in shards.held.items()}
    first_seen: dict[str, str] = {}
    for path, own in reversed(names.items()):
        first_seen |= dict.fromkeys(own, path)
    if len(first_seen) < sum(map(len, names.values())):
        yield from _duplicates(names, first_seen)
    if not index:
        return
    if index.oddity:
        problem = f"The index {index.oddity}, for which transformers refuses it"
        yield documents.BAD_CONFIG.finding(problem, index.path, severity="warning", advice=documents.RESAVE)
    if any(set(index.names_in(path)) != set(own) for path, own in names.items()):
        yield from _misplaced(index, names, first_seen)
        if shards.is_whole:
            yield from _unlisted(index, first_seen)
    if shards.is_whole and index.total_size is not None:
        size = sum(tensor.size for tensors in shards.held.values() for tensor in tensors)
        if index.total_size != size:
            problem = f"The index gives a total_size of {index.total_size:,} bytes, and the tensors take {size:,}"
            yield INDEX_MISMATCH.finding(problem, index.path, severity="note", advice=HARMLESS)


def _duplicates(names: Mapping[str, Sequence[str]], first_seen: Mapping[str, str]) -> Iterator[Finding]:
    for path, own in names.items():
        for name in own:
            if first_seen[name] != path:
                yield DUPLICATE_TENSOR.finding(f"It is also in {os.path.basename(first_seen[name])}", path, name)


def _misplaced(index: Index, names: Mapping[str, Sequence[str]], first_seen: Mapping[str, str]) -> Iterator[Finding]:
    for home, own in names.items():
        for name in filterfalse(set(own).__contains__, index.names_in(home)):
            instead = f"it is in {os.path.basename(first_seen[name])}" if name in first_seen else "no shard holds it"
            problem = f"The index places it in {os.path.basename(home)}, but {instead}"
            yield INDEX_MISMATCH.finding(problem, index.path, name)


def _unlisted(index: Index, held: Collection[str]) -> Iterator[Finding]:
    listed = {name for home in index.listed for name in index.names_in(home)}
    if unlisted := [name for name in held if name not in listed]:
        problem = f"The index leaves out {len(unlisted):,} of {len(held):,} tensors, such as {unlisted[0]}"
        yield INDEX_MISMATCH.finding(problem, index.path, severity="note", advice=UNLISTED, cause=Cause.UNLISTED)
