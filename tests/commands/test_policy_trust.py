"""A policy that came with a checkpoint may tighten the gate, and loosens it only if it is named."""

import json

import numpy as np
import pytest

from tests.files import planted, run, save, weights

SOUND = {"fc.weight": weights((8, 8))}
BAD = {"fc.weight": planted(SOUND["fc.weight"], (1, 2), np.nan), "up.weight": planted(weights((8, 8)), 0, 1e31)}
LOOSE = {
    "off": '[rules]\nnan = "off"\nhuge-value = "off"',
    "lowered": '[rules]\nnan = "note"\nhuge-value = "warning"',
    "ignored": "".join(f'[[ignore]]\nrule = "{rule}"\nreason = "fine"\n' for rule in ("nan", "huge-value")),
    "scoped": '[[tensors]]\nmatch = "*"\nrules.nan = "off"\nrules.huge-value.error-above = inf',
}


def scan(folder, *options):
    done = run("scan", ".", "--format", "json", *options, cwd=folder)
    return done.returncode, json.loads(done.stdout)


def errors(report):
    return sorted(finding["rule"] for finding in report["findings"] if finding["severity"] == "error")


@pytest.mark.parametrize("policy", LOOSE.values(), ids=LOOSE)
def test_what_it_loosens_counts_only_when_it_is_named(tmp_path, policy):
    save(tmp_path / "model.safetensors", BAD)
    (tmp_path / "tensorcheck.toml").write_text(policy)
    status, report = scan(tmp_path)
    assert (status, errors(report)) == (1, ["huge-value", "nan"])
    assert [(gap["path"], "--config" in gap["reason"]) for gap in report["not_checked"]] == [("tensorcheck.toml", True)]
    named = run("scan", ".", "-q", "--config", "tensorcheck.toml", cwd=tmp_path)
    assert (named.returncode, "nan" in named.stdout) == (0, True)


@pytest.mark.parametrize(
    ("name", "text", "is_trusted"),
    [
        ("model_index.json", "{}", False),
        ("config.json", '{"model_type": "bert"}', False),
        ("llama-Q4_K_M.gguf", "GGUF", False),
        ("config.json", '{"port": 80}', True),
        ("train.py", "", True),
    ],
)
def test_a_subfolder_of_a_download_and_of_a_project(tmp_path, name, text, is_trusted):
    save(tmp_path / "unet/model.safetensors", BAD)
    (tmp_path / "pyproject.toml").write_text('[tool.tensorcheck.rules]\nnan = "off"\nhuge-value = "off"')
    (tmp_path / name).write_text(text)
    assert scan(tmp_path / "unet")[0] == (0 if is_trusted else 1)


def test_it_tightens_the_policy_above_it_and_does_not_replace_that(tmp_path):
    save(tmp_path / "download/model.safetensors", SOUND)
    (tmp_path / "tensorcheck.toml").write_text('max-abs = 1\nrequired = ["lm_head.weight"]')
    (tmp_path / "download/tensorcheck.toml").write_text('max-abs = 100\ndtypes = ["BF16"]')
    assert errors(scan(tmp_path / "download")[1]) == ["missing-tensor", "out-of-bounds", "wrong-dtype"]


@pytest.mark.parametrize("command", ["scan", "timeline"])
def test_a_quiet_report_says_that_errors_were_suppressed_and_is_silent_on_warnings(tmp_path, command):
    save(tmp_path / "step-1/model.safetensors", {"fc.weight": BAD["fc.weight"], "w.weight": np.zeros((64, 64), "f")})
    done = run(command, tmp_path, "-q", "--ignore", "nan", "--ignore", "constant-matrix")
    assert (done.returncode, done.stdout) == (0, "suppressed: 1 nan (--ignore)\n")
