"""The rule about runs of zeros, which may go on from one tensor into the next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import ne
from typing import NamedTuple

from tensorcheck.dtypes import BOOL, BYTE_GROUP, U8
from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, Threshold
from tensorcheck.records.tensors import Member, Purpose, Tensor
from tensorcheck.rules import masks, roles
from tensorcheck.rules.contexts import FileContext, TensorContext, each_file
from tensorcheck.statistics import LEAST_HOLE_BYTES, Measurement, rows_where
from tensorcheck.words import containing, joined, listed

TITLE = "Ranges that were never written"

MIN_BYTES = Threshold(
    "min-bytes", 64 << 10, f"the shortest run that counts; at least {LEAST_HOLE_BYTES}", least=LEAST_HOLE_BYTES
)
MIN_POSITIONS = Threshold(
    "min-positions", 16, "how many of the run's positions must be non-zero in the intact row", least=1
)
ZERO_HOLE = Rule(
    "zero-hole",
    "error",
    "A long run of zeros that does not line up with the tensors' rows. There are three cases. The run starts or ends "
    "inside a row, at positions where the nearest intact row is not zero; a row is a slice along the first axis that "
    "is longer than 1. Or it covers two neighbouring matrices, other than LoRA B and optimizer state. Or it covers all "
    "of a file's weights. Packed integer weights are checked too. Pruned rows, padding (also along the last axis of a "
    "3-D tensor), 1-D tensors, and the zero layers of a ControlNet that is not yet trained are exempt. "
    "Masks, constants, ids and 8-bit optimizer state give a note.",
    "A download or copy reserved the whole file and never wrote this range. Delete the file and fetch it again: its "
    "size is right, so resuming will not fix it. `tensorcheck repair --from` restores it from another copy.",
    (MIN_BYTES, MIN_POSITIONS),
    is_damage=True,
)
MAY_BE_SPARSE = "It holds {}, in which zeros may lie anywhere. As a weight, it is damaged."
LEAST_ID, MOST_ID = -100, 1 << 31  # the first marks a label that the loss leaves out
# The layers that diffusers starts at zero, so that a new ControlNet changes nothing.
ZERO_LAYER = regex(
    r"(^|\.)(controlnet_((down_|single_)?blocks|mid_block|cond_embedding\.conv_out)|ctrl_to_base|base_to_ctrl)"
    r"(\.\d+)?\.weight\Z"
)
MAX_ROWS_TRIED = 64  # on each side, in search of an intact one


class Zeros(NamedTuple):
    """The part of a run that lies in one tensor. The context has a file's tensor `as_stored`; `original` is itself."""

    context: TensorContext
    span: range
    original: Tensor

    @property
    def bytes(self) -> range:
        tensor, offset = self.context.tensor, self.context.tensor.extents[0].offset
        return range(offset + tensor.bytes_for(self.span.start), offset + tensor.bytes_for(self.span.stop))

    @property
    def is_in_a_file(self) -> bool:
        """Whether `bytes` are those of a file, in which the run may go on into the next tensor."""
        tensor = self.context.tensor
        return tensor.is_dense and tensor.path is not None and not isinstance(tensor.extents[0].source, Member)

    @property
    def first(self) -> tuple[int, ...]:
        """The index in the original of the first zero."""
        index = self.context.tensor.index(self.span.start)
        return in_own_axes(self.original, index) if self.original.path else index


def in_own_axes(tensor: Tensor, stored_index: tuple[int, ...]) -> tuple[int, ...]:
    """Turns an index of a tensor `as_stored` into one of the tensor itself."""
    axes = tensor.stored_axes()
    return tuple(stored_index[axes.index(axis)] for axis in range(len(axes))) if axes else stored_index


@each_file
def zero_holes(file: FileContext) -> Iterable[Finding]:
    """Finds a file's holes. A weight that is made of siblings is left out, since its stored tensors show them."""
    table = file.table

    def is_stored(row: int) -> bool:
        return not table.tensors[row].siblings

    rows = filter(is_stored, sorted(set(table.where("leading", "trailing", "longest"))))
    contexts = sorted(map(file.tensor, rows), key=lambda context: context.tensor.extents[0].offset)
    if not contexts:
        return ()
    with_values = rows_where(map(ne, table.column("zeros"), table.column("count")))
    untrained = _untrained_layers(file)
    found = list(_holes(context for context in contexts if context.tensor.name not in untrained))
    if any(finding.severity != "note" for finding in found) or any(map(is_stored, with_values)):
        return found
    return _blank_file(contexts) or found


def _untrained_layers(file: FileContext) -> set[str]:
    """Names a ControlNet's layers that start at zero, if all still are. If any was trained, a zero one is a hole."""
    names = [tensor.name for tensor in file.table.tensors]
    rows = [row for row in containing(names, "controlnet_", "ctrl") if ZERO_LAYER.search(names[row])]
    is_untrained = all(layer.found.zeros == layer.found.count for layer in map(file.tensor, rows))
    return {names[row] for row in rows} if is_untrained else set()


def _blank_file(contexts: Sequence[TensorContext]) -> list[Finding]:
    """Finds a file that holds nothing but zeros, though it has a matrix of weights."""
    weights = (context for context in contexts if _covers_a_matrix(context.tensor, context.tensor.count))
    context, size = next(weights, None), sum(context.tensor.size for context in contexts)
    if not context or not context.file.path or size < context.limit(MIN_BYTES):
        return []
    in_the_file = sum(
        tensor.path == context.tensor.path and tensor.count > 0 for tensor in context.file.siblings.values()
    )
    if in_the_file != len(contexts) or roles.is_gradient_or_activation(context.tensor, context.file.path):
        return []
    problem = f"All {size:,} bytes of the file's data are zero"
    return [ZERO_HOLE.finding(problem, context.file.path, context.tensor.name, (0,) * len(context.tensor.shape))]


def _holes(contexts: Iterable[TensorContext]) -> Iterator[Finding]:
    run: list[Zeros] = []
    for context in contexts:
        is_in_order = context.tensor.is_dense or context.tensor.path is None
        stored = context if is_in_order else replace(context, tensor=context.tensor.as_stored())
        for zeros in (Zeros(stored, span, context.tensor) for span in _spans(stored)):
            if run and not (zeros.is_in_a_file and run[-1].is_in_a_file and zeros.bytes.start == run[-1].bytes.stop):
                yield from _judge(run)
                run = []
            run.append(zeros)
    if run:
        yield from _judge(run)


def _spans(context: TensorContext) -> Iterable[range]:
    """The runs at a tensor's two ends, and the long ones between them."""
    tensor, count = context.tensor, context.found.count
    known = joined(_runs(context.measured, 0))
    least = int(min(context.limit(MIN_BYTES) * 8 / tensor.bits, count + 1))
    others = (context.found.zeros or 0) - sum(map(len, known))
    if min(others, len(context.measured.longest_zeros)) < least or not _row_length(tensor) or _sparse_kind(context):
        return known
    # Only the longest run was kept. Any other that is long enough touches the edge of one of these windows.
    starts = range(0, count, step := least - least % BYTE_GROUP)
    windows = context.file.values.measure(tensor, (range(start, min(start + step, count)) for start in starts))
    return joined(chain.from_iterable(map(_runs, windows, starts)))


def _runs(measured: Measurement, first: int) -> list[range]:
    count = measured.statistics.count
    spans = range(measured.leading_zeros), measured.longest_zeros, range(count - measured.trailing_zeros, count)
    return [range(first + span.start, first + span.stop) for span in spans]


def _judge(run: Sequence[Zeros]) -> Iterator[Finding]:
    """Reports a long run if it cuts a row or covers two matrices, and notes it if it lies in sparse data."""
    first, last = run[0], run[-1]
    size = last.bytes.stop - first.bytes.start
    if size < first.context.limit(MIN_BYTES):
        return
    kinds = [_sparse_kind(zeros.context) if _row_length(zeros.context.tensor) else None for zeros in run]
    covered = [zeros for zeros in run if _covers_a_matrix(zeros.context.tensor, len(zeros.span))]
    if not kinds[0] and _cuts_a_row(first, at_start=True):
        yield _finding(run, first)
    elif not kinds[-1] and _cuts_a_row(last, at_start=False):
        yield _finding(run, last)
    elif len(covered) > 1:
        yield _finding(run, covered[0])
    elif any(kinds):
        zeros, kind = max(zip(run, kinds, strict=True), key=lambda pair: len(pair[0].bytes) if pair[1] else 0)
        yield _finding(run, zeros).excused(MAY_BE_SPARSE.format(kind))


def _finding(run: Sequence[Zeros], culprit: Zeros) -> Finding:
    start, stop = run[0].bytes.start, run[-1].bytes.stop
    problem = f"{stop - start:,} consecutive zero bytes, from {list(culprit.first)} in this tensor"
    if culprit.is_in_a_file:
        problem += f": bytes {start:,} to {stop - 1:,} of the file"
    if others := [zeros.context.tensor.name for zeros in run if zeros is not culprit]:
        problem += f", which also cover {listed(others)}"
    return ZERO_HOLE.finding(problem, culprit.context.file.path, culprit.context.tensor.name, culprit.first)


def _sparse_kind(context: TensorContext) -> str | None:
    """Says what a tensor holds, if that is a reason for zeros that do not follow its rows."""
    tensor, found = context.tensor, context.found
    if tensor.dtype is BOOL or masks.is_mask(context):
        return "a mask"
    if roles.is_constant(tensor) or tensor.purpose is Purpose.LOG:
        return "a constant or a metric"
    if roles.is_indices(tensor) and (found.min or 0) >= LEAST_ID and (found.max or 0) < MOST_ID:
        return "ids"
    if tensor.dtype.bits <= 8 and roles.is_optimizer_state(tensor):  # whose blocks pay no heed to rows
        return "an optimizer's 8-bit state"
    is_blank = found.zeros == found.count and not context.use
    return "integers" if is_blank and tensor.dtype.is_integer else None


def _covers_a_matrix(tensor: Tensor, zeros: int) -> bool:
    """Whether so many zeros are all of a weight. If its name excuses it, `constant-matrix` or `noop-adapter` tells."""
    if zeros < tensor.count or not _row_length(tensor):
        return False
    is_weight = roles.is_matrix(tensor) or (roles.is_weight(tensor) and tensor.dtype.is_integer)
    return is_weight and not (roles.is_constant(tensor) or roles.is_lora_b(tensor) or roles.is_training_state(tensor))


def _cuts_a_row(zeros: Zeros, at_start: bool) -> bool:
    """Whether a run starts or ends inside a row, at positions where the nearest intact row has values."""
    context, span = zeros.context, zeros.span
    if not (row := _row_length(context.tensor)):
        return False
    number, column = divmod(span.start if at_start else span.stop, row)
    here = range(max(span.start, number * row), min(span.stop, (number + 1) * row))
    axes = [length for length in context.tensor.shape if length > 1]
    is_padding = len(axes) == 3 and axes[-1] >= MIN_POSITIONS.default and column % axes[-1] == 0
    if not column or is_padding or len(here) < (enough := context.limit(MIN_POSITIONS)):
        return False
    before, after = range(span.start // row - 1, -1, -1), range(-(-span.stop // row), context.found.count // row)
    for other in chain(*(islice(side, MAX_ROWS_TRIED) for side in ((before, after) if at_start else (after, before)))):
        shift = (other - number) * row
        whole = range(other * row, (other + 1) * row)
        if not _touches_a_hole(context, whole):
            return _non_zeros(context, range(here.start + shift, here.stop + shift)) >= enough
    # No row is intact, so what is left of this one must do: a dense row does not stop short by itself.
    rest = range(number * row, span.start) if at_start else range(span.stop, (number + 1) * row)
    return _non_zeros(context, rest) >= max(enough, 0.75 * len(rest))


def _touches_a_hole(context: TensorContext, row: range) -> bool:
    """Whether a row is all zero, or in part the longest run, and so says nothing of what the others should hold."""
    longest = context.measured.longest_zeros
    return max(row.start, longest.start) < min(row.stop, longest.stop) or not _non_zeros(context, row)


def _non_zeros(context: TensorContext, span: range) -> int:
    if context.tensor.dtype.bits < 8:
        span = range(span.start + -span.start % BYTE_GROUP, span.stop - span.stop % BYTE_GROUP)
    windows = context.file.values.measure(context.tensor, filter(None, [span]))
    return sum(window.statistics.count - (window.statistics.zeros or 0) for window in windows)


def _row_length(tensor: Tensor) -> int:
    """Gives the values in a row, or 0 for a tensor without rows, in which zeros may lie anywhere."""
    axes = [length for length in tensor.shape if length > 1]
    if tensor.dtype is U8 and tensor.shape[1:] == (1,) and roles.is_weight(tensor):
        return tensor.count  # bitsandbytes packs a whole matrix into one column
    return tensor.count // axes[0] if len(axes) > 1 else 0
