"""Names a Keras model's weights by their places in it, since Keras numbers each new layer anew."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents.keras import KNOWN_CLASSES, WEIGHTS_OF_A_LAYER, Layer, layers_of, legacy_model
from tensorcheck.errors import LimitError
from tensorcheck.words import natural

# Keras 3's format numbers a layer's variables, which its own layers make in this order.
VARIABLES = (
    *("kernel", "depthwise_kernel", "pointwise_kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "count"),
)
OTHER_CLASSES = "Bidirectional", "TimeDistributed", "Normalization"
SUBLAYER = re.compile(r"forward|backward|query|key|value|output")  # as both formats have it in a part of a name
NUMBERED = re.compile(r"((?:layers\.\w+\.)+)((?:\w+\.)*)vars\.(\d+)")  # the layers, a sublayer, and the variable

Place = tuple[str, str, int]  # a layer as in `sequential[0].dense[1]`, its sublayer, and the number of the variable


def names_by_place(checkpoint: Checkpoint) -> dict[tuple[str, int], str]:
    """Gives the names in a legacy .h5 file by their places, as another such file has them."""
    names, counts = {}, Counter[str]()
    for name, layer, rest in _in_their_layers(checkpoint):
        place = ".".join([layer.label, *rest])
        names[place, counts[place]] = name
        counts[place] += 1
    return names


def numbered_names(legacy: Checkpoint, names: Collection[str]) -> dict[str, str]:
    """Maps the names in a legacy .h5 file to those `names` of Keras 3's format that are sure to mean the same."""
    candidates = defaultdict[Place, list[str]](list)
    for name in names:
        if found := NUMBERED.fullmatch(name):
            groups = WEIGHTS_OF_A_LAYER.findall(found[1])
            layers = (f"{kind.replace('_', '')}[{number or 0}]" for kind, number in groups)
            candidates[".".join(layers), _sublayer(found[2]), int(found[3])].append(name)
    return {name: candidates[place][0] for place, name in _numbered(legacy) if len(candidates[place]) == 1}


def _numbered(legacy: Checkpoint) -> Iterator[tuple[Place, str]]:
    """Gives the place of each weight whose number is known: it is alone, or in one of Keras's own layers."""
    groups = defaultdict[tuple[str, str, str], list[tuple[str, str]]](list)
    for name, layer, rest in _in_their_layers(legacy):
        *way, variable = rest or [""]
        groups[layer.label, layer.kind, _sublayer(".".join(way))].append((variable, name))
    for (label, kind, sublayer), weights in groups.items():
        names = dict(weights)
        ordered = [names[variable] for variable in VARIABLES if variable in names]
        if len(weights) == 1:
            ordered = list(names.values())
        elif len(ordered) != len(weights) or not (KNOWN_CLASSES.fullmatch(kind) or kind in OTHER_CLASSES):
            continue
        yield from (((label.replace("_", "").lower(), sublayer, number), name) for number, name in enumerate(ordered))


def _sublayer(way: str) -> str:
    return ".".join(SUBLAYER.findall(way))


def _in_their_layers(checkpoint: Checkpoint) -> Iterator[tuple[str, Layer, list[str]]]:
    """Gives each name in a legacy .h5 file with its innermost layer, and the parts that follow that layer's name."""
    try:
        model = legacy_model(checkpoint)
    except (KeyError, ValueError, LimitError):
        return
    inner: dict[str, dict[str, Layer]] = {}  # by a model's label, and then by their names
    for name in sorted(checkpoint.tensors, key=natural):
        layer, rest = model, list[str]()
        for part in name.removesuffix(":0").split("."):
            if layer.label not in inner:
                inner[layer.label] = {own.name: own for own in layers_of(layer)}
            if part == layer.name or part in inner[layer.label]:
                layer, rest = inner[layer.label].get(part, layer), []
            else:
                rest.append(re.sub(r"_\d+\Z", "", part))
        yield name, layer, rest
