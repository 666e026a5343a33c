"""A GGUF file names its pre-tokeniser, and its source spells the steps."""

import json
from itertools import combinations, permutations

import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Punctuation, Sequence, Split

import tensorcheck
from tests.files import alarms, save, weights
from tests.gguf_files import write_gguf

TEXT = "I'm camelCase,  12345 (x)\n/a  1\n\n\n   b's $c+d;\n/ \u0915\u093f 1.5 \u6211a \u0627b\u00b2 \"e\"=f"
PRE = "tokenizer.ggml.pre"


def split(pattern, behavior="isolated"):
    return Split(tokenizers.Regex(pattern), behavior, invert=behavior == "removed")


GPT2, BYTES = ByteLevel(add_prefix_space=False), ByteLevel(add_prefix_space=False, use_regex=False)
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA.replace("{1,3}", "")
QWEN35 = QWEN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
SEED = LLAMA.replace("{1,3}", "{1}").replace(r"]+[\r\n]*", r"\r\n]+")
LING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
TEKKEN = GPT4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
STEPS = {  # as published models have them
    "gpt-2": [GPT2],
    "smollm": [Digits(True), GPT2],
    "llama-bpe": [split(LLAMA), BYTES],
    "qwen2": [split(QWEN), BYTES],
    "qwen35": [split(QWEN35), BYTES],
    "seed-coder": [split(SEED), BYTES],
    "tekken": [split(TEKKEN), BYTES],
    "gpt-4o": [split(GPT4O), BYTES],
    "tiny_aya": [split(r"\d{1,3}(?=(?:\d{3})*\b)"), split(GPT4O), BYTES],
    "deepseek-v3": [*map(split, (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK)), BYTES],
    "deepseek-coder": [
        *map(split, ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")),
        Digits(True),
        BYTES,
    ],
    "falcon": [Punctuation("contiguous"), GPT2, Digits(False), split("[0-9][0-9][0-9]")],
    "falcon3": [Punctuation("contiguous"), GPT2, Digits(True)],
    "falcon-h1": [Punctuation("contiguous"), split(TEKKEN), BYTES, split("[0-9]")],
    "bloom": [split(BLOOM), BYTES],
    "viking": [split(BLOOM), Digits(True), BYTES],
}


def bpe(merges):
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    return tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, merges)


def source(folder, steps, merges=(("1", "2"),), **config):
    tokenizer = tokenizers.Tokenizer(bpe(list(merges)))
    tokenizer.pre_tokenizer = Sequence(steps)
    save(folder / "model.safetensors", {"w": weights(4)})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config))
    return folder


def converted(folder, name):
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    own = {"model": "gpt2", "tokens": list(model["vocab"]), "merges": list(map(" ".join, model["merges"]))}
    own |= {"add_bos_token": False} | ({"pre": name} if name else {})
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return write_gguf(folder.parent / "model.gguf", {"w": weights(4)}, metadata=metadata)


def verdicts(folder, file):
    reports = tensorcheck.diff(folder, file), tensorcheck.diff(file, folder)
    return {report.verdict for report in reports}


def words(steps):
    return [word for word, _ in Sequence(steps).pre_tokenize_str(TEXT)]


def test_any_two_pre_tokenizers_split_a_text_otherwise():
    assert [(a, b) for a, b in combinations(STEPS, 2) if words(STEPS[a]) == words(STEPS[b])] == []


def test_only_the_name_of_a_folders_own_steps_passes(tmp_path):
    folders = {name: source(tmp_path / name, steps) for name, steps in STEPS.items()}

    def verdict(own, name):
        return tensorcheck.diff(folders[own], converted(folders[own], name)).verdict

    assert {verdict(name, name) for name in STEPS} == {"pass"}
    others = {pair: found for pair in permutations(STEPS, 2) if (found := verdict(*pair)) != "fail"}
    assert others == {("llama-bpe", "falcon3"): "pass", ("llama-bpe", "falcon-h1"): "pass"}  # aliases in llama.cpp


@pytest.mark.parametrize(
    ("steps", "name", "usual"),
    [
        ([GPT2], "olmo", "gpt-2"),
        ([Digits(True), GPT2], "refact", "smollm"),
        ([split(LLAMA, "removed"), BYTES], "dbrx", "llama-bpe"),
        ([split(QWEN.replace(r"\r\n", "\r\n"), "removed"), BYTES], "stablelm2", "qwen2"),
        ([split(LING), BYTES], "bailingmoe", "qwen2"),
        ([split(GPT4O, "removed"), BYTES], "minimax-m2", "gpt-4o"),
    ],
)
def test_other_names_and_spellings_of_the_same_steps(tmp_path, steps, name, usual):
    folder = source(tmp_path / "source", steps)
    assert words(steps) == words(STEPS[usual])
    assert verdicts(folder, converted(folder, name)) == verdicts(folder, converted(folder, usual)) == {"pass"}


def test_a_name_that_lacks_the_folders_ignore_merges(tmp_path):
    folder = source(tmp_path / "source", STEPS["llama-bpe"])
    assert verdicts(folder, converted(folder, "smaug-bpe")) == {"pass"}
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.ignore_merges = True
    tokenizer.save(str(folder / "tokenizer.json"))
    assert verdicts(folder, converted(folder, "smaug-bpe")) == {"fail"}
    assert verdicts(folder, converted(folder, "llama-bpe")) == {"pass"}


@pytest.mark.parametrize("name", ["gpt-2", "default", None])
def test_a_wrong_name_is_told_with_the_right_one(tmp_path, name):
    file = converted(folder := source(tmp_path / "source", STEPS["smollm"]), name)
    report, stated = tensorcheck.diff(folder, file), name or "default"
    assert [finding.problem for finding in report.findings] == [
        f'{PRE} is "{stated}", so llama.cpp splits a text otherwise than A, which has "smollm"'
    ]
    assert [change[1:5] for change in report.changes] == [(PRE, "smollm", stated, "error")]
    assert [change[1:5] for change in tensorcheck.diff(file, folder).changes] == [(PRE, stated, "smollm", "error")]
    assert "error tokenizer-differs" in alarms(file, like=folder)


@pytest.mark.parametrize(
    ("steps", "name", "unknown"),
    [
        ([GPT2], "gpt-9", "that name"),
        ([split(LLAMA.replace("{1,3}", "{1,2}")), BYTES], "llama-bpe", "the pre-tokeniser of A"),
        ([split(LLAMA), GPT2], "llama-bpe", "the pre-tokeniser of A"),
        ([ByteLevel(add_prefix_space=True)], "gpt-2", "the pre-tokeniser of A"),
    ],
)
def test_an_unknown_name_or_unknown_steps(tmp_path, steps, name, unknown):
    file = converted(folder := source(tmp_path / "source", steps), name)
    assert verdicts(folder, file) == {"incomplete"}
    assert f"{unknown} is not a known one" in tensorcheck.diff(folder, file).not_checked[-1].reason
    assert tensorcheck.diff(folder, file, ignore="tokenizer-differs").passed


def test_an_unknown_pattern_is_not_the_default_one(tmp_path):
    folder = source(tmp_path / "source", [split(r"\p{N}{1,2}"), GPT2])
    assert verdicts(folder, converted(folder, None)) == {"fail"}


@pytest.mark.parametrize(("own", "name"), [("gpt-2", "smollm"), ("llama-bpe", "tekken"), ("llama-bpe", "pixtral")])
def test_steps_that_transformers_put_in_the_place_of_single_digits(tmp_path, own, name):
    folder = source(tmp_path / "source", STEPS[own], merges=[("a", "b")])
    report = tensorcheck.diff(folder, converted(folder, name))
    assert (report.verdict, [finding.severity for finding in report.findings]) == ("pass", ["note"])
    assert verdicts(folder, converted(folder, "qwen2")) == {"fail"}


@pytest.mark.parametrize(
    ("own", "config", "verdict"),
    [
        ("deepseek-v3", {"tokenizer_class": "LlamaTokenizerFast"}, "pass"),
        ("gpt-2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "incomplete"),
    ],
)
def test_a_space_that_the_class_would_add(tmp_path, own, config, verdict):
    folder = source(tmp_path / "source", STEPS[own], **config)
    assert verdicts(folder, converted(folder, own)) == {verdict}


@pytest.mark.parametrize(
    ("class_name", "name", "verdict"),
    [("GPT2", "gpt-2", "pass"), ("Qwen2", "qwen2", "pass"), ("Qwen2", "gpt-2", "fail"), ("Own", "gpt-2", "incomplete")],
)
def test_without_tokenizer_json_the_class_gives_the_steps(tmp_path, class_name, name, verdict):
    file = converted(folder := source(tmp_path / "source", [GPT2], tokenizer_class=f"{class_name}Tokenizer"), name)
    bpe([("1", "2")]).save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert verdicts(folder, file) == {verdict}
