"""Takes a model through the steps of llama.cpp's converter, so that its tensors pair with those of a GGUF file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.conversion import names
from tensorcheck.checkpoints.conversion.architectures import FROM_THE_CONFIG, JOINS, STEPS
from tensorcheck.checkpoints.conversion.steps import Piece, Sizes, Step
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.names.saves import CONFIG
from tensorcheck.encodings.views import Derived, slab
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.documents import text_settings

OF_LLAMA_CPP = re.compile(r"(\w+\.)?blk\.[0-9]|(token_embd|output_norm)\.")
ROTATES = re.compile(r"hadamard|rotation")  # in a key of the metadata
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MAX_STACK = 10_000


@dataclass
class Conversion:
    """The tensors of both sides, of which those that belong together have one key."""

    original: dict[str, Tensor] = field(default_factory=dict)
    converted: dict[str, Tensor] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # by the converter, on purpose
    unknown: list[str] = field(default_factory=list)  # of either side, which cannot be compared
    cause: str = ""  # of that


def convert(original: Checkpoint, converted: Checkpoint, config: Mapping[str, Any] = {}) -> Conversion | None:
    """Pairs a model's tensors with a GGUF file's. None if the file kept the names, as diffusion models do.

    `config` is that of an original which has no files.
    """
    has_new_names = any(map(OF_LLAMA_CPP.match, converted.tensors))
    if not has_new_names or 2 * len(original.tensors.keys() & converted.tensors.keys()) > len(original.tensors):
        return None
    metadata = {key: value for file in converted.files for key, value in file.header.metadata.items()}
    architecture, kind = metadata.get("general.architecture", ""), metadata.get("general.type", "model")
    if architecture not in STEPS or kind != "model":
        return Conversion(unknown=[*original.tensors], cause=f"llama.cpp's {kind} `{architecture}` is not known")
    if key := next(filter(ROTATES.search, metadata), None):
        return Conversion(unknown=[*original.tensors], cause=f"the key `{key}` is not understood")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config = ConfigFiles(original.files[0].location.parent).json(CONFIG) if original.files else config
    sizes = Sizes(own, text_settings(config), {names.kind_of(name) for name in converted.tensors})
    found = Conversion(cause=f"what llama.cpp does to them in `{architecture}` is not known")
    pairing = _Pairing(converted.tensors, found)
    pairing.pair(list(pairing.pieces(original, STEPS[architecture], sizes)))
    return found


class _Pairing:
    def __init__(self, tensors: Mapping[str, Tensor], found: Conversion) -> None:
        self.tensors, self.found = tensors, found

    def pieces(self, original: Checkpoint, steps: list[Step], sizes: Sizes) -> Iterator[Piece]:
        """Takes each tensor through the steps. A prediction layer that the file does without counts as dropped."""
        layers, stored = sizes.config.get("num_hidden_layers"), set(map(names.layer_of, self.tensors))
        searches = [(re.compile(step.pattern).search, step) for step in steps]
        for key, tensor in original.tensors.items():
            name = names.after_the_layers(key, layers) if type(layers) is int else key
            layer = names.layer_of(name)
            is_spare = type(layers) is int and ".layers." in name and layer not in stored and (layer or 0) >= layers
            pieces = [] if is_spare else [Piece(name, Derived(replace(tensor, name=key)))]
            try:
                if key in original.quantised.undecoded or tensor.dtype.bits < 8 or not tensor.count:
                    raise LookupError
                for search, step in searches:
                    pieces = [new for old in pieces for new in (step.apply(old, sizes) if search(old.name) else [old])]
            except (LookupError, TypeError, ValueError, ArithmeticError):
                self.found.unknown.append(key)
                continue
            self.found.dropped += () if pieces else [key]
            yield from pieces

    def pair(self, pieces: list[Piece]) -> None:
        """Pairs each piece with the file's tensor of its translated name, or with its part of one."""
        present = {names.pattern_of(name) for name in self.tensors}
        present |= {
            f"blk.{{bid}}.{part}" for kind, parts in JOINS.items() if f"blk.{{bid}}.{kind}" in present for part in parts
        }
        targets = names.translated({piece.name for piece in pieces}, present)
        by_target: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
        for piece in pieces:
            if target := targets.get(piece.name):
                target, place = self._holder(target)
                by_target[target].append((place, piece))
            else:
                self.found.unknown.append(piece.tensor().name)
        absent: list[tuple[str, Tensor]] = []
        for target, own in by_target.items():
            if target not in self.tensors:
                absent += ((target, piece.tensor()) for _, piece in own)
            elif any(place or piece.expert is not None for place, piece in own):
                self._cut(self.tensors[target], own)
            else:
                for _, piece in own:
                    self._add(piece, self.tensors[target])
        self._judge_the_rest(absent, set(by_target))

    def _holder(self, target: str) -> tuple[str, int]:
        """Gives the tensor that holds one of this name, and its place there, which is 0 if it is the whole."""
        kind = names.kind_of(target)
        if target == HEAD and HEAD not in self.tensors:  # and so llama.cpp takes the embedding for it
            return EMBEDDING, 0
        for joined, parts in JOINS.items() if target not in self.tensors else ():
            if kind in parts and (name := target.replace(f".{kind}.", f".{joined}.")) in self.tensors:
                return name, parts.index(kind) + 1
        return target, 0

    def _add(self, piece: Piece, other: Tensor) -> None:
        """Pairs a piece with a whole tensor, despite rows that were cut off and axes of length 1."""
        (before, after), rows = piece.spare_rows, other.shape[0] if other.shape else 0
        if (before or after) and 0 < (extra := piece.derived.taken_shape[0] - rows) <= before + after and rows:
            piece = piece.taking(0, lambda indices: indices[extra:] if before else indices[:rows])
        tensor = piece.tensor()
        lengths, others = ([length for length in t.shape if length != 1] for t in (tensor, other))
        is_alike = len(lengths) < 2 or (lengths[-1:] == others[-1:] and (lengths == others or bool(piece.part)))
        if tensor.count == other.count and is_alike and (len(lengths) > 1 or not other.encoding):
            other = replace(other, shape=tensor.shape)
        self.found.original[tensor.name], self.found.converted[tensor.name] = tensor, other

    def _cut(self, whole: Tensor, pieces: list[tuple[int, Piece]]) -> None:
        """Pairs each piece with its slab of a stacked tensor. A tensor that is only joined is a stack of one."""
        tensors = [(piece.expert, place, piece.tensor()) for place, piece in pieces]
        counts = dict(sorted({place: tensor.count for _, place, tensor in tensors}.items()))
        is_stack = tensors[0][0] is not None and len(whole.shape) > 1
        height, size = whole.shape[0] if is_stack else 1, sum(counts.values())
        is_in_lines = all(t.count == counts[place] and t.shape[-1:] == whole.shape[-1:] for _, place, t in tensors)
        if height * size != whole.count or height > MAX_STACK or not (is_in_lines or len(whole.shape) == 1):
            self.found.original |= {tensor.name: tensor for _, _, tensor in tensors}
            self.found.converted[whole.name] = whole
            return
        for number, place, tensor in tensors:
            self.found.original[tensor.name] = tensor
            if (number or 0) < height:
                start = (number or 0) * size + sum(count for other, count in counts.items() if other < place)
                name = whole.name if number is None else f"{whole.name}[{number}]"
                self.found.converted[tensor.name] = slab(whole, name, start, tensor.shape)
        for number in set(range(height)) - {number or 0 for number, _, _ in tensors}:
            name = f"{whole.name}[{number}]"
            self.found.converted[name] = slab(whole, name, number * size, whole.shape[1:])

    def _judge_the_rest(self, absent: list[tuple[str, Tensor]], targets: set[str]) -> None:
        """Calls an unpaired tensor missing or extra if its like is paired in another layer, and else unknown."""
        found, paired = self.found, {_in_any_layer(name) for name in targets & self.tensors.keys()}
        rest = [name for name in self.tensors if name not in targets and names.kind_of(name) not in FROM_THE_CONFIG]
        rest = [name for name in rest if not name.endswith(".input_scale")]
        strange = [name for name in rest if found.unknown or _in_any_layer(name) not in paired]
        extra = (name for name in rest if not found.unknown and _in_any_layer(name) in paired)
        found.converted |= {name: self.tensors[name] for name in extra}
        for target, tensor in absent:
            if strange and _in_any_layer(target) not in paired:
                found.unknown.append(tensor.name)
            else:
                found.original[tensor.name] = tensor
        # A weight may mean something else beside a tensor that is not understood, such as a scale.
        modules = {name.removesuffix(".scale") + ".weight" for name in strange if name.endswith(".scale")}
        for name in [name for name, tensor in found.converted.items() if tensor.name.partition("[")[0] in modules]:
            del found.converted[name]
            found.original.pop(name, None)
            found.unknown.append(name)
        found.unknown += strange


def _in_any_layer(name: str) -> str:
    return names.LAYER.sub("N", name, count=1)
