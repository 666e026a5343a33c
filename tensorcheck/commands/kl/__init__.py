"""KL(reference || other), between saved outputs or between the distributions of weights."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pairs, Side, load_side, name_of, pair_lone_tensors
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.kl.histograms import compare_histograms
from tensorcheck.commands.kl.rows import compare_rows, holds_probabilities
from tensorcheck.dtypes import Kind
from tensorcheck.errors import OptionError, TensorcheckError
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.histogram import PSEUDOCOUNT
from tensorcheck.records import Finding, NotChecked, Report
from tensorcheck.records.comparisons import KlInput, KlReport, KlSummary, Renames, WorstRow
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import KL_EXCEEDED, NOT_LOGITS
from tensorcheck.rules.structure import crc_findings
from tensorcheck.words import listed, nearest, number

BINS, MAX_BINS = 256, 1 << 16
DEFAULT_MAX_MEAN = 1.0  # nats; sound quantisations down to 4 bits stay well under it


@dataclass(frozen=True)
class KlOptions:
    input: KlInput
    mask: str | None
    max_mean: float | None
    bins: int | None

    def __post_init__(self) -> None:
        if self.input == "histogram" and self.mask is not None:
            raise OptionError("--mask is for rows, and cannot go with --input histogram")
        if self.input != "histogram" and self.bins is not None:
            raise OptionError("--bins goes only with --input histogram")


def kl(
    reference: Side, other: Side, wanted: KlOptions, selection: Selection, renames: Renames, reader: Reader
) -> KlReport:
    of_weights, bins = wanted.input == "histogram", wanted.bins or BINS
    max_mean = DEFAULT_MAX_MEAN if wanted.max_mean is None and not of_weights else wanted.max_mean
    a, b, is_gate = load_side(reference), load_side(other), max_mean not in (None, math.inf)
    reference, other = name_of(reference), name_of(other)
    mask = _find_mask(a, wanted.mask)
    if mask:
        a, b = _without(a, {wanted.mask}), _without(b, {wanted.mask})
    if not of_weights:
        a, b = _outputs_of(a, selection), _outputs_of(b, selection)
        a, b = pair_lone_tensors(a, b, selection)
    pairs = Pairs(a, b, selection, renames)
    if of_weights:
        tally, findings = compare_histograms(pairs.readable, bins, is_gate, reader)
    else:
        tally, findings = compare_rows(pairs.readable, wanted.input, mask, reader)
    if wanted.input == "logits" and tally.summaries:
        findings += _misread(pairs, tally.summaries[0].worst[0], is_gate)
    findings[:0] = crc_findings(reader.verify([*chain(*pairs.readable), *filter(None, [mask])]))
    if max_mean is not None and is_gate:
        findings += _exceeded(tally.summaries, max_mean, is_default=wanted.max_mean is None)
    gaps = [*pairs.not_checked, *_unpaired(pairs, reference, other, is_gate or not of_weights)]
    if not tally.summaries and Report(findings=tuple(pairs.findings), not_checked=tuple(gaps)).passed:
        gaps.append(NotChecked(path=None, reason="no row could be compared", blocking=True))
    return KlReport(
        reference=reference,
        other=other,
        input=wanted.input,
        max_mean=max_mean,
        tensors=tuple(tally.summaries),
        total=tally.total(),
        distribution=tally.distribution(),
        prefixes=pairs.prefixes,
        bins=bins if of_weights else None,
        pseudocount=PSEUDOCOUNT if of_weights else None,
        findings=(*pairs.findings, *findings),
        not_checked=tuple(gaps),
        npu=reader.npu_report(),
    )


def _exceeded(summaries: Sequence[KlSummary], bound: float, is_default: bool) -> Iterator[Finding]:
    """Finds the means above the bound. NaN breaks only one that was asked for, as its rows are reported anyway."""
    for summary in summaries:
        if summary.mean > bound or (math.isnan(summary.mean) and not is_default):
            problem = f"Its mean is {number(summary.mean)}, and --max-mean is {bound:g}"
            yield KL_EXCEEDED.finding(problem + (" by default" if is_default else ""), None, summary.name)


def _misread(pairs: Pairs, row: WorstRow, is_gate: bool) -> Iterator[Finding]:
    """Finds probabilities that were taken for logits, by one row of each side."""
    for side in next(pair for pair in pairs.readable if pair[0].name == row.tensor):
        if holds_probabilities(side, row.row):
            problem = f"Row {row.row} holds probabilities"
            yield NOT_LOGITS.finding(problem, side.path, side.name, severity="error" if is_gate else None)


def _find_mask(a: Combined, name: str | None) -> Tensor | None:
    if name is None or not a.tensors:
        return None
    if name not in a.tensors:
        raise TensorcheckError(f"--mask: {a.path} has no tensor {name!r}; {nearest(name, a.tensors)}")
    if not a.tensors[name].is_readable:
        raise TensorcheckError(f"--mask: the bytes of {name} are missing from {a.path}")
    return a.tensors[name]


def _without(side: Combined, names: Container[str | None]) -> Combined:
    return replace(side, tensors={name: tensor for name, tensor in side.tensors.items() if name not in names})


def _outputs_of(side: Combined, selection: Selection) -> Combined:
    """Leaves out the token ids and losses that are often saved beside logits, unless `--tensor` makes the choice."""
    if selection.include:
        return side
    tensors = [tensor for tensor in side.tensors.values() if selection.covers(tensor.name)]
    if 2 * sum(map(roles.is_weight, tensors)) > len(tensors):
        raise TensorcheckError(
            f"{side.path} holds weights, such as {next(filter(roles.is_weight, tensors)).name}, and not a model's "
            "outputs; use --input histogram, or `tensorcheck diff`"
        )
    least_rank = 2 if any(t.dtype.kind is Kind.FLOAT and len(t.shape) > 1 for t in tensors) else 1
    others = [
        t.name
        for t in tensors
        if t.dtype.kind is not Kind.FLOAT or len(t.shape) < least_rank or roles.is_named_a_mask(t)
    ]
    if not 0 < len(others) < len(tensors):
        return side
    gap = NotChecked(path=side.path, reason=f"{listed(others)}: no logits", blocking=False)
    return replace(_without(side, set(others)), not_checked=(*side.not_checked, gap))


def _unpaired(pairs: Pairs, reference: str, other: str, needs_all: bool) -> Iterator[NotChecked]:
    """Names the tensors that one side lacks. A gate that passes must have seen all of the reference."""
    for names, path, blocking in (pairs.only_in_a, other, needs_all), (pairs.only_in_b, reference, False):
        if names:
            advice = "; use --tensor, --exclude or --rename" if blocking else ""
            yield NotChecked(path=path, reason=f"it has no match for {listed(names)}{advice}", blocking=blocking)
