"""Describes how a tokenizer splits a text, in one spelling whichever version of a library saved it."""

import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensorcheck.formats.tokenizers import Vocabulary
from tensorcheck.records.documents import Splitting, Tokenizer

# The keys of tokenizer_config.json that change a text's ids: for any class, and for some.
COMMON_OPTIONS = "add_bos_token", "add_eos_token", "split_special_tokens", "fix_mistral_regex"
OTHER_OPTIONS = "do_lower_case", "strip_accents", "keep_accents", "tokenize_chinese_chars", "add_prefix_space"
GENERIC_CLASSES = "pretrained", "tokenizersbackend"  # which take tokenizer.json as it is
WITH_TYPE_IDS = "bert", "deberta", "debertav2"  # classes that hand a model token_type_ids unasked
MAIN_STEPS, SPACE_MARK = "the main steps", "▁"


class Family(NamedTuple):
    """A class of transformers, which builds its own steps."""

    main_steps: list[str]
    defaults: Mapping[str, bool | None]  # of the options that it heeds
    adds: tuple[bool, bool] | None = None  # a first and a last token, whatever the options say


_WORDPIECE = Family(
    ["BertNormalizer", "BertPreTokenizer"],
    {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True},
    (True, True),
)
_BYTES = Family(["ByteLevel"], {"add_prefix_space": False})
FAMILIES = {
    **dict.fromkeys(("bert", "mpnet"), _WORDPIECE),
    **dict.fromkeys(("gpt2", "gptneox", "qwen2"), _BYTES),
    **dict.fromkeys(("roberta", "whisper"), _BYTES._replace(adds=(True, True))),
    "clip": Family(["ByteLevel"], {}, (True, True)),
    "llama": Family([SPACE_MARK], {"add_prefix_space": True, "legacy": None}),
    "gemma": Family([SPACE_MARK], {}),
    "t5": Family([SPACE_MARK], {}, (False, True)),
    "xlmroberta": Family([SPACE_MARK], {"add_prefix_space": True}, (True, True)),
    "albert": Family(
        [SPACE_MARK], {"add_prefix_space": True, "do_lower_case": True, "keep_accents": False}, (True, True)
    ),
}
ALIASES = dict.fromkeys(("distilbert", "electra", "mobilebert", "convbert", "squeezebert", "layoutlm"), "bert")
ALIASES |= dict.fromkeys(("bart", "led", "longformer"), "roberta") | {"mt5": "t5"}

STEP_DEFAULTS: dict[str, dict[str, Any]] = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"prepend_scheme": "always", "split": True},
}
WITHOUT_EFFECT = "trim_offsets", "str_rep"  # on the ids
MATCHING_FLAGS = "lstrip", "rstrip", "single_word"
MASKS = "[MASK]", "<mask>"  # whose flags a class sets anew

Step = dict[str, Any]


def splitting_of(
    tokenizer: Tokenizer, vocabulary: Vocabulary, config: Mapping[str, Any], special: Mapping[str, str], model_type: str
) -> Splitting:
    """Describes a folder's tokenizer. `config` is its tokenizer_config.json, and `special` its special tokens."""
    steps, traits = vocabulary.steps, dict[str, Any]()
    if "model" in steps:
        # Steps that the library would refuse stay as they are, and so differ from any sound ones.
        with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
            steps, traits = _of_tokenizer_json(steps)
    class_name = _class_name(config, model_type)
    is_generic = class_name in GENERIC_CLASSES
    options = _options(config, class_name, has_steps=bool(traits))
    if inputs := _model_inputs(config, class_name, model_type):
        options["model_input_names"] = inputs
    added_roles = [
        role for role in ("bos", "eos") if options.get(f"add_{role}_token") or traits.get(f"add_{role}_token")
    ]
    for role in added_roles if is_generic else [*added_roles, "cls", "sep", "unk"]:
        if tokenizer.is_exact and f"{role}_token" in special:
            options[f"the id of {role}_token"] = tokenizer.id_of(special[f"{role}_token"])
    is_rebuilt = "backend" in config and not is_generic  # a key that version 5 began to write
    return Splitting(
        steps,
        traits,
        options,
        vocabulary.merges,
        vocabulary.scores,
        is_generic,
        is_rebuilt,
        class_name,
        bool(config),
    )


def _class_name(config: Mapping[str, Any], model_type: str) -> str:
    """Names the class that transformers would take, as in `gptneox`. Llama's models have tokenizers of all kinds."""
    stated = str(config.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")
    if model_type == "qwen2":  # whose published configs name wrong classes, which transformers overrules
        stated = ""
    name = re.sub("[-_]", "", stated or ("" if model_type == "llama" else model_type)).lower()
    return ALIASES.get(name, name)


def _options(config: Mapping[str, Any], class_name: str, has_steps: bool) -> dict[str, Any]:
    """Gives the options that a class heeds, with its defaults for those that the config leaves out."""
    family = FAMILIES.get(class_name)
    heeded = family.defaults if family else {} if class_name in GENERIC_CLASSES else dict.fromkeys(OTHER_OPTIONS)
    options: dict[str, Any] = dict.fromkeys(COMMON_OPTIONS) | {"split_special_tokens": False, **heeded}
    if family and not has_steps:
        options |= {"add_bos_token": False, "add_eos_token": False}
    options |= {key: config[key] for key in options if config.get(key) is not None}
    if family:
        options |= {"tokenizer_class": class_name, MAIN_STEPS: family.main_steps}
    if family and family.adds:
        options["add_bos_token"], options["add_eos_token"] = family.adds
    if family is _WORDPIECE and options["strip_accents"] is None:
        options["strip_accents"] = options["do_lower_case"]
    return {key: value for key, value in options.items() if value is not None}


def _model_inputs(config: Mapping[str, Any], class_name: str, model_type: str) -> list[str]:
    """Names what the tokenizer hands to the model, if that is stated or its class is known."""
    if isinstance(stated := config.get("model_input_names"), list):
        return sorted(map(str, stated))
    is_distilbert = "distilbert" in f"{config.get('tokenizer_class')} {model_type}".lower()  # which has no types
    if class_name in WITH_TYPE_IDS and not is_distilbert:
        return ["attention_mask", "input_ids", "token_type_ids"]
    return ["attention_mask", "input_ids"] if class_name in (*FAMILIES, *GENERIC_CLASSES) else []


def _of_tokenizer_json(stated: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives its steps and its traits, as `Splitting` holds them."""
    normalizers, pre_tokenizers = list(_flattened(stated["normalizer"])), list(_flattened(stated["pre_tokenizer"]))
    model = dict(stated["model"])
    steps = {"model": model.pop("type")} | {f"model.{key}": value or None for key, value in model.items()}
    for name, sequence in ("normalizer", normalizers), ("pre_tokenizer", pre_tokenizers):
        steps[name] = [step["type"] for step in sequence]
        steps |= {f"{name}.{place}.{key}": value for place, step in enumerate(sequence) for key, value in step.items()}
    for token in stated["added_tokens"]:
        flags = [flag for flag in MATCHING_FLAGS if token.get(flag) and token["content"] not in MASKS]
        steps[f"the added token {token['content']}"] = ", ".join(["kept whole", *flags])

    single, pair = _templates(stated["post_processor"])
    both = *normalizers, *pre_tokenizers
    traits = {
        "the ids around a text": single,
        "the ids around a pair of texts": pair,
        "add_bos_token": not single.startswith("$A"),
        "add_eos_token": not re.search(r"\$A(:\d+)?\Z", single),
        "do_lower_case": any(step["type"] == "Lowercase" or step.get("lowercase") for step in normalizers),
        "add_prefix_space": any(map(_adds_a_space, both)),
        MAIN_STEPS: sorted(set(filter(None, map(_main_step, both)))),
        "the normalizer's table": next((step["table"] for step in normalizers if "table" in step), None),
    }
    return steps, traits


def _flattened(step: Step | None) -> Iterator[Step]:
    """Gives each step of a stage of tokenizer.json, with the fields that today's library writes."""
    if step is None:
        return
    if step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or ():
            yield from _flattened(inner)
        return
    step = STEP_DEFAULTS.get(step["type"], {}) | {key: step[key] for key in step if key not in WITHOUT_EFFECT}
    if step["type"] == "Metaspace" and step.pop("add_prefix_space", None) is False:
        step["prepend_scheme"] = "never"
    if step["type"] == "BertNormalizer" and step.get("strip_accents") is None:
        step["strip_accents"] = step.get("lowercase")
    if table := step.pop("precompiled_charsmap", None):
        step["table"] = f"CRC {zlib.crc32(table.encode()):08x}"
    yield step


def _main_step(step: Step) -> str | None:
    """Names a step on which the spelling of the tokens depends."""
    if SPACE_MARK in (step.get("replacement"), step.get("content")):
        return SPACE_MARK
    return step["type"] if step["type"] in ("ByteLevel", "BertNormalizer", "BertPreTokenizer") else None


def _adds_a_space(step: Step) -> bool:
    is_asked = step.get("prepend_scheme", "never") != "never" or step.get("add_prefix_space")
    return bool(is_asked or step["type"] == "Prepend")


def _templates(post_processor: Step | None) -> tuple[str, str]:
    """Spells what is made of one text and of two, such as `101 $A 102 $B:1 102:1`. A type's id follows a colon."""
    single, pair = "$A", "$A $B:1"
    for step in _flattened(post_processor):
        if step["type"] == "TemplateProcessing":
            single, pair = (" ".join(_pieces(step[key], step["special_tokens"])) for key in ("single", "pair"))
        elif step["type"] != "ByteLevel":  # which only trims offsets
            first, separator = step["cls"][1], step["sep"][1]
            single = f"{first} $A {separator}"
            is_of_bert = step["type"] == "BertProcessing"
            pair = f"{single} $B:1 {separator}:1" if is_of_bert else f"{single} {separator} $B {separator}"
    return single, pair


def _pieces(template: list[Step], special_tokens: Mapping[str, Step]) -> Iterator[str]:
    for piece in template:
        ((kind, fields),) = piece.items()
        names = special_tokens[fields["id"]]["ids"] if kind == "SpecialToken" else [f"${fields['id']}"]
        yield from (f"{name}:{fields['type_id']}" if fields["type_id"] else str(name) for name in names)
