"""Rules: pure functions from what was measured to findings, each beside its explanation."""

from dataclasses import dataclass

from tensorcheck.records import Finding, Severity


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    advice: str  # the likely cause, and what to do

    def finding(
        self, problem: str, path: str | None, tensor: str | None = None, index: tuple[int, ...] | None = None
    ) -> Finding:
        return Finding(
            rule=self.name,
            severity=self.severity,
            path=path,
            tensor=tensor,
            index=index,
            problem=problem,
            advice=self.advice,
        )
