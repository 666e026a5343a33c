"""Finds which tensors of two checkpoints belong together, and which cannot be compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import is_legacy_keras
from tensorcheck.checkpoints.match import Matching, match
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.views import Derived
from tensorcheck.patterns import regex
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import counted, listed

MAX_DEPTH = 4  # of the names within a quantised layer, as in `weight.quant_state.bitsandbytes__nf4`
CONV_1D = regex(r"\.(c_attn|c_proj|c_fc|q_attn)\.weight\Z")


class Alignment(NamedTuple):
    """Two checkpoints whose tensors are paired by name. What cannot be compared is left out of the matching."""

    a: Checkpoint
    b: Checkpoint
    matching: Matching
    skipped: dict[str, str]  # why, for each name
    gaps: list[NotChecked]  # for what is no weight, or was left out on purpose


def align(a: Checkpoint, b: Checkpoint, renames: Sequence[tuple[str, str]] = ()) -> Alignment:
    """Pairs two checkpoints' tensors by their headers alone. Each must list a quantised weight as one tensor."""
    a, b = _unfolded_as_the_other(a, b), _unfolded_as_the_other(b, a)
    gaps: list[NotChecked] = []
    skipped: dict[str, str] = {}
    a, b = _without_spare_state(a, b, gaps), _without_spare_state(b, a, gaps)
    if a.is_gguf != b.is_gguf and a.tensors and b.tensors:
        a, b = _converted(a, b, skipped, gaps) if b.is_gguf else _converted(b, a, skipped, gaps)[::-1]
    if not renames and is_legacy_keras(a) and is_legacy_keras(b):
        b = _with_the_layer_names_of(a, b)
    elif not renames and _is_of_old_keras(a) and _is_of_keras_3(b):
        a, b = _in_one_format(a, b, skipped, gaps)
    elif not renames and _is_of_old_keras(b) and _is_of_keras_3(a):
        b, a = _in_one_format(b, a, skipped, gaps)
    matching = match(list(a.tensors), list(b.tensors), renames)
    if a.quantised.undecoded or b.quantised.undecoded:
        matching = _without_the_undecoded(a, b, matching, skipped)
    if a.quantised.weights or b.quantised.weights:
        a, b = (
            _with_conv_1d_transposed(a, b, matching.pairs),
            _with_conv_1d_transposed(b, a, {y: x for x, y in matching.pairs.items()}),
        )
    return Alignment(a, b, matching, skipped, gaps)


def skipped_gaps(skipped: Mapping[str, str], path: str | None) -> Iterator[NotChecked]:
    for cause in dict.fromkeys(skipped.values()):
        names = listed([name for name, own in skipped.items() if own == cause])
        yield NotChecked(path=path, reason=f"{names} cannot be compared: {cause}", blocking=True)


def _without_spare_state(side: Checkpoint, other: Checkpoint, gaps: list[NotChecked]) -> Checkpoint:
    """Leaves out the training state and the calibration that only this side has, and notes that in `gaps`."""
    is_calibrated = bool(side.quantised.weights) and (other.is_gguf or not other.quantised.of_activations)
    spare = side.spare_state(other.tensors.values()) | (side.quantised.of_activations if is_calibrated else set())
    if not spare:
        return side
    reason = (
        f"{counted(len(spare), 'tensor')} that the other side lacks, and that are not weights, such as {min(spare)}"
    )
    gaps.append(NotChecked(path=side.path, reason=reason, blocking=False))
    return side.but(tensors={name: tensor for name, tensor in side.tensors.items() if name not in spare})


def _converted(
    original: Checkpoint, gguf: Checkpoint, skipped: dict[str, str], gaps: list[NotChecked]
) -> tuple[Checkpoint, Checkpoint]:
    """Gives both with their tensors as llama.cpp's converter would pair them, and notes those that it cannot."""
    from tensorcheck.checkpoints.conversion import convert  # which imports NumPy

    if not (found := convert(original, gguf)):
        return original, gguf
    skipped |= dict.fromkeys(found.unknown, found.cause)
    if found.dropped:
        reason = f"{counted(len(found.dropped), 'tensor')} that llama.cpp leaves out of it, such as {found.dropped[0]}"
        gaps.append(NotChecked(path=gguf.path, reason=reason, blocking=False))
    return original.but(tensors=found.original), gguf.but(tensors=found.converted)


def _with_the_layer_names_of(a: Checkpoint, b: Checkpoint) -> Checkpoint:
    """Lists the weights of the Keras model `b` under the names of `a`, if the two have weights in the same places."""
    from tensorcheck.checkpoints.documents.keras_names import names_by_place

    of_a, of_b = names_by_place(a), names_by_place(b)
    if not of_a or of_a.keys() != of_b.keys():
        return b
    return b.but(tensors={of_a[place]: b.tensors[name] for place, name in of_b.items()})


def _is_of_old_keras(side: Checkpoint) -> bool:
    """Whether it is a legacy .h5 file, with or without its model's config."""
    return len(side.files) == 1 and "keras_version" in side.files[0].header.metadata


def _is_of_keras_3(side: Checkpoint) -> bool:
    """Whether it has the names of a .keras file's weights."""
    return not _is_of_old_keras(side) and any(".vars." in name for name in side.tensors)


def _in_one_format(
    legacy: Checkpoint, new: Checkpoint, skipped: dict[str, str], gaps: list[NotChecked]
) -> tuple[Checkpoint, Checkpoint]:
    """Lists a legacy .h5 file's weights under the names of Keras 3's format, and notes those that cannot be paired."""
    from tensorcheck.checkpoints.documents.keras_names import numbered_names

    old_weights, new_weights = (
        {name: tensor for name, tensor in side.tensors.items() if not tensor.purpose.is_training_state}
        for side in (legacy, new)
    )
    if len(old_weights) + len(new_weights) < len(legacy.tensors) + len(new.tensors):
        reason = "the optimizer's state, which Keras's two formats name differently"
        gaps.append(NotChecked(path=legacy.path, reason=reason, blocking=False))
    names = numbered_names(legacy.but(tensors=old_weights), new_weights)
    old_rest, new_rest = old_weights.keys() - names.keys(), new_weights.keys() - names.values()
    if old_rest and new_rest:  # or else one side lacks them
        cause = "the files do not say which of them belong together; save both models in one of Keras's formats"
        skipped |= dict.fromkeys(sorted(old_rest | new_rest), cause)
    return (
        legacy.but(tensors={names.get(name, name): own for name, own in old_weights.items() if name not in skipped}),
        new.but(tensors={name: own for name, own in new_weights.items() if name not in skipped}),
    )


def _without_the_undecoded(a: Checkpoint, b: Checkpoint, matching: Matching, skipped: dict[str, str]) -> Matching:
    """Leaves out each layer that has codes which are not decoded, unless both sides store them alike."""
    is_read_alike = a.quantised.unknown == b.quantised.unknown
    alike = {
        x: y for x, y in matching.pairs.items() if is_read_alike and a.tensors[x].type_name == b.tensors[y].type_name
    }
    causes: dict[str, str] = {}
    for side, compared in (a, set(alike)), (b, set(alike.values())):
        own = ((name, cause) for name, cause in side.quantised.undecoded.items() if name in side.tensors)
        causes |= {_layer_of(name): cause or "a sibling is at fault" for name, cause in own if name not in compared}

    def is_kept(name: str, *others: str) -> bool:
        layers = (own.rsplit(".", depth)[0] for own in (name, *others) for depth in range(1, MAX_DEPTH))
        cause = next(filter(None, map(causes.get, layers)), None)
        if cause and not name.endswith("bias"):
            skipped[name] = f"their codes are not decoded, because of {cause}"
        return name not in skipped

    return replace(
        matching,
        pairs={x: y for x, y in matching.pairs.items() if is_kept(x, y)},
        only_in_a=list(filter(is_kept, matching.only_in_a)),
        only_in_b=list(filter(is_kept, matching.only_in_b)),
    )


def _layer_of(name: str) -> str:
    return name.rsplit(".", 1)[0].removesuffix(".weight")


def _with_conv_1d_transposed(side: Checkpoint, other: Checkpoint, pairs: Mapping[str, str]) -> Checkpoint:
    """Transposes GPT-2's layers if the other side's quantiser has. Shapes decide, as other models share the names."""
    named = ((x, side.tensors[x], other.tensors[y]) for x, y in pairs.items() if CONV_1D.search(x))
    plain = {
        name: (x, y) for name, x, y in named if isinstance(y.encoding, Matrix) and not x.encoding and len(x.shape) == 2
    }
    if not any(x.shape != y.shape == x.shape[::-1] for x, y in plain.values()):
        return side
    transposed = {name: Derived(x.transposed(), is_of_a_transpose=True).view(x.name) for name, (x, _) in plain.items()}
    return side.but(tensors={**side.tensors, **transposed})


def stored_tensors(weight: Tensor) -> Iterator[Tensor]:
    """Gives the tensors that a weight is made of, under the place that its own name has."""
    place = weight.name[: weight.name.rfind("/") + 1]
    for tensor in weight.encoding.stored.values() if isinstance(weight.encoding, Matrix) else ():
        yield tensor if tensor.name.startswith(place) else replace(tensor, name=place + tensor.name)


def _unfolded_as_the_other(side: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Puts the stored tensors back in place of each weight that the other side cannot decode, as without a config."""
    weights = side.quantised.weights
    undecoded = [
        weights[name] for name in weights if name in other.quantised.undecoded and weights[name].name in side.tensors
    ]
    if not undecoded:
        return side
    names = {weight.name for weight in undecoded}
    kept = {name: tensor for name, tensor in side.tensors.items() if name not in names}
    return side.but(tensors=kept | {tensor.name: tensor for weight in undecoded for tensor in stored_tensors(weight)})
