"""Reads a Keras model's layers, with their settings and their wiring, under keys that do not depend on their names."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.documents.settings import version_of
from tensorcheck.checkpoints.names.saves import CONFIG
from tensorcheck.errors import LimitError, ReadError
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.lambdas import fingerprint
from tensorcheck.formats.limits import MAX_TOKENIZER_BYTES
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.documents import Documents, Settings
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.words import counted, crc_name

ALWAYS_WEIGHTED = re.compile(r"Dense|\w*Conv\dD\w*|Embedding|LSTM|GRU|BatchNormalization|MultiHeadAttention")
WEIGHTS_OF_A_LAYER = re.compile(r"layers\.(\w+?)(?:_(\d+))?\.")  # whose group has its class and a number
# Keras writes these keys for any object, to say how it was named, built or stored. A dtype is judged by its value.
BOOKKEEPING = re.compile(r"name|trainable|dtype|autocast|activity_regularizer|build_input_shape|batch_(input_)?shape")
# These keys do not change what these classes of Keras predict. Another class may do anything with the same keys.
OF_TRAINING = re.compile(
    r"seed|synchronized|\w*(momentum|initializer|regularizer|constraint|dropout)|unit_forget_bias|unroll|implementation"
    r"|input_length|quantization_config|lora_\w+|module|function_type|output_shape_\w+"
)
KNOWN_CLASSES = re.compile(
    r"(Einsum)?Dense|(Reversible)?Embedding|(Depthwise|Separable)?Conv(LSTM)?\dD(Transpose)?|LocallyConnected\dD|PReLU"
    r"|(GRU|LSTM|SimpleRNN)(Cell)?|RNN|(Batch|Layer|Group)Normalization|(Additive|MultiHead|Group(ed)?Query)?Attention"
    r"|Lambda|RandomCrop"
)
WITHOUT_SETTINGS = re.compile(  # since they act only in training
    r"(Alpha|Gaussian|Spatial)?Dropout(\dD)?|GaussianNoise|ActivityRegularization|AugMix|CutMix|MixUp"
    r"|RandAugment|Random(Brightness|Color\w+|Contrast|ElasticTransform|Erasing|Flip|GaussianBlur|Grayscale|Height|Hue"
    r"|Invert|Perspective|Posterization|Rotation|Saturation|Sharpness|Shear|Translation|Width|Zoom)"
)
KERAS_MODULE = re.compile(r"(tf_|tensorflow\.python\.)?keras(\..+)?")
WIRING = "layers", "input_layers", "output_layers"
MAX_DEPTH = 50


class Layer(NamedTuple):
    """A layer or a model. Its label is its class and its place among those of that class, as in `Dense[0]`."""

    label: str
    kind: str
    name: str
    config: Mapping[str, Any]
    calls: Any = None  # its `inbound_nodes`, in a Functional model
    is_custom: bool = False  # a legacy .h5 file says so only of a class that was registered


def read_graph(checkpoint: Checkpoint, files: ConfigFiles) -> Settings:
    """Describes the model of a .keras archive or folder, and reports the layers that its weights do not fit."""
    config, version = files.json(CONFIG), files.json("metadata.json").get("keras_version")
    files.findings += _layer_findings(config, checkpoint.tensors, checkpoint.path)
    return _graph(config, version, list(_checksums(files, "assets", 0)))


def describe_legacy(checkpoint: Checkpoint, files: ConfigFiles) -> Documents:
    """Describes the model of a legacy .h5 file. `files` is told if its config cannot be used."""
    version = checkpoint.files[0].header.metadata["keras_version"]
    try:
        return Documents(graph=_graph(_legacy_config(checkpoint), version, assets=[]))
    except LimitError as error:
        files.gaps.append(NotChecked(path=checkpoint.path, reason=str(error), blocking=True))
    except ValueError as error:
        files.findings.append(BAD_CONFIG.finding(f"Its model_config {error}", checkpoint.path))
    return Documents(unreadable=frozenset({"config"}))


def _graph(config: Mapping[str, Any], version: Any, assets: list[str]) -> Settings:
    return Settings(dict(_settings("model", config, 0, False)) | {"assets": assets}, "keras", version_of(version))


def _legacy_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return parse_json(checkpoint.files[0].header.metadata["model_config"].encode(errors="replace"))


def legacy_model(checkpoint: Checkpoint) -> Layer:
    return _layer("model", _legacy_config(checkpoint))


def _checksums(files: ConfigFiles, folder: str, depth: int) -> Iterator[str]:
    """Gives a CRC of each file below a folder. Layers that look up words keep their vocabularies there."""
    with suppress(ReadError):  # it is absent
        listing = (files.folder / folder).listing()
        for name in sorted(listing.files):
            yield files.read(f"{folder}/{name}", crc_name, MAX_TOKENIZER_BYTES) or crc_name(b"")
        for name, link in sorted(listing.folders.items()):
            if not link and depth < MAX_DEPTH:
                yield from _checksums(files, f"{folder}/{name}", depth + 1)


def _layer(label: str, stated: Mapping[str, Any]) -> Layer:
    config = stated["config"] if isinstance(stated.get("config"), dict) else {}
    name = str(stated.get("name") or config.get("name"))
    is_custom = ">" in str(stated.get("class_name")) or not KERAS_MODULE.fullmatch(str(stated.get("module", "keras")))
    return Layer(label, _kind(stated), name, config, stated.get("inbound_nodes"), is_custom)


def _kind(stated: Mapping[str, Any]) -> str:
    """Names an object's class. A legacy .h5 file puts a registered one's package first, as in `Custom>Shuffle`."""
    return str(stated.get("class_name")).rpartition(">")[2]


def layers_of(model: Layer) -> list[Layer]:
    """Lists the layers of a Sequential or a Functional model. Any other has none."""
    stated, layers, counts = model.config.get("layers"), [], Counter[str]()
    is_listed = model.kind == "Sequential" or "output_layers" in model.config
    for item in stated if is_listed and isinstance(stated, list) else ():
        if isinstance(item, dict):
            kind = _kind(item)
            layers.append(_layer(f"{model.label}.{kind}[{counts[kind]}]".removeprefix("model."), item))
            counts[kind] += 1
    return layers


def _settings(key: str, value: Any, depth: int, is_training: bool) -> Iterator[tuple[str, Any]]:
    """Flattens a value of a config. A layer or another object gives its class, and then its settings."""
    value = _respelled(value)
    if depth > MAX_DEPTH:
        yield key, value
    elif key.endswith(".code"):
        yield key, fingerprint(value) or value
    elif isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict):
        yield from _of_a_layer(_layer(key, value), depth + 1, is_training)
    elif isinstance(value, dict):
        is_of_a_layer = value.keys() >= {"name", "trainable"}  # and not a user's own dict, of which every key counts
        for name, own in (_without_bookkeeping(value) if is_of_a_layer else value).items():
            yield from _settings(f"{key}.{name}", own, depth + 1, is_training)
    elif isinstance(value, list) and len(value) == 1:  # an axis is in a list or not, by the version
        yield from _settings(key, value[0], depth + 1, is_training)
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        yield key, counted(len(value), "item")
        for place, item in enumerate(value):
            yield from _settings(f"{key}.{place}", item, depth + 1, is_training)
    else:
        yield key, value


def _without_bookkeeping(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives an object's own settings. An operation, which has no `trainable`, takes any dtype as an argument."""
    settings = {name: value for name, value in config.items() if not BOOKKEEPING.fullmatch(name)}
    dtype = config.get("dtype")
    if "trainable" in config or isinstance(dtype, dict):
        dtype = _unless_a_precision(dtype)
    return settings | ({"dtype": dtype} if dtype else {})


def _unless_a_precision(dtype: Any) -> Any:
    """Names a dtype or a policy, unless it is of floats, as `mixed_float16` is. A quantised policy has no name."""
    name = _layer("", dtype).config.get("name") if isinstance(dtype, dict) else dtype
    return None if "float" in str(name) else name


def _respelled(value: Any) -> Any:
    """Gives a function's name, a list for a tuple, and a Lambda's code of Keras 2 in the form of Keras 3."""
    if isinstance(value, dict) and value.get("class_name") == "function":  # a legacy .h5 file has only its name
        return value.get("config")
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        items = value.get("config", value.get("items"))
        value = items.get("value") if isinstance(items, dict) else items
    if isinstance(value, list) and len(value) == 3 and fingerprint(value[0]):
        return {"class_name": "__lambda__", "config": dict(zip(("code", "defaults", "closure"), value, strict=True))}
    return value


def _of_a_layer(layer: Layer, depth: int, is_training: bool) -> Iterator[tuple[str, Any]]:
    """Gives a layer's class and the settings that may change its output. `is_training` if it is always called so."""
    inner = layers_of(layer) if depth <= MAX_DEPTH else []
    yield layer.label, "a model" if inner else layer.kind
    may_leave_out = not (layer.is_custom or is_training)
    if layer.kind == "InputLayer" or (may_leave_out and WITHOUT_SETTINGS.fullmatch(layer.kind)):
        return
    is_known = may_leave_out and KNOWN_CLASSES.fullmatch(layer.kind)
    for name, value in _without_bookkeeping(layer.config).items():
        if layer.kind == "TorchModuleWrapper" and name == "module" and isinstance(value, str):
            from tensorcheck.checkpoints.documents.modules import module_settings  # which imports the unpickler

            yield from module_settings(f"{layer.label}.{name}", value).items()
        elif not (is_known and OF_TRAINING.fullmatch(name)) and not (inner and name in WIRING):
            yield from _settings(f"{layer.label}.{name}", value, depth + 1, is_training)
    if layer.kind == "LeakyReLU":  # whose setting Keras 3 renamed
        yield f"{layer.label}.negative_slope", layer.config.get("negative_slope", layer.config.get("alpha"))
    if inner:
        yield from _of_a_model(layer, inner, depth, is_training)


def _of_a_model(model: Layer, layers: list[Layer], depth: int, is_training: bool) -> Iterator[tuple[str, Any]]:
    """Gives the dtypes to which a model casts its inputs, its layers, and their wiring."""
    dtypes = [_unless_a_precision(own.config.get("dtype")) or "float" for own in layers if own.kind == "InputLayer"]
    yield f"{model.label}.input_dtype", ", ".join(map(str, dtypes)) or "float"
    if model.kind == "Sequential":  # which lists its input or not, by how it was built
        layers = [own for own in layers if own.kind != "InputLayer"]
    by_name, previous = {own.name: own for own in layers}, "the input"
    for own in layers:
        inputs = [previous] if model.kind == "Sequential" else list(_arguments("", own.calls, by_name, depth))
        yield from _of_a_layer(own, depth + 1, is_training or "training=true" in inputs)
        yield f"{own.label}.inputs", ", ".join(inputs)
        previous = own.label
    for key in "input_layers", "output_layers":
        yield f"{model.label}.{key}", ", ".join(_arguments("", model.config.get(key), by_name, depth))


def _arguments(keyword: str, value: Any, layers: Mapping[str, Layer], depth: int) -> Iterator[str]:
    """Spells the arguments of a layer's calls, in the form of Keras 2 or 3. A tensor goes by the layer that made it."""
    value = _respelled(value)
    if depth > MAX_DEPTH:
        yield keyword + json.dumps(value)
    elif isinstance(value, list) and len(value) >= 3 and isinstance(value[0], str) and value[0] in layers:
        name, call, output, *keywords = value
        maker = layers[name]
        is_called_again = isinstance(maker.calls, list) and len(maker.calls) > 1
        yield (
            keyword
            + maker.label
            + (f" call {call}" if is_called_again else "")
            + (f" output {output}" if output else "")
        )
        yield from _arguments("", keywords, layers, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _arguments(keyword, item, layers, depth + 1)
    elif (
        isinstance(value, dict)
        and value.get("class_name") == "__keras_tensor__"
        and isinstance(value.get("config"), dict)
    ):
        yield from _arguments(keyword, value["config"].get("keras_history"), layers, depth + 1)
    elif isinstance(value, dict) and value.keys() == {"args", "kwargs"}:
        yield from _arguments(keyword, [value["args"], value["kwargs"]], layers, depth + 1)
    elif isinstance(value, dict):
        for name in sorted(value):
            yield from _arguments(f"{keyword}{name}=", value[name], layers, depth + 1)
    elif not keyword or (value is not None and value is not False):  # a model that was loaded spells out such defaults
        yield keyword + json.dumps(value)


def _layer_findings(config: Mapping[str, Any], names: Collection[str], path: str | None) -> Iterator[Finding]:
    """Reports each class of layer of which the config and the weights have different numbers."""
    groups = {found.groups() for name in names if (found := WEIGHTS_OF_A_LAYER.match(name))}
    if not groups or config["class_name"] not in ("Sequential", "Functional"):
        return
    stored = Counter(kind.replace("_", "") for kind, _ in groups)
    layers = layers_of(_layer("model", config))
    nested = {name for layer in layers for name in _names_within(list(layer.config.values()))}
    shared = {layer.kind for layer in layers if layer.name in nested}  # whose weights may be stored with the inner one
    for kind, count in Counter(layer.kind for layer in layers).items():
        if ALWAYS_WEIGHTED.fullmatch(kind) and kind not in shared and stored[kind.lower()] != count:
            problem = f"config.json has {counted(count, f'{kind} layer')}, but the weights have {stored[kind.lower()]}"
            yield CONFIG_MISMATCH.finding(problem, path)


def _names_within(values: list[Any]) -> Iterator[str]:
    """Gives the name of every object among the values, however deep it lies."""
    while values:
        value = values.pop()
        if isinstance(value, dict):
            yield str(value.get("name"))
            values += value.values()
        elif isinstance(value, list):
            values += value
