"""Loads a model with its own library, runs it in the memory of a layer, and says where it goes wrong.

`saved.py` makes a module of a checkpoint, with weights that `lazy.py` reads only while they are used. `trial.py` runs
and judges that, and `comparison.py` holds each layer to a reference's. This file imports no torch until it has to.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.pair import load_side
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import policy_file
from tensorcheck.commands.diff import diff
from tensorcheck.commands.diff.documents import compare_documents
from tensorcheck.commands.probe.onnx import check_graph
from tensorcheck.commands.probe.options import ProbeOptions
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.errors import OptionError, missing_extra
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.formats.registry import ONNX
from tensorcheck.records import Finding, NotChecked, Role
from tensorcheck.records.comparisons import Allowance
from tensorcheck.records.probing import ProbeReport
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.structure import crc_findings
from tensorcheck.storage.urls import public

# Of these rules of a scan, the loader has the last word.
LEFT_TO_THE_LOADER = "config-mismatch", "missing-head", "wrapper-prefix", "untied-head"
COARSEST = 0.3  # the relative error of a weight that a sound quantisation may have


def probe(model: Any, reference: Any, options: ProbeOptions, ignore: Sequence[str], reader: Reader) -> ProbeReport:
    """Probes a path or a live module. A saved model is scanned first, since a run does not use every value."""
    if reference is None and (options.adapter or options.max_mean is not None):
        raise OptionError(f"{'--adapter' if options.adapter else '--max-mean'} goes only with --against")
    policy = policy_file.for_comparisons(ignore)
    own, wanted = (load_model(side) if isinstance(side, str) else side for side in (model, reference))
    saved = [side for side in (own, wanted) if isinstance(side, Combined)]
    findings = [finding for side in saved for finding in side.findings]
    gaps = [gap for side in saved for gap in side.not_checked]
    reports = []
    if all(side.is_sound for side in saved):
        if isinstance(own, Combined):
            findings += _scan(own, reader, gaps)
        if len(saved) == 2:
            names = "the reference", "this model"
            compared = compare_documents(load_side(wanted), load_side(own), names, Selection(), reader)
            findings, gaps = findings + compared.findings, gaps + compared.gaps
        if saved:
            to_read = sum(side.size for side in saved) + saved[0].size * len(saved)  # the model runs more than once
            reader.counter.total = reader.counter.done + to_read
        reports = list(_probe_parts(own, wanted, options, policy, reader, gaps))
        for side in saved:
            findings += crc_findings(reader.verify(side.readable))
    report = _joined(reports, findings, gaps)
    kept, suppressed = policy.judge(report.findings)
    report = replace(
        report,
        model=_name_of(model),
        reference=None if reference is None else _name_of(reference),
        findings=kept,
        suppressed=suppressed,
        npu=reader.npu_report(),
    )
    if report.passed and not reports:  # it holds none, or the damage that stopped it is ignored
        gap = NotChecked(path=report.model, reason="no model could be run", blocking=True)
        return replace(report, not_checked=(*report.not_checked, gap))
    return report


def _scan(model: Combined, reader: Reader, gaps: list[NotChecked]) -> list[Finding]:
    """Gives the errors that a scan finds."""
    scanner = Scanner(reader, Cache(None), Selection(), Policy())
    reports = [report for _, report in scanner.scan_found([part.group for _, part in model.parts if part.group])]
    gaps += (gap for report in reports for gap in report.not_checked if gap.blocking)
    errors = (finding for report in reports for finding in report.findings if finding.severity == "error")
    return [finding for finding in errors if finding.rule not in LEFT_TO_THE_LOADER]


def _probe_parts(
    model: Any, reference: Any, options: ProbeOptions, policy: Policy, reader: Reader, gaps: list[NotChecked]
) -> Iterator[tuple[str, ProbeReport]]:
    """Probes each component of a folder against the reference's at the same place. It adds the others to `gaps`."""
    parts, references = _parts_of(model), {} if reference is None else _parts_of(reference)
    if reference is None and all(map(_is_a_graph, parts.values())):
        yield from ((place, check_graph(graph.path)) for place, graph in parts.items())
        return
    if len(parts) == 1 and references:
        references = dict.fromkeys(parts, references.get("", next(iter(references.values()))))
    try:
        from tensorcheck.commands.probe.documents import offline_and_quiet
        from tensorcheck.commands.probe.models import probe_one
        from tensorcheck.commands.probe.saved import SavedModel
    except ImportError:
        raise missing_extra("probe", "probe") from None
    device = f"cuda:{getattr(reader.device, 'ordinal', 0)}" if reader.device.name == "cuda" else "cpu"

    def opened(part: Any, stand_in: Any = None) -> Any:
        other = stand_in if isinstance(stand_in, SavedModel) else None
        return SavedModel(part, reader, device, other) if isinstance(part, Checkpoint) else part

    def lacks_a_config(side: Any) -> bool:
        return isinstance(side, SavedModel) and not side.is_described

    not_run, has_run = {}, False
    for place, part in parts.items():
        wanted = opened(references.get(place))
        own = opened(part, wanted)
        if _is_a_graph(part) or _is_a_graph(references.get(place)):
            not_run[_path_of(part)] = "an ONNX graph is not run, so it cannot be compared"
        elif lacks_a_config(own) and lacks_a_config(wanted) and len(parts) > 1:
            yield place, _by_its_weights(own.path, wanted.path, options, reader)
        elif lacks_a_config(own) or lacks_a_config(wanted):
            not_run[_path_of(part)] = "no config.json says which model it is; give --against one that has it"
        elif reference is not None and wanted is None:
            gaps.append(NotChecked(path=_path_of(part), reason="the reference has no such part", blocking=True))
        else:
            has_run = True
            with offline_and_quiet():
                report = probe_one(own, wanted, options, reader, partial(_is_kept, policy, place))
            yield place, report
    gaps += (NotChecked(path=path, reason=reason, blocking=not has_run) for path, reason in not_run.items())
    gaps += (
        NotChecked(path=_path_of(part), reason="the model has no such part", blocking=True)
        for place, part in references.items()
        if place not in parts and not _is_a_graph(part) and (place or not lacks_a_config(opened(part)))
    )


def _is_kept(policy: Policy, place: str, finding: Finding) -> bool:
    kept, _ = policy.judge([_in_component(place, finding)])
    return bool(kept)


def _in_component(place: str, finding: Finding) -> Finding:
    return replace(finding, tensor=finding.tensor and place + finding.tensor)


def _by_its_weights(path: str, reference: str, options: ProbeOptions, reader: Reader) -> ProbeReport:
    """Compares a part that no library runs, such as the last layer of a sentence-transformers model."""
    allowance = Allowance(max_rel_l2=COARSEST if options.max_mean is None else math.inf)
    report = diff(reference, path, allowance, Selection(), (), None, (), reader)
    findings = tuple(replace(finding, path=finding.path or path) for finding in report.findings)
    gap = NotChecked(path=path, reason="its outputs: it is not run, so only its weights were compared", blocking=False)
    return ProbeReport(model=path, findings=findings, not_checked=(*report.not_checked, gap))


def _parts_of(model: Any) -> dict[str, Any]:
    if not isinstance(model, Combined):
        return {"": model}
    return {place: part for place, part in model.parts if part.role is Role.WEIGHTS or len(model.parts) == 1}


def _path_of(part: Any) -> str | None:
    return part.path if isinstance(part, Checkpoint) else None


def _is_a_graph(part: Any) -> bool:
    return isinstance(part, Checkpoint) and any(file.format is ONNX for file in part.files)


def _joined(reports: Sequence[tuple[str, ProbeReport]], findings: list[Finding], gaps: list[NotChecked]) -> ProbeReport:
    """Joins the reports of a pipeline's components. A layer's name begins with its component's."""
    ran = [report for _, report in reports if report.architecture]
    whole = ran[0] if len(ran) == 1 else ProbeReport(model="", findings=(), not_checked=())
    if len(ran) > 1:
        whole = replace(whole, architecture=", ".join(str(report.architecture) for report in ran), dtype=ran[0].dtype)
    known = {finding.rule for finding in findings if finding.severity == "error"}
    for place, report in reports:
        fresh = (own for own in report.findings if own.rule not in known)  # one cause gives one finding
        findings = findings + [_in_component(place, own) for own in fresh]
        gaps = gaps + list(report.not_checked)
    layers = tuple(replace(layer, name=place + layer.name) for place, report in reports for layer in report.layers)
    return replace(
        whole, findings=tuple(dict.fromkeys(findings)), not_checked=tuple(dict.fromkeys(gaps)), layers=layers
    )


def _name_of(model: Any) -> str:
    return public(model) if isinstance(model, str) else f"{type(model).__name__} in memory"
