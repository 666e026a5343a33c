import os
import re

import numpy as np
import pytest

import tensorcheck
from tests.files import alarms, assert_refused, run, run_json, save, weights

BIG = {"a.weight": np.float32([3e6, 4e6]), "b.weight": np.float32([6e6, 8e6])}
NAN = {"x": np.float32([np.nan, 1])}


@pytest.fixture
def policy(tmp_path):
    def write(text, name="tensorcheck.toml", **options):
        (tmp_path / name).write_text(text, **options)
        return tmp_path / name

    return write


def severities(tensors, **options):
    return {finding.tensor: finding.severity for finding in tensorcheck.scan(tensors, **options).findings}


def test_a_later_table_wins_for_the_tensors_that_it_matches(policy):
    config = policy("""
        [rules]
        huge-value = "error"
        [[tensors]]
        match = ["*.weight"]
        rules.huge-value = "note"
        [[tensors]]
        match = "b.*"
        rules.huge-value = { warning-above = 1e7 }
    """)
    assert severities(BIG | {"c": BIG["a.weight"]}, config=config) == {"a.weight": "note", "c": "error"}


def test_a_severity_leaves_notes_alone(policy):
    tensors = {"mask": np.float32([-np.inf]), "w": np.float32([np.inf])}
    assert severities(tensors, config=policy("rules.inf = 'warning'")) == {"mask": "note", "w": "warning"}


def test_suppressed_findings_are_counted(policy):
    config = policy("ignore = [{ rule = 'huge-value', match = 'a.*', reason = 'known' }]\nrules.nan = 'off'")
    report = tensorcheck.scan(BIG | NAN, config=config)
    assert [finding.tensor for finding in report.findings] == ["b.weight"]
    assert [(s.rule, s.reason, s.count) for s in report.suppressed] == [
        ("huge-value", "known", 1),
        ("nan", "turned off", 1),
    ]
    assert tensorcheck.scan(BIG, ignore=["Huge_Value"]).suppressed[0].count == 2
    assert severities(BIG, ignore="huge-value:b.*") == {"a.weight": "warning"}


def test_an_ignore_takes_a_path_where_there_is_no_tensor_and_never_passes_on_nothing(tmp_path, path):
    (tmp_path / "old.safetensors").touch()
    assert tensorcheck.scan(tmp_path, ignore="not-safetensors").verdict == "incomplete"
    save(path, {"x": weights(2)})
    assert alarms(tmp_path, ignore="not-safetensors:*/old.*") == []
    assert alarms(tmp_path, ignore="not-safetensors:*/new.*") == ["error not-safetensors"]


@pytest.mark.parametrize(
    ("text", "culprits"),
    [
        ("max-abs = 4e6", ["b.weight"]),
        ("max-norm = 9e6", ["b.weight"]),
        ("min-norm = 6_000_000", ["a.weight"]),
        ("max-abs = 1\n[[tensors]]\nmatch = 'a.*'\nmax-abs = inf", ["b.weight"]),
        ("dtypes = ['fp32']", []),
        ("[[tensors]]\nmatch = 'a.*'\ndtypes = 'bf16'", ["a.weight"]),
        ("dtypes = ['bf16', 'F16']\n[[tensors]]\nmatch = 'b.*'\ndtypes = 'float32'", ["a.weight"]),
        ("required = ['a.weight', 'b.*', 'c.*']", ["c.*"]),
    ],
)
def test_bounds_dtypes_and_required_tensors(policy, text, culprits):
    assert severities(BIG, config=policy(text), ignore="huge-value") == dict.fromkeys(culprits, "error")


@pytest.mark.parametrize("bound", ["max-abs = 9", "max-norm = 9", "min-norm = 0.5"])
def test_nan_fails_every_bound(policy, bound):
    assert alarms(NAN, config=policy(bound), ignore="nan") == ["error out-of-bounds"]


def test_a_glob_that_matches_nothing_is_mentioned(policy):
    (gap,) = tensorcheck.scan(BIG, config=policy("[[tensors]]\nmatch = 'weight'\nmax-abs = 1")).not_checked
    assert "'weight', which matches no tensor" in gap.reason


def test_arguments_win_over_the_file(tmp_path, policy):
    save(tmp_path / "base.safetensors", NAN)
    config = policy("strict = true\ncast = 'F16'\nlike = 'base.safetensors'")
    assert alarms(BIG, config=config) == ["error cast-overflow", "error unlike-reference", "warning huge-value"]
    options = {"config": config, "cast": "bf16", "like": save(tmp_path / "big.safetensors", BIG)}
    assert not tensorcheck.scan(BIG, **options).passed
    assert tensorcheck.scan(BIG, strict=False, **options).passed


def test_a_policy_as_people_save_and_type_it(policy):
    config = policy("Max_Abs = 9e6\n[Rules]\nHUGE_VALUE = 'Error'\n", encoding="utf-8-sig", newline="\r\n")
    assert alarms(BIG, config=config) == ["error huge-value"]
    with pytest.raises(tensorcheck.PolicyError, match="save it as UTF-8"):
        tensorcheck.scan(BIG, config=policy("strict = true", encoding="utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("strikt = true", "unknown key 'strikt'; did you mean 'strict'?"),
        ("rules.huge = 'error'", "unknown rule 'huge'; did you mean 'huge-value'?"),
        ("rules.nan = 'eror'", "rules.nan: unknown severity 'eror'; did you mean 'error'?"),
        ("rules.dead-rows.ration = 1", "did you mean 'ratio'?"),
        ("rules.zero-hole.min-bytes = 100", "must be 32768 or more"),
        ("max-abs = nan", "must be 0 or more"),
        ("max-abs = '1e3'", "max-abs must be a number"),
        ("max-abs = true", "max-abs must be a number"),
        ("strict = 'false'", "strict must be true or false"),
        ("max-abs = 1\nmax_abs = 2", "given twice"),
        ("dtypes = []", "empty list"),
        ("dtypes = ['fp8']", "could be any of"),
        ("required = [1]", "required must be text"),
        ("ignore = ['nan']", "with a reason"),
        ("[[ignore]]\nrule = 'nan'", "[[ignore]] number 1: it needs a reason"),
        ("[[tensors]]\nmax-abs = 1", "it needs a match"),
        ("[[tensors]]\nmatch = 'x'\nstrict = true", "unknown key 'strict'"),
        ("rules = 3", "must be a table"),
        ("version = 2\nnew = 1", "reads version 1"),
        ("strict = yes", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 1_000_001, "longer than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_policy_is_explained(policy, text, message):
    with pytest.raises(tensorcheck.PolicyError, match=re.escape(message)):
        tensorcheck.scan(BIG, config=policy(text))


def test_the_command_finds_it_from_the_working_directory_only(tmp_path, policy):
    model = save(tmp_path / "project/download/model.safetensors", BIG).parent
    policy("rules.huge-value = 'off'", "project/download/tensorcheck.toml")
    policy("[tool.other]\nx = 'tensorcheck'", "project/pyproject.toml")
    policy("[tool.tensorcheck]\nstrict = true", "pyproject.toml")

    def scan(*arguments):
        return run("scan", model, *arguments, cwd=model.parent)

    assert (scan().returncode, scan().stdout.splitlines()[-1]) == (1, f"policy: ..{os.sep}pyproject.toml")
    assert scan("--no-strict").returncode == scan("--no-config").returncode == 0
    assert "suppressed: 2 huge-value" in scan("--config", model / "tensorcheck.toml").stdout
    assert_refused(scan("--config", "pyproject.toml"), "no [tool.tensorcheck]")
    assert_refused(scan("--config", "absent.toml"), "absent.toml: no such file")
    assert_refused(scan("--ignore", "huge-values"), "did you mean 'huge-value'?")
    assert_refused(scan("-o", "../pyproject.toml"), "name the same file")
    (model.parent / ".git").mkdir()
    assert scan().returncode == 0
    assert run_json("scan", model, "--strict", status=1)["strict"]


def test_keys_beside_the_tools_table_are_not_dropped(policy):
    with pytest.raises(tensorcheck.PolicyError, match="strict stands outside"):
        tensorcheck.scan(BIG, config=policy("strict = true\n[tool.tensorcheck]\n"))


def test_an_option_turns_its_rule_back_on(policy):
    config = policy("[rules]\ncast-overflow = 'off'\nhuge-value = 'off'")
    assert alarms(BIG, config=config, cast="F16") == ["error cast-overflow"]


def test_a_report_never_replaces_a_models_config(path, tmp_path):
    (config := tmp_path / "config.json").write_text("{}")
    assert_refused(run("scan", save(path, BIG), "-o", config), "part of a checkpoint")
    assert config.read_text() == "{}"
