"""KL(reference || other), between saved outputs or between the distributions of weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tensorcheck.dtypes import Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.formulas.histogram import PSEUDOCOUNT
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import KlInput, KlReport, WorstRow
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import KL_EXCEEDED, NOT_LOGITS
from tensorcheck.words import listed, nearest, number
from tensorcheck.workflows import weights
from tensorcheck.workflows.kl.histograms import compare_histograms
from tensorcheck.workflows.kl.rows import compare_rows, holds_probabilities
from tensorcheck.workflows.pairs import Pairs
from tensorcheck.workflows.reading import Reader
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.weights import Entry, Weights


@dataclass(frozen=True)
class Question:
    input: KlInput
    tensors: Sequence[str]  # globs
    exclude: Sequence[str]
    rename: Sequence[tuple[str, str]]
    mask: str | None
    max_mean: float | None
    bins: int


def kl(reference: str, other: str, question: Question, reader: Reader) -> KlReport:
    of_weights = question.input == "histogram"
    with ExitStack() as cleanup:
        arrays = [weights.load_npy(path, cleanup) for path in (reference, other)]
        a, b = (array or weights.load(path) for array, path in zip(arrays, (reference, other), strict=True))
        mask = _take_mask(a, b, question.mask)
        selection = Selection(question.tensors, question.exclude, "--tensor")
        if not of_weights:
            _keep_outputs(a, selection)
            _keep_outputs(b, selection)
        if any(arrays) or not of_weights:
            _pair_lone_tensors(a, b, selection, any(arrays))
        pairs = Pairs(a, b, selection, question.rename)
        if of_weights:
            tally, findings = compare_histograms(pairs.readable, question.bins, reader)
        else:
            tally, findings = compare_rows(pairs.readable, question.input, mask, reader)
        if question.input == "logits" and tally.summaries:
            findings += _misread(pairs, tally.summaries[0].worst[0], question.max_mean is not None)
    for summary in tally.summaries:
        if question.max_mean is not None and not summary.mean <= question.max_mean:
            problem = f"Its mean is {number(summary.mean)}, and --max-mean is {question.max_mean:g}"
            findings.append(KL_EXCEEDED.finding(problem, None, summary.name))
    gaps = [*pairs.not_checked, *_unpaired(pairs, reference, other, not of_weights or question.max_mean is not None)]
    if not tally.summaries and not pairs.findings and not any(gap.blocking for gap in gaps):
        gaps.append(NotChecked(path=None, reason="no row could be compared", blocking=True))
    return KlReport(
        reference=reference,
        other=other,
        input=question.input,
        max_mean=question.max_mean,
        tensors=tuple(tally.summaries),
        total=tally.total(),
        distribution=tally.distribution(),
        prefixes=pairs.prefixes,
        bins=question.bins if of_weights else None,
        pseudocount=PSEUDOCOUNT if of_weights else None,
        findings=(*pairs.findings, *findings),
        not_checked=tuple(gaps),
        npu=reader.device.npu_report(),
    )


def _misread(pairs: Pairs, row: WorstRow, is_gate: bool) -> Iterator[Finding]:
    for side in next(pair for pair in pairs.readable if pair[0].tensor.name == row.tensor):
        if holds_probabilities(side, row.row):
            problem, place = f"Row {row.row} holds probabilities", (side.member.path, side.tensor.name)
            yield NOT_LOGITS.finding(problem, *place, severity="error" if is_gate else None)


def _take_mask(a: Weights, b: Weights, name: str | None) -> Entry | None:
    if name is None or not a.entries:
        return None
    if name not in a.entries:
        raise TensorcheckError(f"--mask: {a.path} has no tensor {name!r}; {nearest(name, a.entries)}")
    if name in a.unreadable:
        raise TensorcheckError(f"--mask: the bytes of {name} are missing from {a.path}")
    b.entries.pop(name, None)
    return a.entries.pop(name)


def _keep_outputs(side: Weights, selection: Selection) -> None:
    """Token ids and losses are often saved beside the logits. What `--tensor` names is the user's own choice."""
    if selection.include:
        return
    tensors = [entry.tensor for entry in side.entries.values() if selection.covers(entry.tensor.name)]
    if 2 * sum(map(roles.is_weight, tensors)) > len(tensors):
        raise TensorcheckError(
            f"{side.path} holds weights, such as {next(filter(roles.is_weight, tensors)).name}, and not a model's "
            "outputs; use --input histogram, or `tensorcheck diff`"
        )
    least_rank = 2 if any(t.dtype.kind is Kind.FLOAT and len(t.shape) > 1 for t in tensors) else 1
    others = [
        t.name for t in tensors if t.dtype.kind is not Kind.FLOAT or len(t.shape) < least_rank or roles.is_mask(t)
    ]
    if 0 < len(others) < len(tensors):
        side.not_checked.append(NotChecked(path=side.path, reason=f"{listed(others)}: no logits", blocking=False))
        for name in others:
            del side.entries[name]


def _pair_lone_tensors(a: Weights, b: Weights, selection: Selection, has_npy: bool) -> None:
    """One tensor on each side needs no common name, and a .npy file has none to offer."""
    xs, ys = (
        list(side.entries if len(side.entries) == 1 else filter(selection.covers, side.entries)) for side in (a, b)
    )
    if len(xs) == len(ys) == 1 and xs[0] not in b.entries and ys[0] not in a.entries:
        side, old, new = (b, ys[0], xs[0]) if selection.covers(xs[0]) else (a, xs[0], ys[0])
        side.entries[new] = side.entries.pop(old)
        if not has_npy:
            reason = f"the names: {xs[0]} was paired with {ys[0]}, since each side has no other"
            side.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))
        side.unreadable |= {new} if old in side.unreadable else set()


def _unpaired(pairs: Pairs, reference: str, other: str, needs_all: bool) -> list[NotChecked]:
    """A gate that passes must have seen all of the reference."""
    sides = (pairs.only_in_a, other, needs_all), (pairs.only_in_b, reference, False)
    return [
        NotChecked(
            path=path,
            reason=f"it has no match for {listed(names)}" + "; use --tensor, --exclude or --rename" * blocking,
            blocking=blocking,
        )
        for names, path, blocking in sides
        if names
    ]
