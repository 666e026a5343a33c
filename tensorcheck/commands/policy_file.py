"""Reads a policy from TOML, and from the options that stand in for parts of it."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from tensorcheck import system
from tensorcheck.dtypes import DTYPES, DType, dtype_named
from tensorcheck.errors import PolicyError
from tensorcheck.paths import is_url, join
from tensorcheck.records import NotChecked, Rule, Threshold
from tensorcheck.rules.cast import CAST_OVERFLOW, TARGETS
from tensorcheck.rules.catalog import POLICY_RULES, RULES
from tensorcheck.rules.expectations import OUT_OF_BOUNDS, UNLIKE_REFERENCE
from tensorcheck.rules.policy import Ignore, Policy, Settings, TensorScope
from tensorcheck.words import listed, nearest, plainly

OWN_FILE, PYPROJECT = "tensorcheck.toml", "pyproject.toml"
VERSION = 1
MAX_BYTES, MAX_DEPTH = 1_000_000, 1000
SEVERITIES = "error", "warning", "note", "off"
SETTINGS_KEYS = "rules", "dtypes", *(bound.name for bound in OUT_OF_BOUNDS.thresholds)
KEYS = "version", "strict", "cast", "like", "required", "tensors", "ignore", *SETTINGS_KEYS
KINDS = {bool: "true or false", str: "text in quotes", int | float: "a number"}
Item = TypeVar("Item")


def discover() -> Policy:
    """Reads the nearest policy, from the working directory up to the top of its repository.

    One in a checkpoint's own folder may have come with a download, so it only tightens the next one above it.
    """
    trusted, others = Policy(), []
    for path in _policies_around():
        from tensorcheck.checkpoints.protected import is_a_checkpoints_folder

        if not is_a_checkpoints_folder(os.path.dirname(path) or os.curdir):
            trusted = read(path)
            break
        others.append(read(path))
    return reduce(_tightened, reversed(others), trusted)


def _tightened(trusted: Policy, other: Policy) -> Policy:
    """Adds to a policy all that another makes stricter, and lists the rest as not applied."""
    loosened = [f"an ignore of {ignore.rule}" for ignore in other.ignores]
    scopes = tuple(TensorScope(scope.globs, _stricter(scope.settings, trusted, loosened)) for scope in other.scopes)
    everywhere = trusted.everywhere.under(_stricter(other.everywhere, trusted, loosened))
    reason = (
        f"what it loosens ({listed(list(dict.fromkeys(loosened)))}), since it lies in a checkpoint's own folder; "
        "name it with --config to apply that"
    )
    gaps = [NotChecked(path=other.path, reason=reason, blocking=False)] if loosened else []
    return replace(
        trusted,
        path=other.path,
        strict=trusted.strict or other.strict,
        cast=trusted.cast or other.cast,
        like=trusted.like or other.like,
        required=trusted.required + other.required,
        everywhere=everywhere,
        scopes=trusted.scopes + scopes,
        not_applied=(*trusted.not_applied, *gaps),
    )


def _stricter(settings: Settings, trusted: Policy, loosened: list[str]) -> Settings:
    """Keeps the settings that ask at least as much as the trusted policy does of any tensor."""
    standing = [trusted.everywhere, *(trusted.everywhere.under(scope.settings) for scope in trusted.scopes)]
    severities = {rule: severity for rule, severity in settings.severities.items() if severity == "error"}
    loosened += (
        f"{rule} = {severity}"
        for rule, severity in settings.severities.items()
        if severity not in ("error", POLICY_RULES[rule].severity)
    )
    limits = {}
    for threshold, value in settings.limits.items():
        strictest = max if threshold.higher_is_stricter else min
        if value == strictest(value, *(other.limit(threshold) for other in standing)):
            limits[threshold] = value
        else:
            loosened.append(f"{threshold.name} = {value:g}")
    dtypes = settings.dtypes
    if dtypes and any(other.dtypes and not set(dtypes) <= set(other.dtypes) for other in standing):
        loosened.append("dtypes")
        dtypes = None
    return Settings(severities, limits, dtypes)


def _policies_around() -> Iterator[str]:
    with suppress(FileNotFoundError):  # the working directory is gone
        names = os.getcwd().rstrip(os.sep).split(os.sep)
        for folder in (os.sep.join(names[:depth]) + os.sep for depth in range(len(names), 0, -1)):
            if os.path.lexists(folder + OWN_FILE):
                yield os.path.relpath(folder + OWN_FILE)
            elif os.path.isfile(folder + PYPROJECT) and _has_a_section(os.path.relpath(folder + PYPROJECT)):
                yield os.path.relpath(folder + PYPROJECT)
            if os.path.lexists(folder + ".git"):
                break


def _has_a_section(path: str) -> bool:
    with _inside(path):
        text = _text(path)
        return "tensorcheck" in text.lower() and _section(_parse(text)) is not None


def read(path: str) -> Policy:
    with _inside(path):
        document = _parse(_text(path))
        section, stray = _section(document), [key for key in document if plainly(key) in KEYS]
        if section is None and os.path.basename(path) == PYPROJECT:
            raise PolicyError("it has no [tool.tensorcheck]")
        if section is not None and stray:
            raise PolicyError(f"{stray[0]} stands outside [tool.tensorcheck]; move it there")
        return _policy(document if section is None else section, path)


def load(
    source: str | Policy | None,
    strict: bool | None,
    ignore: Iterable[str],
    cast: str | None = None,
    like: str | None = None,
    base: str | None = None,
) -> Policy:
    """Gives the policy of a job. `source` is a policy or its file, and the other arguments win over it."""
    policy = read(source) if isinstance(source, str) else source or Policy()
    ignores = _ignores(ignore, POLICY_RULES)
    with _inside("--cast"):
        target = policy.cast if cast is None else _dtype(cast, TARGETS)
    asked_for = {rule.name for rule, option in ((CAST_OVERFLOW, cast), (UNLIKE_REFERENCE, like)) if option is not None}
    severities = {k: v for k, v in policy.everywhere.severities.items() if v != "off" or k not in asked_for}
    return replace(
        policy,
        everywhere=replace(policy.everywhere, severities=severities),
        strict=policy.strict if strict is None else strict,
        cast=target,
        like=policy.like if like is None else like,
        base=base,
        ignores=ignores + policy.ignores,
    )


def for_comparisons(ignore: Iterable[str]) -> Policy:
    """Gives the policy of `diff` and `probe`, which read no file, and may ignore any rule."""
    return Policy(ignores=_ignores(ignore, RULES))


def _ignores(options: Iterable[str], rules: Collection[str]) -> tuple[Ignore, ...]:
    with _inside("--ignore"):
        parts = (text.partition(":") for text in options)
        return tuple(
            Ignore(_choice(rule, rules, "rule"), (glob if colon else "*",), "--ignore") for rule, colon, glob in parts
        )


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PolicyError(system.explain(error)) from None
    except UnicodeDecodeError:
        raise PolicyError("it is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise PolicyError(f"it is longer than {MAX_BYTES:,} characters")
    return text


def _parse(text: str) -> dict[str, Any]:
    import tomllib

    if any(part.count(".") > MAX_DEPTH for part in re.split("[,\n]", text)):  # Python 3.11 takes quadratic time
        raise PolicyError(f"it has a key of more than {MAX_DEPTH:,} parts")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"it is not valid TOML: {error}") from None


def _section(document: dict[str, Any]) -> Any:
    tools = next((table for key, table in document.items() if plainly(key) == "tool" and isinstance(table, dict)), {})
    return next((table for key, table in tools.items() if plainly(key) == "tensorcheck"), None)


def _policy(given: Any, path: str) -> Policy:
    if isinstance(given, dict) and given.get("version", VERSION) != VERSION:
        raise PolicyError(f"it has version {given['version']!r}, and this tensorcheck reads version {VERSION}")
    table = _table(given, KEYS)
    cast, like = _get(table, "cast", str), _get(table, "like", str)
    with _inside("cast"):
        target = None if cast is None else _dtype(cast, TARGETS)
    return Policy(
        path=path,
        strict=bool(_get(table, "strict", bool)),
        cast=target,
        like=like if like is None or is_url(like) else join(os.path.dirname(path), os.path.expanduser(like)),
        required=_texts(table, "required"),
        everywhere=_settings(table),
        scopes=tuple(_entries(table, "tensors", _scope)),
        ignores=tuple(_entries(table, "ignore", _ignore)),
    )


def _scope(given: Any) -> TensorScope:
    table = _table(given, ("match", *SETTINGS_KEYS), needs=("match",))
    return TensorScope(_texts(table, "match"), _settings(table))


def _ignore(given: Any) -> Ignore:
    if isinstance(given, str):
        raise PolicyError(f"write a table with a reason, as in {{ rule = {given!r}, reason = '...' }}")
    table = _table(given, ("rule", "match", "reason"), needs=("rule", "reason"))
    globs = _texts(table, "match") if "match" in table else ("*",)
    return Ignore(_choice(_get(table, "rule", str), POLICY_RULES, "rule"), globs, _get(table, "reason", str))


def _settings(table: dict[str, Any]) -> Settings:
    severities: dict[str, Any] = {}
    limits = _limits(table, OUT_OF_BOUNDS)
    with _inside("rules"):
        rules = _table(table.get("rules", {}), POLICY_RULES, noun="rule")
    for name, given in rules.items():
        with _inside(f"rules.{name}"):
            keys = "severity", *(threshold.name for threshold in POLICY_RULES[name].thresholds)
            entry = _table(given if isinstance(given, dict) else {"severity": given}, keys)
            limits |= _limits(entry, POLICY_RULES[name])
            if "severity" in entry:
                word = _get(entry, "severity", str)
                severities[name] = "warning" if plainly(word) == "warn" else _choice(word, SEVERITIES, "severity")
    names = _texts(table, "dtypes")
    with _inside("dtypes"):
        if "dtypes" in table and not names:
            raise PolicyError("an empty list would allow no tensor")
        return Settings(severities, limits, tuple(_dtype(name, DTYPES.values()) for name in names) or None)


def _limits(table: dict[str, Any], rule: Rule) -> dict[Threshold, float]:
    limits = {}
    for threshold in rule.thresholds:
        if threshold.name in table:
            value = _get(table, threshold.name, int | float)
            if not value >= threshold.least:
                raise PolicyError(f"{threshold.name} must be {threshold.least:g} or more, not {value}")
            limits[threshold] = float(value) if value < 1e308 else math.inf
    return limits


def _table(given: Any, keys: Collection[str], needs: Iterable[str] = (), noun: str = "key") -> dict[str, Any]:
    """Checks a table's keys, and gives it with each in its usual spelling."""
    if not isinstance(given, dict):
        raise PolicyError(f"it must be a table, not {given!r:.60}")
    table: dict[str, Any] = {}
    for key, value in given.items():
        name = _choice(key, keys, noun)
        if name in table:
            raise PolicyError(f"{name} is given twice")
        table[name] = value
    for key in needs:
        if not table.get(key):
            raise PolicyError(f"it needs a {key}")
    return table


def _get(table: dict[str, Any], key: str, kind: Any) -> Any:
    value = table.get(key)
    if value is not None and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        raise PolicyError(f"{key} must be {KINDS[kind]}, not {value!r:.60}")
    return value


def _items(table: dict[str, Any], key: str) -> list[Any]:
    """Gives a list, for which one item may stand by itself."""
    value = table.get(key, [])
    return value if isinstance(value, list) else [value]


def _texts(table: dict[str, Any], key: str) -> tuple[str, ...]:
    return tuple(_get({key: item}, key, str) for item in _items(table, key))


def _entries(table: dict[str, Any], key: str, convert: Callable[[Any], Item]) -> Iterator[Item]:
    for number, entry in enumerate(_items(table, key), 1):
        with _inside(f"[[{key}]] number {number}"):
            yield convert(entry)


def _choice(word: str, known: Collection[str], noun: str) -> str:
    name = plainly(word)
    if name not in known:
        raise PolicyError(f"unknown {noun} {word!r}; {nearest(name, known)}")
    return name


def _dtype(name: str, allowed: Collection[DType]) -> DType:
    dtype = dtype_named(name)
    if dtype and dtype in allowed:
        return dtype
    names = [dtype.name for dtype in allowed]
    if close := [known for known in names if known.startswith(name.upper().replace("FP", "F") + "_")]:
        raise PolicyError(f"{name!r} could be any of {', '.join(close)}; name one")
    if dtype:
        raise PolicyError(f"{dtype.name} is not allowed here; choose from {', '.join(names)}")
    raise PolicyError(f"unknown dtype {name!r}; {nearest(name.upper(), names)}")


@contextmanager
def _inside(place: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{place}: {error}") from None
