"""Applies a policy that came with a checkpoint, as far as it makes the gate stricter."""

from dataclasses import replace

from tensorcheck.records import NotChecked, Threshold
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.policy import Policy, Settings, TensorScope
from tensorcheck.words import listed


def tightened(trusted: Policy, other: Policy) -> Policy:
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
        if all(_is_as_strict(threshold, value, other.limit(threshold)) for other in standing):
            limits[threshold] = value
        else:
            loosened.append(f"{threshold.name} = {value:g}")
    dtypes = settings.dtypes
    if dtypes and any(other.dtypes and not set(dtypes) <= set(other.dtypes) for other in standing):
        loosened.append("dtypes")
        dtypes = None
    return Settings(severities, limits, dtypes)


def _is_as_strict(threshold: Threshold, value: float, standing: float) -> bool:
    return value >= standing if threshold.higher_is_stricter else value <= standing
