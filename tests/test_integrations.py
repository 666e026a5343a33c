"""The action, the hook and completion, which drive the installed command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tensorcheck.formats.registry import FORMATS
from tests.files import alarms, save, weights

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
STEPS = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]


def bash(script, **environment):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    return subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.unix
@pytest.mark.parametrize(
    ("inputs", "status", "verdict"),
    [
        ({"PATHS": "good\r\n\n"}, 0, "pass"),
        ({"PATHS": "good\n$(my) model\n", "REPORT": "my report.sarif"}, 1, "fail"),
        ({"ARGS": "--strict\n --ignore 'nan:a *'"}, 0, "pass"),
        ({"PATHS": "--version"}, 2, "incomplete"),
    ],
)
def test_the_actions_scan_step(tmp_path, monkeypatch, inputs, status, verdict):
    monkeypatch.chdir(save(tmp_path / "work/good/model.safetensors", {"x": weights(2)}).parents[1])
    save(Path("$(my) model/model.safetensors"), {"a b": np.float32([np.nan])})
    (tmp_path / "tensorcheck").symlink_to(BIN.parent)
    runner = {"RUNNER_TEMP": str(tmp_path), "SCRIPTS": "bin", "GITHUB_OUTPUT": "outputs"}
    runner |= {"GITHUB_STEP_SUMMARY": "summary"}
    done = bash(
        STEPS[-1]["run"], **{"PYTHON": sys.executable, "PATHS": ".", "ARGS": "", "REPORT": ""} | runner | inputs
    )
    assert (done.returncode, Path("outputs").read_text()) == (status, f"verdict={verdict}\n")
    assert ("::error " in done.stdout) == bool(status)
    assert verdict.upper() in Path("summary").read_text()
    assert Path("my report.sarif").exists() == ("REPORT" in inputs)


@pytest.mark.unix
@pytest.mark.parametrize("scripts", ["bin", "Scripts"])
@pytest.mark.parametrize(("given", "extra"), [("a --strict", "[hdf5,jax]"), ("--like hf://a/b", "[hdf5,jax,remote]")])
def test_the_actions_steps_find_libpython_and_install_what_urls_need(tmp_path, given, extra, scripts):
    """A script that notes its calls stands in for Python, pip and the command."""
    for name in ("python/bin/python", f"tensorcheck/{scripts}/pip", f"tensorcheck/{scripts}/tensorcheck"):
        (program := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        program.write_text('#!/bin/bash\necho "$LD_LIBRARY_PATH ${@: -1}"')
        program.chmod(0o755)
    runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_ACTION_PATH": "/action", "GITHUB_OUTPUT": os.devnull}
    runner |= {"LD_LIBRARY_PATH": "/own"}
    values = {"PYTHON": f"{tmp_path}/python/bin/python", "INPUTS": given, "PATHS": ".", "ARGS": "", "REPORT": ""}
    values |= {"SCRIPTS": scripts}
    calls = [bash(step["run"], **runner, **{name: values[name] for name in step["env"]}).stdout for step in STEPS[1:]]
    last_arguments = f"{tmp_path}/tensorcheck", f"/action{extra}", "."
    assert "".join(calls).splitlines() == [f"{tmp_path}/python/lib:/own {last}" for last in last_arguments]


def test_the_hook_takes_weights_and_indexes():
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    taken = ["a/m.safetensors", "m.safetensors.index.fp16.json", "m.pt", "pytorch_model.bin.index.json", "a/.metadata"]
    taken += [f"pytorch_model{suffix}" for known in FORMATS for suffix in known.suffixes]
    others = ["config.json", "firmware.bin", "m.pt.txt"]
    assert [name for name in taken + others if re.search(hook["files"], name)] == taken


@pytest.mark.unix
@pytest.mark.parametrize(
    ("line", "offered"),
    [("sc", "scan"), ("scan --format sa", "sarif"), ("scan --ignore zer", "zero-hole"), ("rules dea", "dead-rows")],
)
def test_completion_in_bash(line, offered):
    done = bash(f"""
        eval "$(_TENSORCHECK_COMPLETE=bash_source tensorcheck)"
        COMP_WORDS=(tensorcheck {line}) COMP_CWORD={len(line.split())}
        _tensorcheck_completion tensorcheck
        echo "${{COMPREPLY[@]}}"
    """)
    assert done.stdout == f"{offered}\n"


def test_the_policy_in_the_docs(tmp_path):
    (policy := tmp_path / "p.toml").write_text((ROOT / "docs/policy.md").read_text().split("```")[1][len("toml") :])
    tensors = {"lm_head.weight": weights((4, 4)), "a.position_ids": np.arange(2000)}
    assert alarms(tensors, config=policy) == ["error missing-tensor"]
    assert alarms(tensors | {"model.layers.0.zero_conv.weight": np.zeros((2, 2), np.float32)}, config=policy) == []
