"""Programs that follow the manual of an earlier release still work. Mend the code, and not manual.toml."""

import builtins
import dataclasses
import inspect
import tomllib
from collections import defaultdict
from operator import attrgetter

import pytest
import yaml

import tensorcheck
from tensorcheck.cli import cli
from tests.files import run, run_json, strict_json
from tests.release.examples import MANUAL, ROOT, write_examples

PYTHON = MANUAL["python"]


def lost(pinned, current):
    """Gives the words of each entry that are gone."""
    missing = {key: set(words.split()) - set(current.get(key, ())) for key, words in pinned.items()}
    return {key: words for key, words in missing.items() if words}


@pytest.mark.parametrize("command", MANUAL["commands"])
def test_a_command_keeps_its_options(command):
    options = {flag: option for option in cli.commands[command].params for flag in option.opts + option.secondary_opts}
    for word in MANUAL["commands"][command].split():
        flag, equals, choices = word.removesuffix("...").partition("=")
        option = options[flag]
        assert option.is_flag != bool(equals), flag
        assert option.multiple or not word.endswith("..."), flag
        assert not choices or set(choices.split("|")) <= set(option.type.choices), flag


def gather_fields(value, path, fields):
    """Adds the keys of each object in `value` to `fields`, under paths such as `files[].tensors[]`."""
    if isinstance(value, dict):
        fields[path or "top"].update(value)
        for key, member in value.items():
            gather_fields(member, f"{path}.{key}" if path else key, fields)
    elif isinstance(value, list):
        for item in value:
            gather_fields(item, f"{path}[]", fields)


@pytest.mark.parametrize("command", MANUAL["json"])
def test_a_command_keeps_its_exit_statuses_and_fields(command, tmp_path):
    write_examples(tmp_path)
    fields = defaultdict(set)
    for line, status in MANUAL["json"][command]["statuses"].items():
        done = run(*line.split(), cwd=tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), f"{line}\n{done.stderr}"
        if line.endswith("jsonl"):
            for record in map(strict_json, done.stdout.splitlines()):
                gather_fields(record, record["type"], fields)
        elif done.stdout:
            gather_fields(strict_json(done.stdout), "", fields)
    assert lost(MANUAL["json"][command]["fields"], fields) == {}


def test_rules_keep_their_names_severities_and_thresholds():
    by_severity, thresholds = defaultdict(list), {}
    for rule in run_json("rules")["rules"]:
        by_severity[rule["severity"]].append(rule["name"])
        thresholds[rule["name"]] = [threshold["name"] for threshold in rule["thresholds"]]
    assert lost(MANUAL["rules"], by_severity) == lost(MANUAL["thresholds"], thresholds) == {}


@pytest.mark.parametrize("call", PYTHON["calls"], ids=lambda call: call.partition("(")[0])
def test_a_function_takes_the_same_calls(call):
    name, _, parameters = call.removesuffix(")").partition("(")
    before = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters
    after = inspect.signature(attrgetter(name)(tensorcheck)).parameters
    for position, old in enumerate(before.values()):
        new = after[old.name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD), old.name
        assert old.kind >= old.KEYWORD_ONLY or list(after).index(old.name) == position, old.name
        assert old.default in (old.empty, new.default), old.name
    added = [after[name] for name in after.keys() - before.keys()]
    assert all(new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD) for new in added)


def test_records_keep_their_members():
    kinds = {name: attrgetter(name)(tensorcheck) for name in PYTHON["members"]}
    members = {name: [*dir(kind), *getattr(kind, "__dataclass_fields__", ())] for name, kind in kinds.items()}
    assert lost(PYTHON["members"], members) == {}
    assert lost(dict.fromkeys(PYTHON["reports"].split(), PYTHON["of-each-report"]), members) == {}
    for name in kinds.keys() - {"GuardResult", "npu.NPUTensor", "npu.VirtualNPU"}:
        assert dataclasses.is_dataclass(kinds[name]), name
        assert kinds[name].__dataclass_params__.frozen, name


def test_errors_are_caught_as_before():
    for name, parent in PYTHON["errors"].items():
        assert issubclass(getattr(tensorcheck, name), getattr(builtins, parent, None) or getattr(tensorcheck, parent))


def test_the_package_the_action_and_the_hook_keep_their_names():
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    current = {
        "action-inputs": action["inputs"],
        "action-outputs": action["outputs"],
        "hooks": [hook["id"] for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())],
        "package": [project["name"]],
        "scripts": project["scripts"],
        "extras": project["optional-dependencies"],
    }
    assert lost(MANUAL["installation"], current) == {}
