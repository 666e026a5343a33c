"""The pre-tokenisers for which the names in GGUF's `tokenizer.ggml.pre` stand.

Steps are spelled as `splitting.py` spells them. No file's pattern is run: a hostile one might never finish, and
agreement on a few texts would not show that two patterns are alike.
"""

from tensorcheck.checkpoints.documents.families import QWEN_WORDS, Form
from tensorcheck.records.documents import GgufNames
from tensorcheck.words import crc_name


def _split(pattern: str) -> str:
    return f"Split 'Isolated' /{pattern}/"


def _by_words(*patterns: str) -> list[Form]:
    """Gives the forms of patterns that match all of a text, so that nothing is lost if only their matches are kept."""
    return [(f"Split {how} /{own}/", _BYTES) for own in patterns for how in ("'Isolated'", "'Removed' invert")]


_BYTES, _GPT2, _EACH_DIGIT = "ByteLevel", "ByteLevel use_regex", "Digits individual_digits"
_PUNCTUATION, _THREE_DIGITS, _LINES = "Punctuation 'Contiguous'", _split(r"\p{N}{1,3}"), _split(r"[\r\n]")
# Steps that list characters beyond ASCII go by their CRCs.
_CHINESE_JAPANESE, _CHINESE_KOREAN, _BLOOM_WORDS = "CRC 5b7034cf", "CRC 9560d7ac", "CRC 223f0256"
_CASED_LETTERS, _WIDE_PUNCTUATION = "CRC 5597519d", "CRC 291c87d8"

_SUFFIX, _LEAD, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CAPITALS, _SIGNS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r" ?[^\s\p{L}\p{N}]+"
_LLAMA = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_LING = rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}+|\p{{N}}|{_SIGNS}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SEED = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_TEKKEN = rf"{_WORD}|{_CAPITALS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_WORD}{_SUFFIX}?|{_CAPITALS}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES
)

# The names of a row, which spaces separate, and the forms that they stand for. Any two rows split some text otherwise.
# llama.cpp has only Llama's pattern for falcon3 and falcon-h1, so those stand both for that and for their own models'.
_FORMS: dict[str, list[Form]] = {
    "gpt-2 phi-2 mpt olmo jais roberta-bpe modern-bert exaone4 mellum trillion granite-docling a.x-4.0 gigachat "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": [(_GPT2,)],
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": [(_EACH_DIGIT, _GPT2)],
    "llama-bpe llama3 llama-v3 dbrx smaug-bpe glm4 glm5 chatglm-bpe lfm2 midm-2.0 jina-v5-nano falcon3 "
    "falcon-h1": _by_words(_LLAMA),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge bailingmoe "
    "bailingmoe2 llada-moe": _by_words(QWEN_WORDS, _LING),
    "qwen35": _by_words(_QWEN35),
    "seed-coder": _by_words(_SEED),
    "tekken pixtral nemotron-3.5-embed": _by_words(_TEKKEN),
    "gpt-4o llama4 minimax-m2 kanana2 talkie inkling2 granite-embed-multi-97m": _by_words(_GPT4O),
    "tiny_aya cohere2moe": [(_split(r"\d{1,3}(?=(?:\d{3})*\b)"), _split(_GPT4O), _BYTES)],
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": [(_THREE_DIGITS, _CHINESE_JAPANESE, _split(_DEEPSEEK), _BYTES)],
    "deepseek-llm": [
        (_LINES, _CASED_LETTERS, _WIDE_PUNCTUATION, _split(r"\s+$"), _CHINESE_KOREAN, _EACH_DIGIT, _BYTES)
    ],
    "deepseek-coder": [(_LINES, _split(r"\s?\p{L}+"), _split(r"\s?\p{P}+"), _CHINESE_KOREAN, _EACH_DIGIT, _BYTES)],
    "falcon": [(_PUNCTUATION, _GPT2, "Digits", _split("[0-9][0-9][0-9]"))],
    "falcon3": [(_PUNCTUATION, _GPT2, _EACH_DIGIT)],
    "falcon-h1": [(_PUNCTUATION, _split(_TEKKEN), _BYTES, _split("[0-9]"))],
    "bloom poro-chat gpt3-finnish": [(_BLOOM_WORDS, _BYTES)],
    "viking": [(_BLOOM_WORDS, _EACH_DIGIT, _BYTES)],
    "default": [],  # which llama.cpp also takes if a file has no name
}
# transformers puts the first of each pair in the place of the second, which splits numbers into single digits.
_REPLACED = {"gpt-2": "smollm", "llama-bpe": "tekken"}
# Unlike Llama's own name, these apply the merges even to a word that is a token, and so never reach some tokens.
_ALWAYS_MERGE = "dbrx", "smaug-bpe"


def gguf_names(steps: Form, ignores_merges: bool) -> GgufNames:
    """Sorts the known names by whether they fit a pre-tokeniser's steps. It gives none if those are not known."""
    escaped = (step.replace("\r", r"\r").replace("\n", r"\n") for step in steps)
    form = tuple(step if step.isascii() else crc_name(step.encode()) for step in escaped)
    fitting = next((names.split() for names, forms in _FORMS.items() if form in forms), None)
    if not fitting:
        return GgufNames()
    replaced = next((names.split() for names in _FORMS if names.split()[0] == _REPLACED.get(fitting[0])), [])
    fitting = [name for name in fitting if not (ignores_merges and name in _ALWAYS_MERGE)]
    return GgufNames(" ".join(_FORMS).split(), fitting, replaced)
