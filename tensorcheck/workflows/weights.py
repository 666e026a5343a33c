"""All the tensors that one path leads to, by name."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats import npy, saves
from tensorcheck.formats.shards import stem_of
from tensorcheck.records import Finding, NotChecked, Tensor
from tensorcheck.storage.files import open_file
from tensorcheck.workflows.checkpoints import find_checkpoints
from tensorcheck.workflows.headers import Headers, Member
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.survey import Checkpoint


class Entry(NamedTuple):
    member: Member
    tensor: Tensor


class Weights:
    """Among several checkpoints, as in a pipeline, a name starts with its checkpoint's place: `unet/conv.bias`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.unreadable: set[str] = set()
        self.findings: list[Finding] = []
        self.not_checked: list[NotChecked] = []
        self.members: list[Member] = []

    def add(self, member: Member, place: str = "") -> None:
        if place:
            selected, tensors = (
                [replace(t, name=place + t.name) for t in ts] for ts in (member.selected, member.tensors)
            )
            member = replace(member, selected=selected, tensors=tensors)
        self.members.append(member)
        self.entries |= {tensor.name: Entry(member, tensor) for tensor in member.selected}
        if len(member.tensors) < len(member.selected):
            lost = {tensor.name for tensor in member.selected} - {tensor.name for tensor in member.tensors}
            reason = f"the values of {len(lost):,} of its tensors, whose bytes are missing or misplaced"
            self.not_checked.append(NotChecked(path=member.path, reason=reason, blocking=False))
            self.unreadable |= lost


def load(path: str, *, model_only: bool = True) -> Weights:
    """`model_only` leaves out an optimizer's state and earlier saves, if they lie beside a model."""
    weights, top = Weights(path), path if os.path.isdir(path) else os.path.dirname(path)
    checkpoints, weights.not_checked = find_checkpoints([path])
    places = [(_place(checkpoint, top or os.curdir), checkpoint) for checkpoint in checkpoints]
    if model_only and (model := [pair for pair in places if not _is_aside(pair[0])]):
        aside = (checkpoint.path for place, checkpoint in places if _is_aside(place))
        weights.not_checked += (
            NotChecked(path=part, reason="not a part of the model", blocking=False) for part in aside
        )
        places = model
    taken: set[str] = set()
    for place, checkpoint in places:
        headers = Headers(checkpoint, Selection((), ()))
        weights.findings += headers.findings
        weights.not_checked += headers.not_checked
        place = f"{os.path.relpath(checkpoint.path, top or os.curdir)}/" if place in taken else place
        taken.add(place)
        for member in headers.members:
            weights.add(member, place if len(places) > 1 else "")
    return weights


def _place(checkpoint: Checkpoint, top: str) -> str:
    folder, name = os.path.split(checkpoint.files[0]) if checkpoint.files else (checkpoint.path, "model")
    stem = "" if saves.USUAL_STEM.fullmatch(stem_of(name)) else stem_of(name)
    parts = *os.path.relpath(folder or os.curdir, top).split(os.sep), stem
    return "".join(f"{part}/" for part in parts if part not in ("", os.curdir))


def _is_aside(place: str) -> bool:
    return any(
        saves.SAVE_FOLDER.fullmatch(part) or saves.TRAINING_STATE.fullmatch(f"{part}.") for part in place.split("/")
    )


def load_npy(path: str, cleanup: ExitStack) -> Weights | None:
    """None if the path is no .npy file. Its one tensor is named after it."""
    if not os.path.isfile(path):
        return None
    if path.lower().endswith((".npz", ".pt", ".pth")):
        raise TensorcheckError(f"{path}: this format is not read; save the tensor as safetensors or .npy")
    try:
        with open_file(path) as file:
            if not (start := file.read(0, npy.MAX_HEADER_BYTES)).startswith(npy.MAGIC):
                return None
        tensor, is_plain = npy.read_header(start, file.size, os.path.splitext(os.path.basename(path))[0])
    except (ReadError, ValueError) as error:
        raise TensorcheckError(f"{path}: {error}") from None
    weights, member = Weights(path), Member(path, file.edition, [tensor], [tensor], {})
    if not is_plain:
        copy = _plain_copy(path, cleanup.enter_context(tempfile.TemporaryDirectory()))
        with open_file(copy) as file:
            tensors = [replace(tensor, offset=0)]
            member = Member(path, file.edition, tensors, tensors, {})
    weights.add(member)
    return weights


def _plain_copy(path: str, folder: str) -> str:
    import numpy as np

    try:
        array = np.load(path, mmap_mode="r")
        kind = array.dtype.newbyteorder("<")
        with open(copy := os.path.join(folder, os.path.basename(path)), "wb") as file:
            parts = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], op_dtypes=kind, order="C")
            file.writelines(np.asarray(part).tobytes() for part in parts)
    except OSError as error:
        raise TensorcheckError(f"cannot reorder {path} in a temporary file: {error.strerror}; set TMPDIR") from None
    return copy
