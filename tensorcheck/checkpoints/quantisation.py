"""Finds a checkpoint's declaration of its scheme, and has the schemes make quantised weights of its tensors."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any, cast

from tensorcheck.checkpoints.checkpoint import Checkpoint, CheckpointFile
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import Selection
from tensorcheck.dtypes import ARITHMETIC
from tensorcheck.encodings import schemes
from tensorcheck.encodings.schemes.declaration import Config
from tensorcheck.encodings.weights import QuantisedWeights
from tensorcheck.errors import ReadError
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Member, Tensor, file_of
from tensorcheck.rules.catalog import finding_for
from tensorcheck.storage.base import FileVersion
from tensorcheck.words import counted


def with_quantised_weights(checkpoint: Checkpoint, group: FileGroup, selection: Selection) -> Checkpoint:
    """Gives the checkpoint with its quantised weights, and each file with those whose codes it holds."""
    own_layout = "of one rank" if group.is_of_one_rank else "gguf" if checkpoint.is_gguf else None
    config = {"quant_method": own_layout} if own_layout else _declaration(group)
    tensors, findings, gaps = checkpoint.tensors, list(checkpoint.findings), list(checkpoint.not_checked)
    try:
        quantised = schemes.fold(tensors, Config(config), _read, checkpoint.is_whole)
    except ReadError as error:
        return checkpoint.but(not_checked=(*gaps, NotChecked(path=group.path, reason=str(error), blocking=True)))
    for flaw in quantised.flaws:
        findings.append(finding_for(flaw, (tensors[flaw.tensor].path if flaw.tensor else None) or group.path))
    for cause, count in Counter(filter(None, quantised.undecoded.values())).items():
        reason = f"{counted(count, 'quantised weight')} not decoded, and taken as stored: {cause}"
        gaps.append(NotChecked(path=group.path, reason=reason, blocking=False))
    files = checkpoint.files
    if quantised.weights or quantised.undecoded:
        files = tuple(_with_weights(file, quantised, selection) for file in files)
    return checkpoint.but(files=files, quantised=quantised, findings=tuple(findings), not_checked=tuple(gaps))


def _with_weights(file: CheckpointFile, quantised: QuantisedWeights, selection: Selection) -> CheckpointFile:
    """Gives a file with its quantised weights. Selecting one by its own name takes all that it is made of."""

    def is_chosen(tensor: Tensor) -> bool:
        use = quantised.uses.get(tensor.name)
        return tensor.name in chosen or (use is not None and selection.takes_too(use.weight.name, tensor.name))

    def is_plain_or_decoded(tensor: Tensor) -> bool:
        """Codes that are disguised as floats must not be read as such."""
        use = quantised.uses.get(tensor.name)
        is_stranded = tensor.name in quantised.undecoded or (use and use.is_codes and not use.weight.is_readable)
        return not (is_stranded and tensor.dtype in ARITHMETIC)

    chosen = {tensor.name for tensor in file.selected}
    selected = list(filter(is_chosen, file.header.tensors))
    weights = (quantised.weights[tensor.name] for tensor in selected if tensor.name in quantised.weights)
    readable = [tensor for tensor in selected if tensor.is_readable and is_plain_or_decoded(tensor)]
    return file._replace(selected=selected, tensors=readable, weights=[w for w in weights if w.is_readable])


def _declaration(group: FileGroup) -> Mapping[str, Any]:
    stem, files = group.stem, ConfigFiles(group.folder)
    config = files.json(saves.CONFIG) if saves.MODEL_OF_A_FOLDER.fullmatch(stem) else {}
    for owner in config, config.get("text_config"):
        for key in "quantization", "quantization_config":  # MLX has both, and may keep another scheme's in the second
            if isinstance(owner, dict) and isinstance(owner.get(key), dict):
                return cast(dict[str, Any], owner[key])
    for name, method in saves.QUANTISATION.items() if "adapter" not in stem else ():
        if settings := files.json(name):
            return {"quant_method": method} | settings
    return {}


def _read(tensor: Tensor) -> bytes:
    source, offset, _, _ = tensor.extents[0]
    data = bytearray(tensor.size)
    with closing(cast(FileVersion, file_of(source)).reopen()) as file:
        if isinstance(source, Member):
            from tensorcheck.storage import members

            members.fill(file, source, memoryview(data), offset)
        elif data:
            file.fill(memoryview(data), offset)
    return bytes(data)
