"""The part of `missing-sibling` that compares a layer or an expert with the others of its kind."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import filterfalse
from operator import attrgetter

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.quantisation import MISSING_SIBLING
from tensorcheck.rules.stacks import Stack, stacks_in
from tensorcheck.words import counted, listed

OF_A_KIND = regex(r"(^|[._])(layers?|h|blocks?|blk|experts)\.\Z")
# No design leaves these out of a first or a last layer and keeps the rest of it.
CORE = regex(
    r"(^|[._])((q|o|out|gate|up|down)_proj|(?<!_)(query|key|value)|c_attn|c_proj|c_fc|fc[12]|w[123]|qkv|attn_(q|output)|ffn_(gate|up|down)"
    r"|intermediate\.dense|output\.dense)\.weight\Z|(input|post_attention)_layernorm\.weight\Z"
)
KEYS_OR_VALUES = regex(r"([kv]_proj|attn_[kv])\.weight\Z")  # which a layer may share with another, but only both
RESAMPLES = regex(r"(up|down)sampl|time_conv|shortcut")  # which only some stages of a network do
OF_EXPERTS = regex(r"(^|\.)experts\.\d+\.")
ADVICE = "A loader will crash, or fill it with random values. A conversion or a merge dropped it, so redo that step."


@each_checkpoint
def uneven_layers(checkpoint: CheckpointContext) -> Iterator[Finding]:
    quantised = checkpoint.quantised
    if not checkpoint.is_whole or checkpoint.is_of_one_rank or not checkpoint.path or len(checkpoint.tensors) < 5:
        return
    if quantised.undecoded or quantised.flaws or checkpoint.path.endswith(".onnx"):
        return
    named: Iterable[tuple[str, Tensor]] = checkpoint.weights.items()
    if quantised.of_activations or Purpose.CONSTANT in map(attrgetter("purpose"), checkpoint.weights.values()):
        named = ((name, t) for name, t in named if name not in quantised.of_activations and not roles.is_constant(t))
    stacks = [stack for stack in stacks_in(named) if OF_A_KIND.search(stack.name)]
    lost = [lack for find in (_missing_in, _missing_in_experts) for stack in stacks for lack in find(stack)]
    if lost and not checkpoint.loras:
        names, others = [name for names, _ in lost for name in names], lost[0][1]
        problem = f"It is missing, though {others} have theirs"
        problem += f"; so {'is' if len(names) == 2 else 'are'} {listed(names[1:])}" if names[1:] else ""
        yield MISSING_SIBLING.finding(problem, checkpoint.path, names[0], advice=ADVICE)


def _missing_in_experts(stack: Stack) -> Iterator[tuple[list[str], str]]:
    sound: set[tuple[str, ...]] = set()  # the names in layers whose experts lack nothing
    for number, member in stack.members.items():
        names = tuple(member)
        if names in sound:
            continue
        inner = stacks_in(member.items(), f"{stack.name}{number}.")
        lacks = [lack for experts in inner if experts.name.endswith("experts.") for lack in _missing_in(experts)]
        if not lacks:
            sound.add(names)
        yield from lacks


def _missing_in(stack: Stack) -> Iterator[tuple[list[str], str]]:
    """Gives the names that each short member lacks, and a count of the members that have them.

    A member is short if no other is like it, and others have all that it has and more.
    """
    is_of_experts = stack.name.endswith("experts.")
    kind_of = cache(lambda names: frozenset(filterfalse(OF_EXPERTS.search, names)))
    kinds = {number: kind_of(tuple(member)) for number, member in stack.members.items()}
    counts = Counter(kinds.values())
    common = counts.most_common(8)
    for number, kind in kinds.items():
        if counts[kind] > 1 and not is_of_experts:
            continue
        fuller = [(other, count) for other, count in common if kind < other]
        if not fuller:
            continue
        other, count = min(fuller, key=lambda item: len(item[0]))
        lost = sorted(other - kind)
        is_inner = (
            count > 1 and 0 < number < stack.length - 1 and len(lost) <= 4 and not any(map(RESAMPLES.search, lost))
        )
        is_core = len(lost) <= 2 and any(map(CORE.search, lost))
        is_half = count > 1 and len(lost) == 1 and KEYS_OR_VALUES.search(lost[0])
        if is_of_experts or is_inner or is_core or is_half:
            others = counted(count, "other expert" if is_of_experts else "other layer")
            yield [f"{stack.name}{number}.{name}" for name in lost], others
