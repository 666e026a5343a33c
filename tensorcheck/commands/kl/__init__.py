"""KL(reference || other), between saved outputs or between the distributions of weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pairs, Side, load_side, name_of, pair_lone_tensors
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.kl.histograms import compare_histograms
from tensorcheck.commands.kl.rows import compare_rows, holds_probabilities
from tensorcheck.dtypes import Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.histogram import PSEUDOCOUNT
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import KlInput, KlReport, KlSummary, WorstRow
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import KL_EXCEEDED, NOT_LOGITS
from tensorcheck.words import listed, nearest, number

BINS, MAX_BINS = 256, 1 << 16
DEFAULT_MAX_MEAN = 1.0  # nats; sound quantisations down to 4 bits stay well under it


@dataclass(frozen=True)
class Question:
    input: KlInput
    tensors: Sequence[str]  # globs
    exclude: Sequence[str]
    rename: Sequence[tuple[str, str]]
    mask: str | None
    max_mean: float | None
    bins: int


def kl(reference: Side, other: Side, question: Question, reader: Reader) -> KlReport:
    of_weights = question.input == "histogram"
    max_mean = DEFAULT_MAX_MEAN if question.max_mean is None and not of_weights else question.max_mean
    a, b, is_gate = load_side(reference), load_side(other), max_mean not in (None, math.inf)
    reference, other = name_of(reference), name_of(other)
    mask = _take_mask(a, b, question.mask)
    selection = Selection(question.tensors, question.exclude, "--tensor")
    if not of_weights:
        _keep_outputs(a, selection)
        _keep_outputs(b, selection)
        pair_lone_tensors(a, b, selection)
    pairs = Pairs(a, b, selection, question.rename)
    if of_weights:
        tally, findings = compare_histograms(pairs.readable, question.bins, is_gate, reader)
    else:
        tally, findings = compare_rows(pairs.readable, question.input, mask, reader)
    if question.input == "logits" and tally.summaries:
        findings += _misread(pairs, tally.summaries[0].worst[0], is_gate)
    findings[:0] = reader.verify([*chain(*pairs.readable), *filter(None, [mask])])
    if max_mean is not None and is_gate:
        findings += _exceeded(tally.summaries, max_mean, is_default=question.max_mean is None)
    gaps = [*pairs.not_checked, *_unpaired(pairs, reference, other, is_gate or not of_weights)]
    if not tally.summaries and not pairs.findings and not any(gap.blocking for gap in gaps):
        gaps.append(NotChecked(path=None, reason="no row could be compared", blocking=True))
    return KlReport(
        reference=reference,
        other=other,
        input=question.input,
        max_mean=max_mean,
        tensors=tuple(tally.summaries),
        total=tally.total(),
        distribution=tally.distribution(),
        prefixes=pairs.prefixes,
        bins=question.bins if of_weights else None,
        pseudocount=PSEUDOCOUNT if of_weights else None,
        findings=(*pairs.findings, *findings),
        not_checked=tuple(gaps),
        npu=reader.npu_report(),
    )


def _exceeded(summaries: Sequence[KlSummary], bound: float, is_default: bool) -> Iterator[Finding]:
    """A mean of NaN breaks a bound that was asked for. Its rows are reported in any case."""
    for summary in summaries:
        if summary.mean > bound or (math.isnan(summary.mean) and not is_default):
            problem = f"Its mean is {number(summary.mean)}, and --max-mean is {bound:g}"
            yield KL_EXCEEDED.finding(problem + (" by default" if is_default else ""), None, summary.name)


def _misread(pairs: Pairs, row: WorstRow, is_gate: bool) -> Iterator[Finding]:
    for side in next(pair for pair in pairs.readable if pair[0].name == row.tensor):
        if holds_probabilities(side, row.row):
            problem = f"Row {row.row} holds probabilities"
            yield NOT_LOGITS.finding(problem, side.path, side.name, severity="error" if is_gate else None)


def _take_mask(a: Combined, b: Combined, name: str | None) -> Tensor | None:
    if name is None or not a.tensors:
        return None
    if name not in a.tensors:
        raise TensorcheckError(f"--mask: {a.path} has no tensor {name!r}; {nearest(name, a.tensors)}")
    if not a.tensors[name].is_readable:
        raise TensorcheckError(f"--mask: the bytes of {name} are missing from {a.path}")
    b.tensors.pop(name, None)
    return a.tensors.pop(name)


def _keep_outputs(side: Combined, selection: Selection) -> None:
    """Token ids and losses are often saved beside the logits. What `--tensor` names is the user's own choice."""
    if selection.include:
        return
    tensors = [tensor for tensor in side.tensors.values() if selection.covers(tensor.name)]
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
            del side.tensors[name]


def _unpaired(pairs: Pairs, reference: str, other: str, needs_all: bool) -> list[NotChecked]:
    """A gate that passes must have seen all of the reference."""
    sides = (pairs.only_in_a, other, needs_all), (pairs.only_in_b, reference, False)
    return [
        NotChecked(
            path=path,
            reason=f"it has no match for {listed(names)}"
            + ("; use --tensor, --exclude or --rename" if blocking else ""),
            blocking=blocking,
        )
        for names, path, blocking in sides
        if names
    ]
