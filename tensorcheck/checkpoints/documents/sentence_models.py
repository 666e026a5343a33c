"""The modules of a sentence-transformers model: the settings that they state, and the files that they lack."""

import posixpath
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tensorcheck.checkpoints.documents.files import (
    FOLDER_OF_A_MODULE,
    MODULES,
    SENTENCE_CONFIG,
    TRANSFORMER_CONFIG,
    ConfigFiles,
)
from tensorcheck.checkpoints.names.saves import ADAPTER_CONFIG, CONFIG
from tensorcheck.formats.base import leads_out
from tensorcheck.formats.documents import parse_json
from tensorcheck.records import Finding
from tensorcheck.rules.documents import BAD_CONFIG

MAX_MODULES = 100
USUAL_POOLING = f"1_Pooling/{CONFIG}"
UNLISTED = "Without it, sentence-transformers fails, or drops the modules and pools by the mean. Fetch it again."
ROUTERS, ROUTER_CONFIG = ("Router", "Asym"), "router_config.json"
WEIGHTS = "model.safetensors", "pytorch_model.bin"
ANY_WEIGHTS = (
    *WEIGHTS,
    *(f"{name}.index.json" for name in WEIGHTS),
    *("adapter_model.safetensors", "adapter_model.bin", "onnx", "model.onnx", "openvino", "openvino_model.xml"),
)
NEEDS: dict[str, list[Sequence[str]]] = {  # one file of each
    "Pooling": [[CONFIG]],
    **{kind: [[CONFIG], WEIGHTS] for kind in ("Dense", "LayerNorm", "WeightedLayerPooling")},
    **{kind: [WEIGHTS] for kind in ("CNN", "LSTM", "WordEmbeddings")},
    "StaticEmbedding": [WEIGHTS, ["tokenizer.json"]],
    "Transformer": [[CONFIG, ADAPTER_CONFIG], ANY_WEIGHTS],
    **{kind: [[ROUTER_CONFIG, CONFIG]] for kind in ROUTERS},
}
POOLINGS = {  # by their older flags, in the order in which their results are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Module(NamedTuple):
    kind: str
    folder: str  # within the model's, and empty if it is that one
    listed_in: str

    def file(self, name: str) -> str:
        return posixpath.join(self.folder, name)


def settings_of_modules(files: ConfigFiles) -> Iterator[tuple[str, Any]]:
    """Gives the settings of the model that a folder of weights is part of, and reports the files that it lacks.

    Several modules may have weights. The first of them answers for the model, so that a fault is reported once.
    """
    top, own = _top_of(files)
    modules = list(islice(_modules_in(top), MAX_MODULES))
    folders = "", *(module.folder for module in modules)
    if own and next((folder for folder in folders if _has_any(top, folder, ANY_WEIGHTS)), own) != own:
        return
    top.findings += _absent_files(top, modules, has_weights_at_the_top=not own)
    if modules:
        yield from _settings(top, modules, own)
    if own:
        files.findings += top.findings
        files.gaps += top.gaps


def _top_of(files: ConfigFiles) -> tuple[ConfigFiles, str]:
    """Gives the whole model's files, and the way from them to these. A module is at most two folders down."""
    top, way = files, list[str]()
    while len(way) < 2 and FOLDER_OF_A_MODULE.fullmatch(top.folder.own_name) and not top.has(MODULES):
        way.insert(0, top.folder.own_name)
        top = ConfigFiles(top.folder.parent)
    return top, "/".join(way)


def _modules_in(top: ConfigFiles) -> Iterator[Module]:
    """Gives them in their order, each Router before its routes."""
    for module in _listed(top.read(MODULES, _parse_modules) or (), "", MODULES):
        yield module
        if module.kind in ROUTERS:
            index = module.file(ROUTER_CONFIG if top.has(module.file(ROUTER_CONFIG)) else CONFIG)
            routes = top.json(index).get("types")
            yield from _listed(routes.items() if isinstance(routes, dict) else (), module.folder, index)


def _parse_modules(data: bytes | bytearray) -> list[tuple[str, Any]]:
    stated = parse_json(b'{"modules": %b}' % bytes(data).removeprefix(BOM_UTF8))["modules"]
    modules = stated if isinstance(stated, list) else []
    return [(str(own.get("path")), own.get("type")) for own in modules if isinstance(own, dict)]


def _listed(stated: Iterable[tuple[str, Any]], within: str, index: str) -> Iterator[Module]:
    """Gives the modules for these paths and classes. Another program's file of the same name gives none."""
    for path, kind in islice(stated, MAX_MODULES):
        if str(kind).startswith("sentence_transformers.") and not leads_out(f"{path or '.'}/{CONFIG}"):
            folder = posixpath.normpath(posixpath.join(within, path))
            yield Module(kind.rpartition(".")[2], "" if folder == "." else folder, index)


def _has_any(top: ConfigFiles, folder: str, names: Sequence[str]) -> bool:
    return any(top.has(posixpath.join(folder, name)) for name in names)


def _absent_files(top: ConfigFiles, modules: list[Module], has_weights_at_the_top: bool) -> Iterator[Finding]:
    """Finds what the modules lack. Without a list of them, the loader takes the folder for one of transformers."""
    is_unlisted = not modules and top.has(SENTENCE_CONFIG) and not top.has(MODULES)
    if is_unlisted and (top.has(USUAL_POOLING) or not _has_any(top, "", (CONFIG, ADAPTER_CONFIG))):
        yield BAD_CONFIG.finding(f"It has a {SENTENCE_CONFIG}, and no {MODULES}", top.folder.path, advice=UNLISTED)
    for module in modules:
        if module.kind == "Transformer" and not module.folder and has_weights_at_the_top:
            continue  # It is checked as any model of transformers is.
        if lacking := [names[0] for names in NEEDS.get(module.kind, ()) if not _has_any(top, module.folder, names)]:
            problem = f"{module.listed_in} lists {module.folder or f'a {module.kind}'}, which lacks {lacking[0]}"
            yield BAD_CONFIG.finding(problem, top.path(module.listed_in))


def _settings(top: ConfigFiles, modules: list[Module], own: str) -> Iterator[tuple[str, Any]]:
    """Gives them from each module's own config, which is how one that is cut short is found."""
    for module in modules:
        config = top.json(module.file(TRANSFORMER_CONFIG if module.kind == "Transformer" else CONFIG))
        yield f"{module.folder}.pooling_mode", _pooling_mode(config)
        yield f"{module.folder}.activation_function", config.get("activation_function")
    yield "modules", [module.kind for module in modules]
    settings = top.json(posixpath.join(own, TRANSFORMER_CONFIG)) | top.json(SENTENCE_CONFIG)
    yield from ((key, settings.get(key)) for key in ("max_seq_length", "do_lower_case"))
    yield "similarity_fn_name", settings.get("similarity_fn_name") or "cosine"
    yield "default_prompt_name", settings.get("default_prompt_name") or False
    prompts = settings["prompts"] if isinstance(settings.get("prompts"), dict) else {}
    yield "prompts", {name: text for name, text in prompts.items() if text}


def _pooling_mode(config: Mapping[str, Any]) -> Any:
    """Gives the one mode, or a list of several."""
    modes = config.get("pooling_mode") or [
        mode for flag, mode in POOLINGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    return modes[0] if isinstance(modes, list) and len(modes) == 1 else modes or None
