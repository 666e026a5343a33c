"""The text of `diff` and `kl`."""

import math
from collections.abc import Iterator, Sequence

from tensorcheck.records.comparisons import DiffReport, GroupDiff, KlReport, KlSummary, Merge, Prefixes, TensorDiff
from tensorcheck.records.documents import Change
from tensorcheck.records.tensors import Tensor
from tensorcheck.reports import View
from tensorcheck.reports.findings import ROWS, badge, capped_lines, finding_lines, footer_lines, table_lines
from tensorcheck.words import counted, nan_last, natural, number, percent, printable, spelled

FROM_ZERO = "from 0"  # in place of a distance that is relative to nothing
MAX_LAYERS = 128  # rows, so that a table in the model's order does not end before its worst layer


def diff_lines(report: DiffReport, view: View) -> Iterator[str]:
    quiet, every = view.quiet, view.in_full
    if quiet and not report.findings:
        yield from footer_lines(report, quiet)
        return
    yield f"{badge(report.verdict.upper())}  {diff_summary(report)}"
    yield "  " + printable(f"A: {report.a}")
    yield "  " + printable(f"B: {report.b}")
    yield from ("  " + note for note in prefix_notes(report.prefixes, "A", "B"))
    if report.documents and not quiet:
        yield f"  also compared: {', '.join(report.documents)}"
    if report.adapter is not None:
        yield "  " + printable(f"adapter: {report.adapter}")
        merges = [merge for merge in report.merges if not quiet or merge.outcome != "merged"]
        yield from capped_lines(("target", "outcome", "strength", "lost"), merges, _merge_row, 2, every)
    targets = {merge.name for merge in report.merges}
    pairs = [pair for pair in report.tensors if every or (not pair.allowed if quiet or targets else pair.changed)]
    plain = [pair for pair in pairs if not pair.is_quantised and pair.name not in targets]
    heading: tuple[str, ...] = "tensor", "dtype", "changed", "max abs", "at", "rel L2", "cosine"
    yield from capped_lines(heading, plain, _diff_row, 2, every)
    weights = [pair for pair in pairs if pair.is_quantised and pair.name not in targets]
    weights += (pair for pair in report.decoded if every or (not pair.allowed if quiet else pair.changed))
    yield from capped_lines(("weight", "dtype", "rel L2", "SNR dB", "bits", "max abs"), weights, _weight_row, 2, every)
    every_layer = every or len(report.by_layer) <= MAX_LAYERS
    if weights and not quiet:
        heading = "weights", "rel L2", "SNR dB", "bits"
        yield from capped_lines(("layer", *heading), report.by_layer, _group_row, 1, every_layer)
        yield from capped_lines(("kind", *heading), report.by_kind, _group_row, 1, every)
    elif plain and not quiet and not targets and any(layer.tensors > 2 for layer in report.by_layer):
        rows = [_group_row(layer)[:3] for layer in report.by_layer]
        yield from capped_lines(("layer", "tensors", "rel L2"), rows, tuple, 1, every_layer)
    reshaped = [f"{a.name}  {described(a)} in A, {described(b)} in B" for a, b in report.reshaped]
    for title, names in (("reshaped", reshaped), ("only in A", report.only_in_a), ("only in B", report.only_in_b)):
        yield from capped_lines((title,), sorted(names, key=natural), lambda name: (printable(name),), 1, every)
    shown = [change for change in report.changes if not quiet or change.severity != "note"]
    for kind in "setting", "token":
        changes = [change for change in shown if change.kind == kind]
        yield from capped_lines((kind, "in A", "in B"), changes, _change_row, 3, every)
    yield from finding_lines(report.findings)
    yield from footer_lines(report, quiet)


def diff_summary(report: DiffReport) -> str:
    pairs, changed = counted(len(report.tensors), "pair"), sum(bool(pair.changed) for pair in report.tensors)
    unpaired = len({*report.only_in_a, *report.only_in_b, *report.skipped}) + len(report.reshaped)
    rest = f"   {counted(unpaired, 'tensor')} not compared" if unpaired else ""
    kinds = dict.fromkeys(change.kind for change in report.changes if change.severity != "note")
    rest += "".join(f"   the {kind}s differ" for kind in kinds)
    if report.adapter is not None:
        return _merge_summary(report) + rest
    if not report.tensors:
        return "no pair to compare"
    if not changed:
        is_all = not unpaired and report.verdict != "incomplete"
        return f"{pairs}, {'all with equal values' if is_all else 'none changed'}{rest}"
    distances = [pair.rel_l2 for pair in (*report.tensors, *report.decoded) if not pair.was_zero]
    if from_zero := sum(pair.was_zero for pair in report.tensors):
        rest = f"   {from_zero:,} {'was' if from_zero == 1 else 'were'} zero in A{rest}"
    if report.rel_l2 is None or not any(distances):
        return f"{pairs}, {changed:,} changed{rest}"
    overall = f"relative L2 {percent(report.rel_l2)} overall, {percent(max(distances, key=nan_last))} at worst"
    return f"{pairs}, {changed:,} changed   {overall}   cosine {cosine(report.cosine)}{rest}"


def distance_of(part: TensorDiff | GroupDiff) -> float | str:
    return FROM_ZERO if part.was_zero else part.rel_l2


def _distance(part: TensorDiff | GroupDiff) -> str:
    return FROM_ZERO if part.was_zero else percent(part.rel_l2)


def _merge_summary(report: DiffReport) -> str:
    """Sums up the check of a merge in a line, which begins with what is wrong."""
    targets, wrong = counted(len(report.merges), "target"), sum(merge.outcome != "merged" for merge in report.merges)
    names = {merge.name for merge in report.merges}
    others = sum(not pair.allowed and pair.name not in names for pair in report.tensors)
    if not report.tensors:
        return "the merge was not checked"
    if others:
        rest = f"{wrong:,} of {targets} not merged rightly" if wrong else f"{targets} merged rightly"
        return f"{counted(others, 'tensor')} unlike the base or the adapter's own copy   {rest}"
    if wrong:
        return f"{wrong:,} of {targets} not merged rightly"
    lost = f"   rounding lost {_lost(report.lost)} of the change" if report.merges else ""
    return f"{len(report.merges):,} of {targets} merged rightly{lost}"


def prefix_notes(prefixes: Sequence[Prefixes], a: str, b: str) -> Iterator[str]:
    for x, y, pairs in prefixes[:ROWS]:
        how = " in place of ".join(f"`{prefix}` in {side}" for prefix, side in ((y, b), (x, a)) if prefix)
        yield printable(f"paired {counted(pairs, 'name')} despite the prefix {how}")


def described(tensor: Tensor) -> str:
    return f"{tensor.type_name} {list(tensor.shape)}"


def dtypes_of(pair: TensorDiff) -> str:
    return " to ".join(dict.fromkeys((pair.a.type_name, pair.b.type_name)))


def cosine(value: float | None) -> str:
    return f"{value:.6f}" if value is not None and value == value else number(value)


def _diff_row(pair: TensorDiff) -> tuple[str, ...]:
    changed = f"{pair.changed:,} of {pair.a.count * (2 if pair.a.dtype.is_complex else 1):,}"
    place = "-" if pair.index is None else str(list(pair.index))
    figures = changed, number(pair.max_abs), place, _distance(pair), cosine(pair.cosine)
    return printable(pair.a.name), dtypes_of(pair), *figures


def _weight_row(pair: TensorDiff) -> tuple[str, ...]:
    figures = _distance(pair), _decibels(pair.snr_db), f"{pair.b.bits:.2f}", number(pair.max_abs)
    return printable(pair.a.name), dtypes_of(pair), *figures


def _group_row(group: GroupDiff) -> tuple[str, ...]:
    figures = f"{group.tensors:,}", _distance(group), _decibels(group.snr_db), f"{group.bits_per_weight:.2f}"
    return printable(group.name), *figures


def _change_row(change: Change) -> tuple[str, ...]:
    return tuple(map(printable, change_cells(change)))


def change_cells(change: Change) -> tuple[str, str, str]:
    a, b = ("-" if value is None else spelled(value) for value in (change.a, change.b))
    return change.place + change.name, a, b


def _merge_row(merge: Merge) -> tuple[str, ...]:
    """Gives a target's row. It has no strength if the weight went another way, and no loss if the merge is wrong."""
    is_right = merge.outcome == "merged"
    strength = f"{round(merge.factor, 2) + 0.0:.2f}" if merge.is_along or (is_right and merge.lost < 1) else "-"
    return printable(merge.name), merge.outcome, strength, _lost(merge.lost) if is_right else "-"


def _lost(share: float | None) -> str:
    return "all" if share is not None and share >= 1 else percent(share)


def _decibels(value: float) -> str:
    return f"{value:.1f}" if math.isfinite(value) else number(value)


def kl_lines(report: KlReport, view: View) -> Iterator[str]:
    quiet, every = view.quiet, view.in_full
    if (quiet or not report.total) and not report.findings:
        return
    yield f"{badge(report.verdict.upper())}  {kl_summary(report)}"
    yield from ("  " + note for note in prefix_notes(report.prefixes, "the reference", "the other"))
    if report.total and not quiet:
        figures = kl_figures(report, report.total)
        yield from (f"  {name:{max(map(len, figures))}}  {value}" for name, value in figures.items())
        ranked = sorted(report.tensors, key=lambda part: nan_last(part.mean), reverse=True)
        if report.input == "histogram":
            yield from capped_lines(("tensor", "KL"), ranked, _histogram_row, 1, every)
        else:
            if len(ranked) > 1:
                yield from capped_lines(("tensor", "rows", "mean", "max", "top-1"), ranked, _kl_row, 1, every)
            worst = [(printable(w.tensor), str(list(w.place)), number(w.kl)) for w in report.total.worst if w.kl]
            yield from table_lines(("worst rows", "at", "KL"), worst, 2)
    yield from finding_lines(report.findings)
    yield from footer_lines(report, quiet)


def kl_summary(report: KlReport) -> str:
    title = printable(f"KL({report.reference} || {report.other})")
    total = report.total
    if not total:
        return title
    if report.input == "histogram":
        return f"{title}   histograms of {counted(total.rows, 'tensor')}"
    masked = f", and {total.skipped:,} masked" if total.skipped else ""
    return f"{title}   {counted(total.rows, 'row')} of {report.input}{masked}"


def kl_figures(report: KlReport, total: KlSummary) -> dict[str, str]:
    error = f" ± {total.stderr:.2g}" if total.stderr is not None and total.stderr == total.stderr else ""
    figures = {"mean": f"{number(total.mean)}{error} nats"}
    figures |= {"median" if key == "50" else f"{key}th percentile": number(x) for key, x in total.percentiles.items()}
    figures["maximum"] = number(total.max)
    if report.bins:
        return figures | {"smoothing": f"{report.pseudocount} is added to each of {report.bins:,} shared bins"}
    return figures | {
        "top-1 agreement": percent(total.top1_agreement),
        "top probability, RMS change": percent(total.top_prob_rms),
    }


def _kl_row(part: KlSummary) -> tuple[str, ...]:
    figures = f"{part.rows:,}", number(part.mean), number(part.max), percent(part.top1_agreement)
    return printable(part.name or ""), *figures


def _histogram_row(part: KlSummary) -> tuple[str, ...]:
    return printable(part.name or ""), number(part.mean)
