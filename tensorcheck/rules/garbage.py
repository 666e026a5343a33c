"""Rules about values that are of a possible size, and yet are not those of their tensor."""

import math

from tensorcheck.dtypes import F8_E8M0, F16, Kind
from tensorcheck.records import Finding, Rule, Threshold
from tensorcheck.rules import masks, roles
from tensorcheck.rules.contexts import FileContext, TensorContext, each_codes, each_tensor
from tensorcheck.rules.holes import in_own_axes
from tensorcheck.rules.magnitudes import WARNING_ABOVE
from tensorcheck.rules.policy import Settings
from tensorcheck.statistics import LEAST_FILL_BYTES, Matches, Rows
from tensorcheck.words import counted, number

TITLE = "Values that do not belong"

RATIO = Threshold("ratio", 2000, "how many times the typical block's RMS a value may be", least=10)
OUTLIER = Rule(
    "outlier",
    "warning",
    "A weight that is thousands of times larger than is typical. It is compared with the root mean square (RMS) of a "
    "typical block of its matrix, and its magnitude must be 2 or more. Optimizer state and FP8 are exempt, and "
    "gradients give a note.",
    "A bit flipped, or other bytes were written here. In F16, such damage usually gives a large value and not an Inf. "
    "Compare with another copy.",
    (RATIO,),
)
LEAST_OUTLIER = 2.0  # that flipping the top bit of an exponent can make of a value
HEAVY_TAIL = 2.5  # the RMS over the mean magnitude, which is 1.25 for a normal distribution


@each_tensor.among(lambda file, _: file.table.reaching(LEAST_OUTLIER))
def outlier(context: TensorContext) -> Finding | None:
    tensor, found, peak = context.tensor, context.found, context.peak
    if not found.l1 or tensor.dtype.bits <= 8:  # FP8 is scaled so that its peak meets its limit
        return None
    mean, rms, ratio = found.l1 / found.count, (found.l2 or 0) / math.sqrt(found.count), context.limit(RATIO)
    # A few outliers stand far above the mean. Many lift the mean, but lift the RMS more.
    if peak < ratio / 4 * mean and rms < HEAVY_TAIL * mean and peak < ratio / 2:
        return None
    is_reported = peak > context.limit(WARNING_ABOVE) or (tensor.dtype is F16 and peak == F16.largest)
    if is_reported or context.use or not roles.is_matrix(tensor) or not roles.is_trained(tensor):
        return None
    typical = context.file.values.ask(tensor, "typical")
    if not typical or peak <= (limit := ratio * typical[0]):
        return None
    where = context.magnitudes(max(math.nextafter(limit, math.inf), LEAST_OUTLIER))
    what = f"{counted(where.number, 'magnitude')} over {ratio:,g} times its typical {number(typical[0])}"
    finding = context.located(OUTLIER, what, where, f"; the largest is {number(peak)}")
    return finding.excused(roles.IN_GRADIENTS if roles.is_gradient_or_activation(tensor, context.file.path) else None)


MIN_BYTES = Threshold(
    "min-bytes", LEAST_FILL_BYTES, f"the shortest run that counts; at least {LEAST_FILL_BYTES}", least=LEAST_FILL_BYTES
)
FILLED_HOLE = Rule(
    "filled-hole",
    "error",
    "A long run of one repeated byte, other than 0, in a float tensor. Masks, constants, and scales that have 8 bits "
    "or are all alike give a note.",
    "This range was never written, and holds what the disk or the allocator filled it with. Fetch or save the file "
    "again, or restore the range with `tensorcheck repair --from`.",
    (MIN_BYTES,),
)
MAY_REPEAT = "It is a mask, a constant or a scale, whose values may repeat. As a weight, it is damaged."


def _large_and_flat(file: FileContext, settings: Settings) -> Rows:
    table, least = file.table, settings.limit(MIN_BYTES)
    return (row for row in table.where("flat") if table.tensors[row].size >= least)


@each_codes.among(_large_and_flat)
@each_tensor.among(_large_and_flat)
def filled_hole(context: TensorContext) -> Finding | None:
    tensor = context.tensor
    is_plain = not tensor.dtype.is_sub_byte and tensor.type_name == tensor.dtype.name
    is_a_small_scale = tensor.dtype is F8_E8M0 or (tensor.dtype.bits == 8 and context.use and not context.is_codes)
    if tensor.dtype.kind is not Kind.FLOAT or not is_plain or is_a_small_scale:
        return None
    run = context.file.values.ask(tensor, "fill")
    if not run or run[1] < context.limit(MIN_BYTES):
        return None
    start, length, byte = map(int, run)
    index = in_own_axes(tensor, tensor.as_stored().index(start // tensor.dtype.size(1)))
    problem = f"{length:,} consecutive bytes are 0x{byte:02X}, from {list(index)}"
    finding = FILLED_HOLE.finding(problem, context.file.path, tensor.name, index)
    return finding.excused(MAY_REPEAT if _may_repeat(context) else None)


def _may_repeat(context: TensorContext) -> bool:
    tensor, found = context.tensor, context.found
    if roles.is_scale(tensor) and (tensor.dtype.bits == 8 or found.min == found.max):
        return True
    return roles.is_constant(tensor) or (tensor.dtype.bits == 8 and masks.is_mask(context))


FRACTIONAL_IDS = Rule(
    "fractional-ids",
    "error",
    "`position_ids` that are stored as floats, and are not whole numbers.",
    "A merge averaged them like weights, and a loader rounds 40.99999 down to 40. Copy them from one of the original "
    "models.",
)
MAX_IDS = 1 << 20


@each_tensor.among(lambda file, _: file.table.named("position_ids"))
def fractional_ids(context: TensorContext) -> Finding | None:
    tensor = context.tensor
    are_float_ids = tensor.name.endswith("position_ids") and tensor.dtype.kind is Kind.FLOAT
    if not are_float_ids or not 0 < tensor.count <= MAX_IDS:
        return None
    if not (found := context.file.values.ask(tensor, "fractions")):
        return None
    return context.located(FRACTIONAL_IDS, f"{int(found[0]):,} not whole", Matches(int(found[0]), int(found[1])))
