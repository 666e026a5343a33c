"""Describes how a tokenizer splits a text, in one spelling whichever version of a library saved it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorcheck.checkpoints.documents.families import (
    ALIASES,
    ALL_FORMS,
    FAMILIES,
    OPTIONAL_STEPS,
    SPACE_MARK,
    TABLE,
    WORDPIECE,
    Form,
)
from tensorcheck.checkpoints.documents.pre_tokenizers import gguf_names
from tensorcheck.formats.tokenizers import Vocabulary
from tensorcheck.records.documents import ADDED_TOKEN, CONTROL, TABLE_TRAIT, USER_DEFINED, Splitting, Tokenizer
from tensorcheck.words import crc_name

# The keys of tokenizer_config.json that change a text's ids: for any class, and for some.
COMMON_OPTIONS = "add_bos_token", "add_eos_token", "split_special_tokens", "fix_mistral_regex"
OTHER_OPTIONS = "do_lower_case", "strip_accents", "keep_accents", "tokenize_chinese_chars", "add_prefix_space"
GENERIC_CLASSES = "pretrained", "tokenizersbackend"  # which take tokenizer.json as it is
WITH_TYPE_IDS = "bert", "deberta", "debertav2"  # classes that hand a model token_type_ids unasked
MAIN_STEPS = "the main steps"
# These keys are about files, padding, truncation or decoding, or about tokens, which are compared by their ids.
HARMLESS_KEYS = re.compile(
    r".*(_token|_tokens|_file|_path|_class|_side|max_len|max_length|_version)|added_tokens_decoder|chat_template|backend"
    r"|is_local|local_files_only|from_slow|use_fast|auto_map|trust_remote_code|revision|_.*|model_input_names|vocab_size"
    r"|extra_ids|pad.*|trunc.*|stride|return_.*|clean_up_.*|errors|trim_offsets|use_default_system_prompt|response_.*"
)
UNJUDGED_DEFAULTS = dict.fromkeys(("remove_space", "do_basic_tokenize"), True) | dict.fromkeys(
    ("never_split", "sp_model_kwargs", "split_by_punct", "legacy_behaviour", "language", "task", "predict_timestamps")
)

STEP_DEFAULTS: dict[str, dict[str, Any]] = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"prepend_scheme": "always", "split": True},
}
WITHOUT_EFFECT = "trim_offsets", "str_rep"  # on the ids
# Traits hold these fields of a step, which differ among tokenizers of one class.
OF_TRAITS = "add_prefix_space", "lowercase", "strip_accents", "handle_chinese_chars", "table", "unk_id", "unk_token"
MATCHING_FLAGS = "lstrip", "rstrip", "single_word"
ALWAYS_ADDED = "bos_token", "eos_token", "cls_token", "sep_token", "unk_token"
MASKS = "[MASK]", "<mask>"  # whose flags a class sets anew

Step = dict[str, Any]


def splitting_of(
    tokenizer: Tokenizer, vocabulary: Vocabulary, config: Mapping[str, Any], special: Mapping[str, str], model_type: str
) -> Splitting:
    """Describes a folder's tokenizer. `config` is its tokenizer_config.json, and `special` its special tokens."""
    class_name = _class_name(config, model_type)
    is_generic, family = class_name in GENERIC_CLASSES, FAMILIES.get(class_name)
    steps, traits, form = vocabulary.steps, dict[str, Any](), list[str]()
    if "model" in steps:
        # Steps that the library would refuse stay as they are, and so differ from any sound ones.
        with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
            steps, traits, form = _of_tokenizer_json(steps, tokenizer, class_name)
    options = _options(config, class_name, has_steps=bool(traits))
    if TABLE_TRAIT in steps and family and TABLE in family.forms[0]:  # its class takes that of SentencePiece
        options[TABLE_TRAIT] = steps[TABLE_TRAIT]
    if inputs := _model_inputs(config, class_name, model_type):
        options["model_input_names"] = inputs
    added_roles = [
        role for role in ("bos", "eos") if options.get(f"add_{role}_token") or traits.get(f"add_{role}_token")
    ]
    for role in added_roles if is_generic else [*added_roles, "cls", "sep", "unk"]:
        if tokenizer.is_exact and f"{role}_token" in special:
            options[f"the id of {role}_token"] = tokenizer.id_of(special[f"{role}_token"])
    is_rebuilt = "backend" in config and not is_generic  # a key that version 5 began to write
    in_json, in_config = vocabulary.steps.get("added_tokens", ()), _added_in(config)
    is_usual = (
        _is_among(form, family.forms if family else ALL_FORMS)
        and bool(family or vocabulary.steps.get("post_processor"))  # a family's options say what goes around a text
        and _follows_its_options(traits, options, class_name, is_rebuilt)
        and all(special[key] in vocabulary.added for key in special.keys() & ALWAYS_ADDED)
        and all(steps.get(ADDED_TOKEN + token["content"]) == _matching(token) for token in in_config)
    )
    pre_tokenizers = form[len(steps["normalizer"]) : -1] if form else []
    if family and "model" not in steps:
        pre_tokenizers = [step for step in family.forms[0][:-1] if step != "NFC"]
    # No name in GGUF stands for a space before a text. Llama's class adds none to a tokenizer of bytes, as DeepSeek's.
    adds_a_space = traits.get("add_prefix_space") or (options.get("add_prefix_space") and class_name != "llama")
    return Splitting(
        steps=steps,
        traits=traits,
        options=options,
        merges=vocabulary.merges,
        scores=vocabulary.scores,
        is_generic=is_generic,
        is_rebuilt=is_rebuilt,
        class_name=class_name,
        has_config=bool(config),
        is_usual=is_usual,
        unjudged=_unjudged(config, options) | _of_added_tokens(in_json, in_config, bool(steps.get("normalizer"))),
        token_types={own["content"]: CONTROL if own.get("special") else USER_DEFINED for own in (*in_json, *in_config)},
        gguf_names=gguf_names(() if adds_a_space else pre_tokenizers, bool(form) and "ignore_merges" in form[-1]),
    )


def _is_among(form: Form, known: Sequence[Form]) -> bool:
    return any(form == [step for step in own if step in form or step not in OPTIONAL_STEPS] for own in known)


def _follows_its_options(
    traits: Mapping[str, Any], options: Mapping[str, Any], class_name: str, is_rebuilt: bool
) -> bool:
    """Whether tokenizer.json and the config agree, where transformers would have made them."""
    keys = traits.keys() & options.keys()
    if is_rebuilt:  # a class may keep the tokens that the original puts around a text
        keys &= {*OTHER_OPTIONS, "the id of unk_token"}
    elif class_name == "llama":  # for which version 4 leaves out the space unless it is asked for
        keys -= {"add_prefix_space"}
    return all(traits[key] == options[key] for key in keys)


def _added_in(config: Mapping[str, Any]) -> list[Step]:
    tokens = config.get("added_tokens_decoder")
    records = tokens.values() if isinstance(tokens, dict) else ()
    return [token for token in records if isinstance(token, dict) and isinstance(token.get("content"), str)]


def _unjudged(config: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the settings that may bear on a text's ids, and that are not known options."""
    known = {*COMMON_OPTIONS, *OTHER_OPTIONS, *options}
    stated = {key: value for key, value in config.items() if key not in known and not HARMLESS_KEYS.fullmatch(key)}
    return {key: value or None for key, value in (UNJUDGED_DEFAULTS | stated).items()}


def _of_added_tokens(in_json: Sequence[Step], in_config: Sequence[Step], normalizes: bool) -> dict[str, Any]:
    """Gives the flags by which transformers finds the added tokens in a text. The config's overrule the file's."""
    settings: dict[str, Any] = {}
    for token in *in_json, *in_config:
        settings[ADDED_TOKEN + token["content"]] = _matching(token)
        if normalizes and not token.get("special"):
            settings[f"`normalized` of the added token {token['content']}"] = token.get("normalized", True)
    return settings


def _matching(token: Step) -> str:
    """Says how an added token is found in a text."""
    flags = [flag for flag in MATCHING_FLAGS if token.get(flag) and token["content"] not in MASKS]
    return ", ".join(["kept whole", *flags])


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
    is_asked = not has_steps and not config.keys().isdisjoint(("add_bos_token", "add_eos_token"))
    if family and family.adds and not (family.lets_options_add and is_asked):
        options["add_bos_token"], options["add_eos_token"] = family.adds
    if family is WORDPIECE and options["strip_accents"] is None:
        options["strip_accents"] = options["do_lower_case"]
    if class_name == "llama" and options["legacy"] is None and options["add_prefix_space"]:
        options["legacy"] = False  # as in version 5, which also leaves the option out of a save
    return {key: value for key, value in options.items() if value is not None}


def _model_inputs(config: Mapping[str, Any], class_name: str, model_type: str) -> list[str]:
    """Names what the tokenizer hands to the model, if that is stated or its class is known."""
    if isinstance(stated := config.get("model_input_names"), list):
        return sorted(map(str, stated))
    is_distilbert = "distilbert" in f"{config.get('tokenizer_class')} {model_type}".lower()  # which has no types
    if class_name in WITH_TYPE_IDS and not is_distilbert:
        return ["attention_mask", "input_ids", "token_type_ids"]
    return ["attention_mask", "input_ids"] if class_name in (*FAMILIES, *GENERIC_CLASSES) else []


def _of_tokenizer_json(
    stated: Mapping[str, Any], tokenizer: Tokenizer, class_name: str
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Gives its steps and its traits, as `Splitting` holds them, and its `Form`."""
    normalizers, pre_tokenizers = list(_flattened(stated["normalizer"])), list(_flattened(stated["pre_tokenizer"]))
    model = dict(stated["model"])
    steps = {"model": model.pop("type")} | {f"model.{key}": value or None for key, value in model.items()}
    for name, sequence in ("normalizer", normalizers), ("pre_tokenizer", pre_tokenizers):
        steps[name] = [step["type"] for step in sequence]
        steps |= {f"{name}.{place}.{key}": value for place, step in enumerate(sequence) for key, value in step.items()}
    for token in stated["added_tokens"]:
        steps[ADDED_TOKEN + token["content"]] = _matching(token)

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
        TABLE_TRAIT: next((step["table"] for step in normalizers if "table" in step), None),
    }
    if class_name in FAMILIES:
        traits |= _traits_of_a_family(normalizers, single, class_name)
    if model.get("unk_token") or steps["model"] != "BPE":  # which may do without
        traits["the id of unk_token"] = model.get("unk_id", tokenizer.id_of(model.get("unk_token", "")))
    return steps, traits, [_spelled(step) for step in (*both, stated["model"])]


def _traits_of_a_family(normalizers: Sequence[Step], single: str, class_name: str) -> Iterator[tuple[str, Any]]:
    """Gives the traits that mean something only where the class is known."""
    for step in normalizers:
        if step["type"] == "BertNormalizer":
            yield "strip_accents", step["strip_accents"]
            yield "tokenize_chinese_chars", step.get("handle_chinese_chars")
    if class_name == "albert":
        yield "keep_accents", not {"NFKD", "StripAccents"} <= {step["type"] for step in normalizers}
    if around := re.fullmatch(r"(?:(\d+) )?\$A(?: (\d+))?", single):
        roles = ("cls", "sep") if FAMILIES[class_name].adds == (True, True) else ("bos", "eos")
        for role, number in zip(roles, around.groups(), strict=True):
            if number:
                yield f"the id of {role}_token", int(number)


def _spelled(step: Step) -> str:
    """Spells a step's type, and its fields in the order of their names: a flag, a 'text', a /regex/ or a number."""
    words = [step["type"]]
    for key, value in sorted(step.items()):
        is_a_trait = key in OF_TRAITS or (key == "prepend_scheme" and value != "first")
        if key == "type" or is_a_trait or not value:
            continue
        if isinstance(value, dict):
            words.append(f"/{value['Regex']}/" if "Regex" in value else f"'{value['String']}'")
        elif isinstance(value, str):
            words.append(f"'{value}'")
        else:
            words.append(key if value is True else f"{key}={value}")
    return " ".join(words)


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
        step["table"] = crc_name(table.encode())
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
