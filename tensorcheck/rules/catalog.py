"""Every rule, under the title of its module. Importing the modules registers their checks."""

from types import ModuleType

from tensorcheck.records import Breach, Cause, Finding, Flaw, Rule
from tensorcheck.rules import (
    adapters,
    cast,
    comparisons,
    configs,
    descriptions,
    documents,
    expectations,
    finiteness,
    garbage,
    growth,
    holes,
    layers,
    losses,
    magnitudes,
    moments,
    names,
    operators,
    probing,
    quantisation,
    repairs,
    resuming,
    running,
    shards,
    structure,
    tokenizers,
    tokens,
    untrained,
)
from tensorcheck.rules.contexts import each_checkpoint, each_codes, each_file, each_save, each_tensor

__all__ = ["each_checkpoint", "each_codes", "each_file", "each_save", "each_tensor"]  # once all have been listed


def _rules(*modules: ModuleType) -> dict[str, Rule]:
    return {rule.name: rule for module in modules for rule in vars(module).values() if isinstance(rule, Rule)}


_OF_SCAN = (
    structure,
    shards,
    documents,
    tokens,
    configs,
    finiteness,
    magnitudes,
    moments,
    garbage,
    quantisation,
    holes,
    untrained,
    names,
    adapters,
    expectations,
    descriptions,
    tokenizers,
    cast,
)
_OF_TIMELINE = growth, losses, resuming
_ALL = *_OF_SCAN, *_OF_TIMELINE, repairs, comparisons, operators, running, probing
SCAN_RULES = _rules(*_OF_SCAN)
POLICY_RULES = _rules(*_OF_SCAN, *_OF_TIMELINE, repairs)
RULES = _rules(*_ALL)
CHAPTERS = {module.TITLE: list(_rules(module).values()) for module in _ALL}

# Checks run in the order of their modules here, whichever was imported first.
_PLACES = {module.__name__: place for place, module in enumerate((*_OF_SCAN, layers, *_OF_TIMELINE))}
for _checks in each_tensor, each_codes, each_file, each_checkpoint, each_save:
    _checks.sort(key=lambda check: _PLACES[check.__module__])


def finding_for(flaw: Flaw, path: str) -> Finding:
    cause = Cause.CUT_SHORT if flaw.rule is Breach.TRUNCATED else flaw.cause
    return SCAN_RULES[flaw.rule].finding(
        flaw.problem, flaw.path or path, flaw.tensor, severity=flaw.severity, advice=flaw.advice, cause=cause
    )
