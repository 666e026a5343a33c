"""Every rule, under the title of its module. Importing the modules registers their checks."""

from types import ModuleType

from tensorcheck.records import Finding, Flaw, Rule
from tensorcheck.rules import (
    adapters,
    cast,
    comparisons,
    configs,
    documents,
    expectations,
    finiteness,
    garbage,
    growth,
    holes,
    layers,  # noqa: F401
    losses,
    magnitudes,
    moments,
    names,
    operators,
    quantisation,
    repairs,
    resuming,
    shards,
    structure,
    untrained,
)
from tensorcheck.rules.subjects import each_checkpoint, each_codes, each_save, each_tensor, watchers

__all__ = ["each_checkpoint", "each_codes", "each_save", "each_tensor", "watchers"]  # once all have been listed


def _rules(module: ModuleType) -> list[Rule]:
    return [rule for rule in vars(module).values() if isinstance(rule, Rule)]


_OF_SCAN = (
    structure,
    shards,
    documents,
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
    cast,
)
SCAN_RULES = {rule.name: rule for module in _OF_SCAN for rule in _rules(module)}
# The rules for what is not the model itself.
DATA_RULES = {rule.name for module in (structure, shards, finiteness) for rule in _rules(module)}
STATE_RULES = DATA_RULES | {rule.name for module in (magnitudes, moments) for rule in _rules(module)}
COPY_RULES = SCAN_RULES.keys() - {rule.name for module in (expectations, cast) for rule in _rules(module)}
_OF_TIMELINE = growth, losses, resuming
POLICY_RULES = SCAN_RULES | {rule.name: rule for module in (*_OF_TIMELINE, repairs) for rule in _rules(module)}
CHAPTERS = {module.TITLE: _rules(module) for module in (*_OF_SCAN, *_OF_TIMELINE, repairs, comparisons, operators)}
# What these find went wrong in writing or copying a save, and says nothing of the training that went on.
_OF_DAMAGE = structure, shards, documents, configs, holes, resuming
DAMAGE_RULES = {rule.name for module in _OF_DAMAGE for rule in _rules(module)}


def finding_for(flaw: Flaw, path: str) -> Finding:
    return SCAN_RULES[flaw.rule].finding(flaw.problem, path, flaw.tensor, severity=flaw.severity, advice=flaw.advice)
