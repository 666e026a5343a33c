"""Pairs a checkpoint with its reference, for `--like`."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from tensorcheck.checkpoints.align import align, skipped_gaps
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.select import Selection
from tensorcheck.records import NotChecked
from tensorcheck.records.documents import Kind
from tensorcheck.rules.contexts import Reference
from tensorcheck.words import listed

CONTAINERS = "state_dict.", "model_state_dict.", "app.model.", "model.", "net."


def pair_with_reference(
    checkpoint: Checkpoint, model: Checkpoint, selection: Selection
) -> tuple[Reference, list[NotChecked]]:
    """Pairs a checkpoint with its reference `model`, and lists what could not be compared."""
    ours, theirs = (side.but(tensors=side.quantised.applied_to(side.tensors)) for side in (checkpoint, model))
    spare = sorted(model.spare_state(checkpoint.tensors.values()))
    a, b, matching, skipped, _ = align(_under_its_names(theirs, ours, spare), ours)
    pairs = {x: y for x, y in matching.pairs.items() if selection.covers(x) or selection.covers(y)}
    missing, extra = (list(filter(selection.covers, names)) for names in (matching.only_in_a, matching.only_in_b))
    skipped = {name: cause for name, cause in skipped.items() if selection.covers(name)}
    reference = Reference(
        pairs=[(a.tensors[x], b.tensors[y]) for x, y in pairs.items()],
        missing=[replace(a.tensors[name], name=name) for name in missing],
        extra=[replace(b.tensors[name], name=name) for name in extra],
        prefixes=matching.prefixes,
        tensors=list(a.tensors.values()),
        documents=model.documents,
        wanted=_wanted(checkpoint, model),
    )
    return reference, [*_gaps(checkpoint, model, spare), *skipped_gaps(skipped, checkpoint.path)]


def _under_its_names(model: Checkpoint, checkpoint: Checkpoint, spare: Collection[str]) -> Checkpoint:
    """Gives the reference the checkpoint's names, where a trainer or a lone array's file made them up."""
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in spare}
    if len(tensors) == len(checkpoint.tensors) == 1 and not (model.names_tensors and checkpoint.names_tensors):
        tensors = dict(zip(checkpoint.tensors, tensors.values(), strict=True))
    own = checkpoint.tensors.keys() - checkpoint.spare_state(model.tensors.values())
    if own.isdisjoint(tensors):
        old, new = _container(model, tensors), _container(checkpoint, own)
        tensors = {new + name.removeprefix(old): tensor for name, tensor in tensors.items()}
    return model.but(tensors=tensors)


def _container(checkpoint: Checkpoint, names: Collection[str]) -> str:
    """Gives the key under which a trainer keeps all the weights beside its own state, if it does."""
    is_pickled = any(file.format.is_pickled for file in checkpoint.files)
    return next((key for key in CONTAINERS if is_pickled and all(name.startswith(key) for name in names)), "")


def _wanted(checkpoint: Checkpoint, model: Checkpoint) -> list[Kind]:
    """Gives the documents that it must have too. A trainer's save, a named file and a live model may lack them."""
    group = checkpoint.group
    if not group or not checkpoint.is_whole or model.documents.graph.library:  # Keras also saves weights alone
        return []
    if checkpoint.is_gguf:  # whose preprocessor is in the projector's file
        return [kind for kind in model.documents.kinds if kind != "preprocessor"]
    if group.was_named or not saves.DESCRIBED_BY_CONFIG.fullmatch(group.stem):
        return []
    has_an_optimizer = any(state.stem.lower().startswith("optim") for state in group.state)
    if has_an_optimizer or saves.SAVE_FOLDER.fullmatch(group.folder.own_name):
        return [kind for kind in model.documents.kinds if kind == "chat template" and checkpoint.documents.tokenizer]
    return model.documents.kinds


def _gaps(checkpoint: Checkpoint, model: Checkpoint, spare: list[str]) -> Iterator[NotChecked]:
    path = checkpoint.path
    if spare:
        yield NotChecked(
            path=path, reason=f"the reference's {listed(spare)}, which are taken for no weights", blocking=False
        )
    for kind in checkpoint.documents.kinds:
        if kind in model.documents.unreadable:
            reason = f"--like: the reference's {kind} cannot be read; scan {model.path} to see why"
            yield NotChecked(path=path, reason=reason, blocking=True)
