"""What a user has decided about the rules."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from tensorcheck.dtypes import DType
from tensorcheck.paths import slashed
from tensorcheck.records import Finding, NotChecked, Report, Severity, Suppressed, Threshold
from tensorcheck.words import matcher, matches


@dataclass(frozen=True)
class Settings:
    """What may differ from tensor to tensor."""

    severities: Mapping[str, Severity | Literal["off"]] = field(default_factory=dict)
    limits: Mapping[Threshold, float] = field(default_factory=dict)
    dtypes: tuple[DType, ...] | None = None  # that are allowed

    def limit(self, threshold: Threshold) -> float:
        return self.limits.get(threshold, threshold.default)

    def under(self, other: "Settings") -> "Settings":
        """Gives these settings, with the other's in their place where it has any."""
        severities, limits = {**self.severities, **other.severities}, {**self.limits, **other.limits}
        return Settings(severities, limits, other.dtypes or self.dtypes)


@dataclass(frozen=True)
class TensorScope:
    globs: tuple[str, ...]
    settings: Settings

    @cached_property
    def covers(self) -> Callable[[str], object]:
        return matcher(*self.globs)


class Ignore(NamedTuple):
    """A rule that is ignored for the tensors that the globs match, or the paths of findings about no tensor."""

    rule: str
    globs: tuple[str, ...]
    reason: str

    def covers(self, finding: Finding) -> bool:
        if finding.rule != self.rule:
            return False
        if finding.tensor is not None:
            return matches(finding.tensor, *self.globs)
        return self.covers_path(finding.path)

    def covers_path(self, path: str | None) -> bool:
        return matches(slashed(path or ""), *map(slashed, self.globs))


@dataclass(frozen=True)
class Policy:
    path: str | None = None
    strict: bool = False
    cast: DType | None = None
    like: str | None = None
    base: str | None = None
    required: tuple[str, ...] = ()
    everywhere: Settings = Settings()
    scopes: tuple[TensorScope, ...] = ()  # a later one wins
    ignores: tuple[Ignore, ...] = ()
    not_applied: tuple[NotChecked, ...] = ()  # of a policy that came with a checkpoint

    def settings(self, tensor: str | None) -> Settings:
        settings = self.everywhere
        for scope in self.scopes:
            if tensor is not None and scope.covers(tensor):
                settings = settings.under(scope.settings)
        return settings

    def fails_on(self, finding: Finding) -> bool:
        return Report(findings=(), not_checked=(), strict=self.strict).fails_on(finding)

    def weigh(self, gap: NotChecked) -> NotChecked:
        """What a rule could not decide blocks nothing if that rule is ignored or off."""
        is_ignored = any(ignore.rule == gap.rule and ignore.covers_path(gap.path) for ignore in self.ignores)
        is_off = gap.rule is not None and self.everywhere.severities.get(gap.rule) == "off"
        return replace(gap, blocking=False) if is_ignored or is_off else gap

    def judge(self, findings: Iterable[Finding]) -> tuple[tuple[Finding, ...], tuple[Suppressed, ...]]:
        """Gives the findings that stand, and counts the others. A note is about healthy data, so it stays a note."""
        kept, dropped = [], []
        for finding in findings:
            severity = self.settings(finding.tensor).severities.get(finding.rule)
            ignore = next((ignore for ignore in self.ignores if ignore.covers(finding)), None)
            if severity and severity != "off" and finding.severity != "note":
                changed = replace(finding, severity=severity)
                finding = replace(changed, was_lowered=self.fails_on(finding) and not self.fails_on(changed))
            if ignore or severity == "off":
                reason, would_fail = ignore.reason if ignore else "turned off", self.fails_on(finding)
                dropped.append(Suppressed(rule=finding.rule, reason=reason, count=1, would_fail=would_fail))
            else:
                kept.append(finding)
        return tuple(kept), add_up(dropped)


def add_up(items: Iterable[Suppressed]) -> tuple[Suppressed, ...]:
    totals: dict[tuple[str, str], Suppressed] = {}
    for item in items:
        if earlier := totals.get((item.rule, item.reason)):
            item = replace(item, count=earlier.count + item.count, would_fail=earlier.would_fail or item.would_fail)
        totals[item.rule, item.reason] = item
    return tuple(totals.values())
