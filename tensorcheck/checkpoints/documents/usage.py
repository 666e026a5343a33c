"""The settings outside a config that change a model's answers: its preprocessing, pooling, labels and first tokens."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from tensorcheck.checkpoints.documents.files import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, ConfigFiles
from tensorcheck.checkpoints.names.saves import ADAPTER_CONFIG, CONFIG
from tensorcheck.formats.base import leads_out
from tensorcheck.formats.documents import parse_json
from tensorcheck.patterns import regex
from tensorcheck.rules.documents import BAD_CONFIG

MODULES, MAX_MODULES = "modules.json", 100  # of sentence-transformers
ROUTER, FIRST_OF_A_ROUTE = "router_config.json", regex(r".+_0_[A-Z]\w+")
WEIGHTS = "model.safetensors", "pytorch_model.bin"
OTHER_WEIGHTS = *(f"{name}.index.json" for name in WEIGHTS), "adapter_model.safetensors", "onnx", "openvino"
NEEDS: dict[str, list[Sequence[str]]] = {  # one file of each
    "Pooling": [[CONFIG]],
    "Dense": [[CONFIG], WEIGHTS],
    "StaticEmbedding": [WEIGHTS],
    "Transformer": [[CONFIG, ADAPTER_CONFIG], WEIGHTS + OTHER_WEIGHTS],
}
POOLINGS = {  # by their older flags, in the order in which their results are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
FIRST_TOKENS = "decoder_start_token_id", "forced_bos_token_id"
OF_PREPROCESSORS = (
    *("do_resize", "do_rescale", "do_normalize", "rescale_factor", "image_mean", "image_std", "size", "crop_size"),
    *("sampling_rate", "feature_size", "hop_length", "n_fft"),
)
OF_ADAPTERS = (  # each of which is off if it is not stated
    *("peft_type", "r", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("layer_replication", "alora_invocation_tokens"),
)


def preprocessor_of(files: ConfigFiles) -> dict[str, Any]:
    """Gives the preprocessor's settings. Version 5 of transformers nests them in the processor's file."""
    processor = files.json(PROCESSOR_CONFIG)
    parts = processor.get("image_processor"), processor.get("feature_extractor"), files.json(PREPROCESSOR_CONFIG)
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def usage_of(
    files: ConfigFiles, config: Mapping[str, Any], generation: Mapping[str, Any], preprocessor: Mapping[str, Any]
) -> dict[str, Any]:
    """Gives each of those settings that is stated, in one spelling."""
    usage = {key: generation.get(key, config.get(key)) for key in FIRST_TOKENS}
    usage |= {f"preprocessor.{key}": _sides_of(preprocessor.get(key)) for key in OF_PREPROCESSORS}
    if usage["preprocessor.do_rescale"] is None and "image_mean" in preprocessor:  # older files leave it out
        usage["preprocessor.do_rescale"] = True
    if isinstance(labels := config.get("id2label"), dict):
        usage |= {f"the id of the label {label}": number for number, label in sorted(labels.items())}
    usage |= _of_sentence_transformers(files)
    return {key: value for key, value in usage.items() if value is not None}


def _sides_of(size: Any) -> Any:
    """Gives a square picture's size as one number, as older files do. Newer ones name its sides."""
    if not isinstance(size, dict):
        return size
    sides = sorted({side for side in size.values() if isinstance(side, int)})
    return sides[0] if len(sides) == 1 else None if "longest_edge" in size else size


def _of_sentence_transformers(files: ConfigFiles) -> Iterator[tuple[str, Any]]:
    """Gives the settings of its modules, and reports the files that they lack."""
    index, top, modules = MODULES, files, files.read(MODULES, _parse_modules)
    if not modules and FIRST_OF_A_ROUTE.fullmatch(files.folder.own_name):  # a Router has no weights beside its config
        index, top = ROUTER, ConfigFiles(files.folder.parent)
        routes = top.json(ROUTER).get("types")
        modules = _modules(routes.items() if isinstance(routes, dict) else ())
    for kind, folder in modules or ():
        for names in NEEDS.get(kind, ()) if folder else ():
            if not any(top.has(f"{folder}/{name}") for name in names):
                problem = f"{index} lists {folder}, which lacks {names[0]}"
                files.findings.append(BAD_CONFIG.finding(problem, top.path(index)))
                break
        config = top.json(f"{folder}/{CONFIG}") if kind in ("Pooling", "Dense") else {}
        yield f"{folder}.pooling_mode", _pooling_mode(config)
        yield f"{folder}.activation_function", config.get("activation_function")
    if top is not files:
        files.findings += top.findings
        files.gaps += top.gaps
    if not modules:
        return
    yield "modules", [kind for kind, _ in modules]
    settings = files.json("sentence_bert_config.json") | top.json("config_sentence_transformers.json")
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


def _parse_modules(data: bytes | bytearray) -> list[tuple[str, str]]:
    stated = parse_json(b'{"modules": %b}' % bytes(data).removeprefix(BOM_UTF8))["modules"]
    modules = stated if isinstance(stated, list) else []
    return _modules((str(own.get("path")), own.get("type")) for own in modules if isinstance(own, dict))


def _modules(stated: Iterable[tuple[str, Any]]) -> list[tuple[str, str]]:
    """Gives the class and the folder of each. Another program's file of the same name gives none."""
    return [
        (kind.rpartition(".")[2], folder)
        for folder, kind in islice(stated, MAX_MODULES)
        if str(kind).startswith("sentence_transformers.") and not leads_out(f"{folder or '.'}/{CONFIG}")
    ]
