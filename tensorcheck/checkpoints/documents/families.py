"""What transformers' tokenizer classes build, in versions 4 and 5. Steps are spelled as `splitting.py` spells them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

SPACE_MARK = "▁"
Form = Sequence[str]  # the normalisers, the pre-tokenisers and the model, in their order

# A form may lack these steps, since an option or a SentencePiece model decides on them. Traits show if they are there.
TABLE, LOWERCASE, PREPEND, ACCENTS = "Precompiled", "Lowercase", "Prepend '▁'", ("NFKD", "StripAccents")
OPTIONAL_STEPS = TABLE, LOWERCASE, PREPEND, *ACCENTS

_BYTES = "ByteLevel use_regex", "BPE"
_MARK_SPACES, _MARK_WORDS = "Replace '▁' ' '", "Metaspace '▁' split"
_FALLING_BACK = "BPE byte_fallback fuse_unk"
_ONE_SPACE, _ONE_MARK, _STRIP_END = "Replace ' ' / {2,}/", "Replace '▁' / {2,}/", "Strip strip_right"
_CLEANINGS = (  # with which one version or another imitates SentencePiece
    (TABLE, "WhitespaceSplit"),
    (TABLE, _ONE_SPACE),
    (TABLE, _STRIP_END, _ONE_SPACE),
    (TABLE, _STRIP_END, _ONE_MARK),
    ("Strip strip_left strip_right", TABLE, _ONE_SPACE),
)
_UNIGRAMS = [(*cleaning, _MARK_WORDS, "Unigram") for cleaning in _CLEANINGS]
_QUOTES = "Replace '\"' '``'", "Replace '\"' ''''"
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Family(NamedTuple):
    """A class of transformers, which builds its own steps."""

    main_steps: list[str]
    forms: Sequence[Form]
    defaults: Mapping[str, bool | None]  # of the options that it heeds
    adds: tuple[bool, bool] | None = None  # a first and a last token, whatever the options say
    lets_options_add: bool = False  # unless one of the two is stated, and there is no tokenizer.json


WORDPIECE = Family(
    ["BertNormalizer", "BertPreTokenizer"],
    [("BertNormalizer clean_text", "BertPreTokenizer", "WordPiece '##' max_input_chars_per_word=100")],
    {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True},
    (True, True),
)
_GPT2 = Family(["ByteLevel"], [_BYTES], {"add_prefix_space": False})
FAMILIES = {
    **dict.fromkeys(("bert", "mpnet"), WORDPIECE),
    "gpt2": _GPT2._replace(forms=[_BYTES, ("Digits individual_digits", *_BYTES)]),  # the second is StarCoder's
    "gptneox": _GPT2._replace(forms=[("NFC", *_BYTES)]),
    "qwen2": _GPT2._replace(forms=[("NFC", f"Split 'Isolated' /{QWEN_WORDS}/", "ByteLevel", "BPE")]),
    **dict.fromkeys(("roberta", "whisper"), _GPT2._replace(adds=(True, True))),
    "clip": Family(
        ["ByteLevel"],
        [
            ("NFC", r"Replace ' ' /\s+/", LOWERCASE, f"Split 'Removed' invert /{words}/", _BYTES[0], "BPE '</w>'")
            for words in (_CLIP_WORDS, rf"<\|startoftext\|>|<\|endoftext\|>|{_CLIP_WORDS}")
        ],
        {},
        (True, True),
    ),
    "llama": Family(
        [SPACE_MARK],
        [
            (PREPEND, _MARK_SPACES, _FALLING_BACK),
            ("Metaspace '▁'", _FALLING_BACK),
            ("Metaspace 'first' '▁'", _FALLING_BACK),
        ],
        {"add_prefix_space": True, "legacy": None},
    ),
    "gemma": Family(
        [SPACE_MARK],
        [(_MARK_SPACES, _FALLING_BACK), (_MARK_SPACES, "Split 'MergedWithPrevious' ' '", _FALLING_BACK)],
        {},
    ),
    "t5": Family([SPACE_MARK], _UNIGRAMS, {}, (False, True)),
    "xlmroberta": Family([SPACE_MARK], _UNIGRAMS, {"add_prefix_space": True}, (True, True)),
    "albert": Family(
        [SPACE_MARK],
        [(*_QUOTES, *ACCENTS, LOWERCASE, *form) for form in _UNIGRAMS],
        {"add_prefix_space": True, "do_lower_case": True, "keep_accents": False},
        (True, True),
        lets_options_add=True,
    ),
}
ALIASES = dict.fromkeys(("distilbert", "electra", "mobilebert", "convbert", "squeezebert", "layoutlm"), "bert")
ALIASES |= dict.fromkeys(("bart", "led", "longformer"), "roberta") | {"mt5": "t5"}
# Any other class may build those of a family, or NLLB's.
ALL_FORMS = [form for family in FAMILIES.values() for form in family.forms]
ALL_FORMS += ((*cleaning, _MARK_WORDS, "BPE fuse_unk") for cleaning in _CLEANINGS)
