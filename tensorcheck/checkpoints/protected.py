"""Tells what belongs to a checkpoint: files that no output may replace, and folders whose policy is not trusted."""

import os
from pathlib import Path

from tensorcheck import system
from tensorcheck.checkpoints.checksums import downloads_in
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.identify import Tier, identify
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.seals import is_list_of_sums, is_seal_name
from tensorcheck.checkpoints.names.shards import is_index_name, keras_stem_of, stem_of
from tensorcheck.checkpoints.seals import find_sealed
from tensorcheck.errors import ReadError
from tensorcheck.formats.registry import SNIFF_BYTES, folder_format_of, is_checkpoint_name
from tensorcheck.patterns import regex
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.location import Location, locate

# The names by which loaders look for a config, a tokenizer, a template or a model's own code, and those of a policy
# and of the checksums that `--verify` does not read.
DOCUMENT = regex(
    r"(?is)(.*_)?config\.(json|ya?ml)|(model_index|trainer_state|tokenizer|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.json|vocab\.(json|txt)|merges\.txt|.*\.(model|tiktoken|jinja|py|toml)"
    r"|(md5|sha\d+)sums?(\.txt)?|.*\.(md5|sha\d+)|checklist\.chk"
)
DESCRIPTIONS = saves.ADAPTER_CONFIG, saves.PIPELINE_INDEX
BLOB = regex(r"(sha256[-:])?([0-9a-f]{40}|[0-9a-f]{64})")  # as the stores of Hugging Face and Ollama name their files
# A folder with all the names of one of these sets is a save, whose files may have any name and hold any text.
SAVE_MARKERS = (
    *({name} for name in (*saves.TREE_MARKERS, saves.ORBAX_STEP, ".zmetadata")),
    {".metadata", "__0_0.distcp"},
    {"0.metadata", "0_0.distcp"},
    {"metadata.json", "model.weights.h5"},  # of Keras, unzipped
    {saves.OLLAMA_MANIFESTS, saves.OLLAMA_BLOBS},
)
# How our reports, traces and norms begin.
OWN_OUTPUT = regex(
    rb'(?s)\{\s*"(schema": \d+,\s*"(verdict|type)|traceEvents)"|(PASS|FAIL|INCOMPLETE)  |checkpoint,verdict,'
    rb'|.{0,300}("name": "|name="|"__metadata__": ?\{")tensorcheck"|<!DOCTYPE html>.*tensorcheck'
)
OTHER_JSON = regex(r'\s*(\[\s*\{|\{\s*"(?!(\$?schema|traceEvents)"))')  # than that of our reports


def against_a_report(path: str) -> str | None:
    """Says why a report may not go there. Every format of weights has a zero byte near its start, and no report has."""
    start = start_of(path)
    if any(map(is_checkpoint_name, _names(path))):
        return "names a checkpoint"
    if 0 in start:
        return "is not text and may be a checkpoint"
    is_other_json = OTHER_JSON.match(start.decode("utf-8-sig", "replace"))
    if is_other_json and is_a_checkpoints_folder(os.path.dirname(path) or os.curdir):
        return as_a_part(path) or "is no report, and may be a part of the checkpoint beside it"
    return as_a_part(path)


def as_a_part(path: str) -> str | None:
    """Says what a path is to a checkpoint, if it is anything but weights of a usual name. The file need not exist."""
    for name in _names(path):
        if is_seal_name(name):
            return "names a seal"
        if is_list_of_sums(name):
            return "names a list of checksums"
        if is_index_name(name) or keras_stem_of(name) or folder_format_of(name) or DOCUMENT.fullmatch(name):
            return "names a part of a checkpoint"
    return as_a_member(path)


def as_a_member(path: str) -> str | None:
    """Says so if a file belongs to something whatever its name is: to a save, a seal or a cache of models."""
    if save := _save_around(path):
        return f"lies in the save {save}, and may be a part of it"
    if os.path.exists(path) and any(map(BLOB.fullmatch, _names(path))):
        return "is a blob in a cache of models"
    try:
        return "is sealed" if find_sealed(locate(path)) else None
    except ReadError as error:
        return f"may be listed in {error.path}" if os.path.isfile(path) else None


def _save_around(path: str) -> str | None:
    """Finds the save that is a whole folder, at any depth above an existing file that is no earlier output of ours."""
    if not os.path.isfile(path) or system.DESCRIPTOR_PATH.fullmatch(path):
        return None
    if os.path.splitext(path)[1] and OWN_OUTPUT.match(start_of(path)):
        return None
    named = os.path.dirname(path) or os.curdir
    homes = Path(os.path.abspath(named)), Path(system.real_path(named)), Path(system.real_path(path)).parent
    folders = (folder for home in homes for folder in (home, *home.parents))  # by whichever link it lies there
    return next((str(folder) for folder in folders if _is_a_save(folder)), None)


def _is_a_save(folder: Path) -> bool:
    return any(all(os.path.exists(folder / name) for name in names) for names in SAVE_MARKERS)


def _is_described(folder: str) -> bool:
    """Whether a folder has the config of a model, an adapter or a pipeline."""
    if ConfigFiles(locate(folder)).json(saves.CONFIG).keys() & {"model_type", "architectures", "_class_name"}:
        return True
    return any(os.path.exists(os.path.join(folder, name)) for name in DESCRIPTIONS)


def is_a_checkpoints_folder(folder: str) -> bool:
    """Whether it holds weights or their config, or came from the Hub.

    A working directory, which gathers subfolders and unrelated weights that no loader would look for, does not count.
    """
    try:
        _, subfolders, names, _ = LOCAL.listing(folder)
    except ReadError:
        return True
    if _is_described(folder) or downloads_in(locate(folder), names):
        return True
    found = {name: identify(locate(folder) / name) for name in names if not saves.DATA.fullmatch(name)}
    stems = {stem_of(name) for name, kind in found.items() if isinstance(kind, Tier) or (kind and kind.is_weights)}
    is_published = any(map(saves.MODEL_OF_A_FOLDER.fullmatch, stems)) or {saves.CONFIG, ".gitattributes"} & set(names)
    return bool(stems) and bool(is_published or len(stems) == 1 or not subfolders)


def start_of(path: str) -> bytes:
    """Gives a file's first bytes, and none if it is absent or is a stream."""
    return Location(LOCAL, path).start(SNIFF_BYTES)


def _names(path: str) -> tuple[str, str]:
    return os.path.basename(path), os.path.basename(system.real_path(path))
