"""Compares the configs, tokenizers and templates of two models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.documents import with_documents
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.results import measured
from tensorcheck.execution.run import Reader
from tensorcheck.records import Finding, NotChecked, TensorReport
from tensorcheck.records.comparisons import DiffReport
from tensorcheck.records.documents import Change, Kind
from tensorcheck.records.tensors import Tensor


class ComparedDocuments(NamedTuple):
    kinds: list[Kind]  # of document that both sides have
    changes: list[Change]  # in those
    findings: list[Finding]
    gaps: list[NotChecked]  # such as what only one side has


def with_documents_compared(
    report: DiffReport, a: Combined, b: Combined, selection: Selection, reader: Reader
) -> DiffReport:
    compared = compare_documents(a, b, ("A", "B"), selection, reader)
    return replace(
        report,
        documents=tuple(dict.fromkeys(compared.kinds)),
        changes=tuple(compared.changes),
        findings=tuple(dict.fromkeys((*report.findings, *compared.findings))),
        not_checked=tuple(dict.fromkeys((*report.not_checked, *compared.gaps))),
    )


def compare_documents(
    a: Combined, b: Combined, names: tuple[str, str], selection: Selection, reader: Reader
) -> ComparedDocuments:
    kinds, changes, findings, gaps = list[Kind](), list[Change](), list[Finding](), list[NotChecked]()
    for place, x, y in _parts(a, b, selection):
        for side, other in (x, y), (y, x):
            findings += side.findings
            gaps += side.not_checked
            known = {*other.documents.kinds, *other.documents.unreadable}
            if lone := ", ".join(kind for kind in side.documents.kinds if kind not in known):
                reason = f"its {lone}, which the other side lacks"
                gaps.append(NotChecked(path=side.path, reason=reason, blocking=False))
        if common := [kind for kind in x.documents.kinds if kind in y.documents.kinds]:
            kinds += common
            own_changes, results = _compare(x, y, names, reader)
            changes += (change._replace(place=place) for change in own_changes)
            findings += (result for result in results if isinstance(result, Finding))
            gaps += (result for result in results if isinstance(result, NotChecked))
    return ComparedDocuments(kinds, changes, findings, gaps)


def _parts(a: Combined, b: Combined, selection: Selection) -> Iterator[tuple[str, Checkpoint, Checkpoint]]:
    """Gives the checkpoints that lie at the same place of each side, with only the findings of their documents."""
    others = dict(b.parts)
    for place, part in dict(a.parts).items():
        if place in others and any(
            selection.covers(place + name) for side in (part, others[place]) for name in side.tensors
        ):
            x, y = (with_documents(side.but(findings=(), not_checked=())) for side in (part, others[place]))
            yield place, x, y


def _compare(
    a: Checkpoint, b: Checkpoint, names: tuple[str, str], reader: Reader
) -> tuple[list[Change], list[Finding | NotChecked]]:
    from tensorcheck.rules.descriptions import Comparison  # which bare weights do without

    def statistics(tensor: Tensor) -> TensorReport | None:
        return measured(tensor, reader) if tensor.is_readable else None

    of_a, of_b = (list(side.quantised.applied_to(side.tensors).values()) for side in (a, b))
    return Comparison(a.documents, b.documents, names, b.path, of_a, of_b, statistics).run("error")
