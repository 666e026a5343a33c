"""Reads what lies beside a model's weights, or the metadata of a GGUF file, into one description of the model."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents.files import (
    FOLDER_OF_A_MODULE,
    GENERATION_CONFIG,
    MERGES,
    MODULES,
    OTHER_JSON,
    SCHEDULER_CONFIG,
    SENTENCE_CONFIG,
    ConfigFiles,
)
from tensorcheck.checkpoints.documents.settings import settings_of
from tensorcheck.checkpoints.documents.tokenizers import OF_A_TOKENIZER, VOCABULARIES, read_tokenizer
from tensorcheck.checkpoints.names import saves
from tensorcheck.errors import LimitError, ReadError
from tensorcheck.formats.registry import ONNX, PADDLE, SNIFF_BYTES
from tensorcheck.patterns import regex
from tensorcheck.records import NotChecked, Role, Scope
from tensorcheck.records.documents import Documents, TokenId
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.storage.location import Location

ROLES = "eos", "bos", "pad", "decoder_start"
TEXT_MODELS = "text_config", "llm_config", "language_config", "decoder"  # the keys of their nested configs
GENERATES = regex(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|EncoderDecoderModel|MTModel)\Z")
DENOISERS, TEXT_ENCODER = ("unet", "transformer"), "text_encoder"
COMPONENTS = *DENOISERS, TEXT_ENCODER, "vae", "image_encoder", "controlnet", "prior"
REFERENCES = "ref", "reference"  # the subfolders in which TRL saves an adapter as it was before training
FEEDERS = "vae", TEXT_ENCODER, f"{TEXT_ENCODER}_2", f"{TEXT_ENCODER}_3"


def with_documents(checkpoint: Checkpoint) -> Checkpoint:
    """Adds a checkpoint's documents to it, and what is wrong with them."""
    group = checkpoint.group
    if not group or not checkpoint.files or not checkpoint.is_whole or group.role not in Scope.MODELS.value:
        return checkpoint
    if checkpoint.is_gguf:
        return _with_its_metadata(checkpoint)
    files = ConfigFiles(group.folder)
    if is_legacy_keras(checkpoint):
        from tensorcheck.checkpoints.documents.keras import describe_legacy

        return _described(checkpoint, describe_legacy(checkpoint, files), files)
    stem = group.stem
    if saves.DESCRIBED_AS_AN_ADAPTER.fullmatch(stem):
        config, adapter_config = {}, files.json(saves.ADAPTER_CONFIG)
    elif saves.DESCRIBED_BY_CONFIG.fullmatch(stem):
        config, adapter_config = files.json(saves.CONFIG), {}
    else:
        return checkpoint
    if is_of_keras(config):
        from tensorcheck.checkpoints.documents.keras import read_graph

        return _described(checkpoint, replace(_describe(files, {}), graph=read_graph(checkpoint, files)), files)
    documents = Documents()
    if not config and _is_a_keras_save(checkpoint, group.folder) and not files.has(saves.CONFIG):
        files.findings.append(BAD_CONFIG.finding(f"It has no {saves.CONFIG}, which Keras needs", checkpoint.path))
    names = _names_in(group.folder)
    has_documents = names is None or any(name.endswith((".json", ".jinja", *VOCABULARIES)) for name in names)
    if config or adapter_config or has_documents or FOLDER_OF_A_MODULE.fullmatch(group.folder.own_name):
        is_declared = bool(checkpoint.quantised.weights) and any(map(files.has, saves.QUANTISATION))
        documents = replace(_describe(files, config), declares_quantisation=is_declared)
    if adapter_config:
        documents = _of_an_adapter(documents, adapter_config, group.folder)
    if names and not group.was_named and (has_documents or stem == "adapter_model"):
        from tensorcheck.checkpoints.documents.absent import absent_files  # which bare weights do without

        files.findings += list(absent_files(checkpoint, files, names))
    if not files.unusable.isdisjoint((saves.CONFIG, saves.ADAPTER_CONFIG)):
        documents = replace(documents, unreadable=documents.unreadable | {"config"})
    if config and checkpoint.files[0].format in (ONNX, PADDLE):
        reason = f"whether it fits {saves.CONFIG}: an exported graph has names of its own"
        files.gaps.append(NotChecked(path=checkpoint.path, reason=reason, blocking=False))
        documents = replace(documents, config={}, components={})
    return _described(checkpoint, documents, files)


def _described(checkpoint: Checkpoint, documents: Documents, files: ConfigFiles) -> Checkpoint:
    findings = (*checkpoint.findings, *(files.findings if checkpoint.role is Role.WEIGHTS else ()))
    return checkpoint.but(documents=documents, findings=findings, not_checked=(*checkpoint.not_checked, *files.gaps))


def is_of_keras(config: Mapping[str, Any]) -> bool:
    return config.keys() >= {"module", "class_name", "config"}


def is_legacy_keras(checkpoint: Checkpoint) -> bool:
    """Whether it is an .h5 file that holds its model's config."""
    return len(checkpoint.files) == 1 and checkpoint.files[0].header.metadata.keys() >= {
        "keras_version",
        "model_config",
    }


def check_pipeline_folder(folder: Location, names: Collection[str]) -> ConfigFiles:
    """Checks a folder of a pipeline that has no weights: its top, a tokenizer or a scheduler."""
    from tensorcheck.checkpoints.documents.absent import absent_vocabulary

    files = ConfigFiles(folder)
    files.json(saves.PIPELINE_INDEX)
    read_tokenizer(files)
    files.check_the_rest()
    files.findings += list(absent_vocabulary(files, names))
    return files


def _with_its_metadata(checkpoint: Checkpoint) -> Checkpoint:
    """Describes a GGUF model, whose first file has the metadata."""
    from tensorcheck.checkpoints.documents import gguf

    first = checkpoint.files[0]
    try:
        return checkpoint.but(documents=gguf.describe(first, checkpoint.tensors))
    except LimitError as error:
        gap = NotChecked(path=first.path, reason=str(error), blocking=True)
        return checkpoint.but(not_checked=(*checkpoint.not_checked, gap))


def _describe(files: ConfigFiles, config: dict[str, Any]) -> Documents:
    """Describes a model by its config and the files beside it.

    In a pipeline, a text encoder's tokenizer and a denoiser's scheduler have folders of their own, and what is wrong
    with those is found when they are checked in their turn.
    """
    from tensorcheck.checkpoints.documents.usage import preprocessor_of, usage_of  # bare weights do without

    name, pipeline = files.folder.own_name, ConfigFiles(files.folder.parent)
    is_a_component = name.startswith(COMPONENTS) and pipeline.has(saves.PIPELINE_INDEX)
    if is_a_component and (problem := _of_another_library(config, pipeline.json(saves.PIPELINE_INDEX).get(name))):
        files.findings.append(BAD_CONFIG.finding(problem, files.path(saves.CONFIG)))
    own_files, settings, components = files, config, {}
    if is_a_component and name.startswith(TEXT_ENCODER):
        own_files = ConfigFiles(pipeline.folder / name.replace(TEXT_ENCODER, "tokenizer"))
    elif is_a_component and name.startswith(DENOISERS) and config:
        settings = config | {"scheduler": pipeline.json(f"scheduler/{SCHEDULER_CONFIG}")}
        components = {other: own for other in FEEDERS if (own := pipeline.json(f"{other}/{saves.CONFIG}"))}

    own_files.look_for([*OF_A_TOKENIZER, *OTHER_JSON, MERGES, MODULES, SENTENCE_CONFIG])
    generation, tokenizer = files.json(GENERATION_CONFIG), read_tokenizer(own_files, str(config.get("model_type", "")))
    sections = [(GENERATION_CONFIG, "", generation), (saves.CONFIG, "", config)]
    sections += ((saves.CONFIG, f"{key}.", config[key]) for key in TEXT_MODELS if isinstance(config.get(key), dict))
    ids = [own for name, path, section in sections for own in _token_ids(files.path(name), path, section)]
    preprocessor = preprocessor_of(files)
    files.check_the_rest()
    classes = config["architectures"] if isinstance(config.get("architectures"), list) else []
    return replace(
        tokenizer,
        config=config,
        settings=settings_of(settings),
        generates_text=bool(generation) or any(GENERATES.search(str(name)) for name in classes),
        token_ids=ids,
        stops=_stops(ids) if any("eos_token_id" in section for _, _, section in sections) else None,
        components=components,
        preprocessor=preprocessor,
        usage=usage_of(files, config, generation, preprocessor),
    )


def _of_another_library(config: Mapping[str, Any], component: Any) -> str | None:
    """Holds a component's config to the library and the class that the pipeline's index gives it."""
    match component, "model_type" in config, "_class_name" in config:
        case (["transformers" as library, kind], False, True) | (["diffusers" as library, kind], True, False):
            return f"{saves.PIPELINE_INDEX} names {kind} of {library}, but {saves.CONFIG} is of the other library"
    return None


def _of_an_adapter(documents: Documents, config: Mapping[str, Any], folder: Location) -> Documents:
    """Adds an adapter's config. PEFT keeps its lists of modules as sets, and writes them in any order."""
    from tensorcheck.checkpoints.documents.usage import OF_ADAPTERS

    others = {key: value for key, value in config.items() if key not in (*OF_ADAPTERS, "inference_mode")}
    others = {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in others.items()}
    return replace(
        documents,
        adapter_config=config,
        settings=settings_of(others, "peft")._replace(library="peft"),
        usage={**documents.usage, **{key: config.get(key) or False for key in OF_ADAPTERS}},
        is_a_reference_adapter=folder.own_name in REFERENCES and ConfigFiles(folder.parent).has(saves.ADAPTER_CONFIG),
    )


def _token_ids(path: str, section_path: str, section: Mapping[str, Any]) -> Iterator[TokenId]:
    for role in ROLES:
        stated = section.get(key := f"{role}_token_id")
        for number in stated if isinstance(stated, list) else [stated]:
            if isinstance(number, int | float) and 0 <= number < 2**63:
                yield TokenId(path, section_path + key, role, int(number))


def _stops(ids: list[TokenId]) -> frozenset[int]:
    """Gives the stop tokens of the first config that names any, which is the one that generation follows."""
    stops = [own for own in ids if own.role == "eos"]
    return frozenset(own.number for own in stops if (own.path, own.key) == (stops[0].path, stops[0].key))


def _is_a_keras_save(checkpoint: Checkpoint, folder: Location) -> bool:
    """Whether it is a .keras archive, or the folder that Keras writes in place of one."""
    has_its_weights = checkpoint.files[0].path.endswith("model.weights.h5")
    is_unzipped = has_its_weights and b'"keras_version"' in (folder / "metadata.json").start(SNIFF_BYTES)
    return is_unzipped or folder.path.endswith(".keras")


def _names_in(folder: Location) -> Collection[str] | None:
    """Lists a folder, if that can be done. One listing spares two dozen calls in each folder of bare weights."""
    try:
        return os.listdir(folder.path or os.curdir) if folder.is_local else folder.listing().files
    except (OSError, ReadError):
        return None
