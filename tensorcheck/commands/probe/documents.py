"""Hands a library copies of a model's documents, so that it never sees the checkpoint's code or its weights."""

import json
import os
import pathlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from huggingface_hub import constants

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.documents.tokenizers import OF_A_TOKENIZER
from tensorcheck.checkpoints.names.saves import CONFIG
from tensorcheck.formats import limits
from tensorcheck.storage.location import Location, locate

GGUF_NAME = "model.gguf"
TOKENIZER_FILES = *OF_A_TOKENIZER, "merges.txt", "source.spm", "target.spm", "bpe.codes", "entity_vocab.json"
# The weights come decoded. An implementation of attention or of experts may name code on the Hub.
LEFT_OUT = "quantization", "compression_config", "attn_implementation", "experts_implementation", "auto_map"


@contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Keeps the libraries from downloading, and from printing what the report will say."""
    log = transformers.logging
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(setattr, constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
        undo.callback(log.set_verbosity, log.get_verbosity())
        if log.is_progress_bar_enabled():
            undo.callback(log.enable_progress_bar)
        constants.HF_HUB_OFFLINE = True
        log.set_verbosity(log.CRITICAL)
        log.disable_progress_bar()
        yield


def copy_config(config: dict[str, Any], folder: str) -> None:
    def cleaned(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {key: cleaned(value) for key, value in section.items() if not key.lstrip("_").startswith(LEFT_OUT)}

    pathlib.Path(folder, CONFIG).write_text(json.dumps(cleaned(config)))


def copy_tokenizer(source: Location, folder: str) -> None:
    files = ConfigFiles(source)
    files.look_for(TOKENIZER_FILES)
    for name in TOKENIZER_FILES:
        if (data := files.read(name, bytes, limits.MAX_TOKENIZER_BYTES)) is not None:
            pathlib.Path(folder, name).write_bytes(data)


def copy_gguf_header(file: CheckpointFile, folder: str) -> None:
    """Writes a file of the same length, which has a hole in place of the tensors."""
    end = min((tensor.extents[0].offset for tensor in file.header.tensors), default=file.version.size)
    path = pathlib.Path(folder, GGUF_NAME)
    path.write_bytes(locate(file.path).start(end))
    os.truncate(path, file.version.size)
