"""Ollama's store, in which `manifests/HOST/OWNER/MODEL/TAG` names the files of a model in `blobs/` by their hashes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import msgspec

from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names.saves import OLLAMA_BLOBS, OLLAMA_MANIFESTS
from tensorcheck.checkpoints.walk import Folder, walk
from tensorcheck.errors import ReadError
from tensorcheck.formats.limits import MAX_CONFIG_BYTES
from tensorcheck.formats.registry import SNIFF_BYTES
from tensorcheck.paths import absolute, slashed
from tensorcheck.records import Finding, NotChecked
from tensorcheck.rules.shards import MISSING_SHARD
from tensorcheck.rules.structure import BAD_HEADER, TRAILING_BYTES, TRUNCATED
from tensorcheck.storage.location import Location
from tensorcheck.words import counted

HOST, OWNER, TAG = "registry.ollama.ai", "library", "latest"  # which a name may leave out
MEDIA_TYPE = "application/vnd.ollama.image."
PARTS = {"model": "", "tensor": "", "projector": "projector", "adapter": "adapter", "draft": "draft"}  # with weights
MODEL_DEPTH = 3  # of a folder of tags, below that of all manifests
DAMAGE = msgspec.DecodeError, ValueError, RecursionError
ADVICE = "Fetch it again with `ollama pull`."


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256[:-][0-9a-f]{64}\Z")]
    size: int

    @property
    def kind(self) -> str:
        return self.media_type.removeprefix(MEDIA_TYPE) if self.media_type.startswith(MEDIA_TYPE) else "config"

    @property
    def blob(self) -> str:
        return self.digest.replace(":", "-")


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None
    config: _Layer | None = None


def is_manifest(file: Location) -> bool:
    """Whether a file that lies where manifests do is one. Under Ollama's own host, a damaged one counts too."""
    return not file.name.startswith(".") and (_steps(file)[0] == HOST or b"vnd.ollama" in file.start(SNIFF_BYTES))


def manifest_of(store: Location, name: str) -> Location:
    """Gives the manifest of a model that is named as Ollama lists it, such as `llama3:8b`."""
    way, _, tag = name.rpartition(":")
    steps = way.split("/")
    return store / "/".join([OLLAMA_MANIFESTS, *[HOST, OWNER][: max(MODEL_DEPTH - len(steps), 0)], *steps, tag])


def models_of(manifest: Location, was_named: bool = False) -> list[FileGroup]:
    """Gives a model, and any projector or adapter that it has. They go by its name and tag, as `STORE/llama3:8b`."""
    host, owner, model, tag = _steps(manifest)
    store = _store_of(manifest)
    steps = [host, owner] if host != HOST else [owner] if owner != OWNER else []
    location = store / "/".join([*steps, f"{model}:{tag}"])
    try:
        layers = _layers(manifest)
    except ReadError as error:
        return [FileGroup(location, not_checked=(NotChecked(path=manifest.path, reason=str(error), blocking=True),))]
    except DAMAGE as error:
        finding = BAD_HEADER.finding(f"The manifest is damaged: {error}", manifest.path, advice=ADVICE)
        return [FileGroup(location, findings=(finding,))]
    parts: dict[str, list[Location]] = {"": []}
    findings = list[Finding]()
    for layer in layers:
        blob = store / OLLAMA_BLOBS / layer.blob
        findings += _faults_of(layer, blob, location.path)
        if layer.kind in PARTS and blob.exists():
            parts.setdefault(PARTS[layer.kind], []).append(blob)
    gap = NotChecked(path=location.path, reason="its manifest names no weights, as a cloud model's", blocking=was_named)
    gaps = () if any(layer.kind in PARTS for layer in layers) else (gap,)
    first = FileGroup(location, tuple(parts.pop("")), findings=tuple(findings), not_checked=gaps)
    others = (FileGroup(location / part, tuple(files)) for part, files in parts.items())
    return [replace(group, is_in_a_store=True) for group in (first, *others)]


def blobs_in_use(store: Location) -> set[str]:
    """Names the blobs that a manifest names, and which are read under its name."""
    names = set[str]()
    folders = (folder for folder in walk(store / OLLAMA_MANIFESTS, set()) if isinstance(folder, Folder))
    files = (folder.location / name for folder in folders if folder.depth == MODEL_DEPTH for name in folder.names)
    for manifest in filter(is_manifest, files):
        with suppress(ReadError, *DAMAGE):
            names.update(layer.blob for layer in _layers(manifest) if layer.kind in PARTS)
    return names


def _layers(manifest: Location) -> list[_Layer]:
    parsed = msgspec.json.decode(manifest.read(MAX_CONFIG_BYTES, "bytes in a manifest"), type=_Manifest)
    return list({layer.blob: layer for layer in (*(parsed.layers or ()), parsed.config) if layer}.values())


def _faults_of(layer: _Layer, blob: Location, model: str) -> Iterator[Finding]:
    if not blob.exists():
        yield MISSING_SHARD.finding(f"The blob of its {layer.kind} is missing: {layer.blob}", model, advice=ADVICE)
        return
    with suppress(ReadError):  # which reading it will report
        if (size := blob.size()) != layer.size:
            problem = f"The blob of its {layer.kind} has {counted(size, 'byte')}, and the manifest gives {layer.size:,}"
            yield (TRUNCATED if size < layer.size else TRAILING_BYTES).finding(problem, blob.path, advice=ADVICE)


def _steps(manifest: Location) -> list[str]:
    return slashed(os.path.normpath(absolute(manifest.path))).split("/")[-4:]


def _store_of(manifest: Location) -> Location:
    """Gives the folder five levels up, spelled as the manifest's path spells it if that reaches so far."""
    top = manifest.parent.parent.parent.parent
    return top.parent if top.name == OLLAMA_MANIFESTS else manifest.at(os.path.normpath(manifest.path + "/.." * 5))
