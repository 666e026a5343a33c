"""Describes what programs can rely on, as plain data, and says what a later description has lost."""

import ast
import dataclasses
import inspect
import tomllib
from inspect import Parameter
from pathlib import Path

import click
import yaml

import tensorcheck
from tensorcheck import npu, ops
from tensorcheck.cli import cli
from tests.files import run_json

ROOT = Path(__file__).parents[2]
BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def losses(pinned, current, place=""):
    """Says where `current` falls short of `pinned`. Tables and lists may grow, but for a list of what is required."""
    if place.endswith(" required"):
        yield from (f"{place} has gained {item!r}" for item in current if item not in pinned)
    elif isinstance(pinned, dict) and isinstance(current, dict):
        for key, value in pinned.items():
            inner = f"{place} {key}".strip()
            yield from losses(value, current[key], inner) if key in current else [f"{inner} is gone"]
    elif isinstance(pinned, list) and isinstance(current, list):
        yield from (f"{place} has lost {item!r}" for item in pinned if item not in current)
    elif is_signature(pinned) and is_signature(current):
        yield from (f"{place}: {problem}" for problem in signature_losses(pinned, current))
    elif pinned != current:
        yield f"{place} was {pinned!r}, and is {current!r}"


def is_signature(value):
    return isinstance(value, str) and value.startswith("def (")


def signature_losses(pinned, current):
    """Says which calls that suit the pinned signature would now fail, or mean something else."""
    before, after = parameters_of(pinned), parameters_of(current)
    for position, (name, old) in enumerate(before.items()):
        if name not in after:
            yield f"{name} is gone"
            continue
        new = after[name]
        is_looser = old.kind not in VARIADIC and new.kind == Parameter.POSITIONAL_OR_KEYWORD
        if new.kind != old.kind and not is_looser:
            yield f"{name} has become {new.kind.description}"
        if old.kind in (*BY_POSITION, Parameter.VAR_POSITIONAL) and list(after).index(name) != position:
            yield f"{name} has moved"
        if old.default is not Parameter.empty and new.default != old.default:
            yield f"{name} has lost its default of {old.default}"
    for name, new in after.items():
        if name not in before and new.default is Parameter.empty and new.kind not in VARIADIC:
            yield f"{name} is new and required"


def parameters_of(signature):
    """Reads what `signature_of` wrote. Each default stays as its source text."""
    arguments = ast.parse(f"def function{signature.removeprefix('def ')}: ...").body[0].args
    positional = [(argument, Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs]
    positional += [(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    keywords = [(argument, Parameter.KEYWORD_ONLY) for argument in arguments.kwonlyargs]
    rows = [
        *zip(positional, defaults, strict=True),
        ((arguments.vararg, Parameter.VAR_POSITIONAL), None),
        *zip(keywords, arguments.kw_defaults, strict=True),
        ((arguments.kwarg, Parameter.VAR_KEYWORD), None),
    ]
    return {
        argument.arg: Parameter(argument.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for (argument, kind), default in rows
        if argument
    }


def signature_of(function):
    """The signature without its annotations. A default that is not a literal is written as `...`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not Parameter.empty and not isinstance(default, int | float | str | tuple | None):
            default = ...
        parameters.append(Parameter(parameter.name, parameter.kind, default=default))
    return f"def {inspect.Signature(parameters)}"


def describe_python():
    return {
        module.__name__: {name: describe_export(getattr(module, name)) for name in sorted(module.__all__)}
        for module in (tensorcheck, ops, npu)
    }


def describe_export(export):
    if not inspect.isclass(export):
        return signature_of(export) if callable(export) else type(export).__name__
    if issubclass(export, BaseException):
        ancestors = [kind for kind in export.__mro__[1:] if issubclass(kind, Exception)]
        public = [kind for kind in ancestors if kind.__module__ == "builtins" or kind.__name__ in tensorcheck.__all__]
        return {"caught as": [kind.__name__ for kind in public]}
    facts = {}
    if export is not npu.NPUTensor:  # Only a VirtualNPU makes these, from internal parts.
        facts["constructor"] = signature_of(export)
    names = {name for name in dir(export) if not name.startswith("_")}
    if dataclasses.is_dataclass(export):
        facts["frozen"] = export.__dataclass_params__.frozen
        facts["fields"] = [field.name for field in dataclasses.fields(export) if not field.name.startswith("_")]
        names |= {*facts["fields"], "__bool__"}  # A report's truth value is its verdict.
    methods = {name for name in names if inspect.isfunction(getattr(export, name, None))}
    facts["attributes"] = sorted(names - methods - {"__bool__"})
    return facts | {name: signature_of(getattr(export, name)) for name in sorted(methods)}


def describe_commands():
    top = click.Context(cli, **cli.context_settings)
    commands = {"tensorcheck": describe_command(top)}
    for name in cli.list_commands(top):
        commands[name] = describe_command(click.Context(cli.get_command(top, name), parent=top))
    return commands


def describe_command(context):
    """Arguments go by their position and options by their flags, since no user sees click's names for them."""
    facts, required, position = {}, [], 0
    for parameter in context.command.get_params(context):
        if isinstance(parameter, click.Argument):
            position += 1
            names = [f"argument {position}"]
            entry = {"repeats": parameter.nargs == -1}
        else:
            names = sorted(parameter.opts + parameter.secondary_opts)
            entry = {"values": 0 if parameter.is_flag else parameter.nargs, "repeats": parameter.multiple}
        default = parameter.to_info_dict()["default"]
        entry["default"] = None if default in ((), []) else default
        if isinstance(parameter.type, click.Choice):
            entry["choices"] = list(parameter.type.choices)
        for name in names:
            synonyms = parameter.secondary_opts if name in parameter.secondary_opts else parameter.opts
            others = sorted(set(synonyms) & set(names) - {name})
            facts[name] = entry | {"also": others} if others else entry
        if parameter.required:
            required.append(names[0])
    return {"required": required} | facts


def describe_rules():
    return {
        rule["name"]: {"severity": rule["severity"], "thresholds": [limit["name"] for limit in rule["thresholds"]]}
        for rule in run_json("rules")["rules"]
    }


def describe_integrations():
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    inputs = action["inputs"]
    return {
        "action": {
            "inputs": {name: {"default": entry.get("default")} for name, entry in inputs.items()},
            "required": [name for name, entry in inputs.items() if entry.get("required")],
            "outputs": list(action["outputs"]),
        },
        "pre-commit hooks": [hook["id"] for hook in hooks],
        "package": {
            "name": project["name"],
            "scripts": list(project["scripts"]),
            "extras": [name for name in project["optional-dependencies"] if name != "dev"],
        },
    }


SURFACES = {
    "python": describe_python,
    "commands": describe_commands,
    "rules": describe_rules,
    "integrations": describe_integrations,
}
