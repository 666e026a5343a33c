"""Generated headers, indexes and policies. Set FUZZ_EXAMPLES for a long search."""

import json
import os

import numpy as np
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck
from tensorcheck.commands.policy_file import KEYS
from tensorcheck.reports import View, csv, html, junit, text
from tensorcheck.reports import json as json_report
from tensorcheck.rules.catalog import POLICY_RULES
from tests.files import frame, planted, save, save_shards, strict_json, weights

thoroughly = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 400)))
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
NUMBERS = st.sampled_from([0, 1, 2, 4, 8, 16, -1, 2**31, 2**63, 2**64 - 1, 2**64, 10**400, 0.5, 4.0, 1e308, -0.0])


def values(words):
    leaves = st.none() | st.booleans() | NUMBERS | words
    return st.recursive(
        leaves, lambda parts: st.lists(parts, max_size=3) | st.dictionaries(words, parts, max_size=3), max_leaves=6
    )


@st.composite
def mutations(draw, document, words):
    """The document, with a few parts at any depth replaced, added or dropped."""
    document = json.loads(json.dumps(document))
    for _ in range(draw(st.integers(1, 3))):
        parent = document
        while parent:
            key = draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
            if isinstance(parent[key], dict | list) and draw(st.integers(0, 4)):
                parent = parent[key]
                continue
            match draw(st.sampled_from(["replace", "replace", "add", "drop"])):
                case "replace":
                    parent[key] = draw(words | NUMBERS | values(words))
                case "add" if isinstance(parent, dict):
                    parent[draw(words)] = draw(st.just(json.loads(json.dumps(parent[key]))) | values(words))
                case "add":
                    parent.append(draw(NUMBERS))
                case "drop":
                    del parent[key]
            break
    return document


def vocabulary(*words):
    return st.sampled_from([*words, "", "\0", "\n", "\ud800", "é", "x" * 300]) | st.text(max_size=3)


def rendered(report):
    for module in text, csv, junit, html:
        "".join(module.scan_lines(report, View(in_full=True))).encode()
    assert strict_json("\n".join(json_report.scan_lines(report, View())))["verdict"] == report.verdict
    return report


HEADER = {
    "__metadata__": {"format": "pt"},
    "embed.weight": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "none": {"dtype": "F16", "shape": [0, 2], "data_offsets": [8, 8]},
    "ids": {"dtype": "I16", "shape": [4], "data_offsets": [8, 16]},
}
IN_HEADERS = vocabulary(*HEADER, *HEADER["ids"], "lm_head.weight", "F16", "BF16", "I32", "U16", "F4", "C64")


@thoroughly
@given(mutations(HEADER, IN_HEADERS))
def test_a_header_passes_only_if_the_library_opens_it_and_numpy_finds_no_nan(tmp_path_factory, header):
    content = frame(header, np.float32([1, 2]).tobytes() + b"\xff\x7f" * 4)  # NaN in any float dtype
    (path := tmp_path_factory.getbasetemp() / "fuzzed.safetensors").write_bytes(content)
    report = rendered(tensorcheck.scan(path))
    try:
        opened = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        assert report.verdict == "fail"
        return
    has_nan = any(one["dtype"] in ("F16", "BF16") and b"\xff\x7f" in one["data"] for _, one in opened)
    rules = {finding.rule for finding in report.findings}
    assert ("nan" in rules, rules & {"bad-header", "truncated", "trailing-bytes"}) == (has_nan, set())


INDEX = {"metadata": {"total_size": 32}, "weight_map": {"a": SHARDS[0], "b": SHARDS[1]}}
ODD_PATHS = ".", "..", "/", "../x", f"./{SHARDS[0]}", f"{SHARDS[0]}/", "x-1-of-999999999.safetensors", "s3://a/b"


@thoroughly
@given(mutations(INDEX, vocabulary(*INDEX, *SHARDS, *ODD_PATHS, "a", "b", "model.safetensors.index.json")))
def test_an_index_passes_only_if_a_loader_finds_each_tensor_where_it_says(tmp_path_factory, index):
    folder = tmp_path_factory.getbasetemp() / "fuzzed"
    save_shards(folder, [{"a": weights(4)}, {"b": weights(4)}])
    (path := folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for target in (folder, path):
        if rendered(tensorcheck.scan(target, strict=True)).passed:
            for name, file in index["weight_map"].items():
                with safetensors.safe_open(os.path.join(folder, file), "np") as shard:
                    assert name in shard.keys()  # noqa: SIM118


POLICY = {
    "version": 1,
    "strict": True,
    "cast": "fp16",
    "required": ["w"],
    "rules": {"huge-value": "error", "zero-hole": {"min-bytes": 65536}},
    "tensors": [{"match": ["*"], "dtypes": ["F32"], "rules": {"dead-rows": {"severity": "off"}}}],
    "ignore": [{"rule": "inf", "match": ["*"], "reason": "known"}],
}
THRESHOLDS = [threshold.name for rule in POLICY_RULES.values() for threshold in rule.thresholds]
IN_POLICIES = vocabulary(*KEYS, *sorted(set(POLICY_RULES) - {"nan"}), *THRESHOLDS, "off", "[", "~x")


def toml(value):
    match value:
        case dict():
            return "{" + ", ".join(f"{toml(key)} = {toml(member)}" for key, member in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(toml, value)) + "]"
        case None:
            return "nan"
    return json.dumps(value)


@thoroughly
@given(mutations(POLICY, IN_POLICIES))
def test_a_policy_that_does_not_name_nan_never_hides_one(tmp_path_factory, policy):
    folder = tmp_path_factory.getbasetemp()
    path = save(folder / "nan.safetensors", {"w": planted(weights((8, 8)), (1, 2), np.nan)})
    (config := folder / "fuzzed.toml").write_text("".join(f"{toml(k)} = {toml(v)}\n" for k, v in policy.items()))
    try:
        report = tensorcheck.scan(path, config=config)
    except tensorcheck.PolicyError:
        assert toml(policy) != toml(POLICY)
    else:
        assert rendered(report).verdict == "fail"
