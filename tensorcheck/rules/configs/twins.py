"""Finds one matrix of another shape, by the tensors that should agree with it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH, Fit
from tensorcheck.rules.stacks import Stack, kind_of, stacks_within
from tensorcheck.words import containing

ATTENTIONS = ("to_v", "to_k", "to_out.0"), ("v_proj", "k_proj", "out_proj")  # values, keys and output
MAX_TWINS = 8
MIN_TENSORS = 4  # of a layer, or else it may be a link in a chain of widths


def odd_matrices(fit: Fit) -> Iterator[Finding]:
    findings = [finding for stack in _all_stacks(fit.stacks) for finding in _unlike_its_twins(stack)]
    yield from (findings or [*_unlike_its_bias(fit), *_unlike_its_values(fit)])[:1]


def _all_stacks(stacks: Iterable[Stack]) -> Iterator[Stack]:
    for stack in stacks:
        yield stack
        yield from _all_stacks(stacks_within(stack))


def _unlike_its_twins(stack: Stack) -> Iterator[Finding]:
    """Finds a layer that differs from another in one matrix alone. Those that differ by design do so in several."""
    if len(stack.distinct) < 2:
        return
    kinds = Counter(map(kind_of, stack.members.values()))
    for number, member in stack.distinct.items():
        if kinds[kind_of(member)] > 1 or (len(member) < MIN_TENSORS and not stack.name.endswith("experts.")):
            continue
        for twin in islice((other for other in stack.distinct.values() if other.keys() == member.keys()), MAX_TWINS):
            odd = [name for name, tensor in member.items() if tensor.shape != twin[name].shape]
            if len(odd) != 1 or 2 not in (len(member[odd[0]].shape), len(twin[odd[0]].shape)):
                continue
            tensor, other = member[odd[0]], twin[odd[0]]
            is_alone = kinds[kind_of(twin)] == 1
            takes_a_skip = number == 0 and other.shape and tensor.shape == (other.shape[0], 2 * other.shape[-1])
            if not takes_a_skip and not (is_alone and _fits_its_layer(tensor, member, other)):
                problem = f"Its shape is {list(tensor.shape)}, but {other.name} is {list(other.shape)}"
                problem += ", and their layers are otherwise alike"
                yield CONFIG_MISMATCH.finding(problem, tensor.path, tensor.name)
                return


def _fits_its_layer(tensor: Tensor, member: Mapping[str, Tensor], twin: Tensor) -> bool:
    """Whether the tensor's lengths occur in the rest of its layer and its twin's do not, so that the twin is odd."""
    lengths = {length for other in member.values() if other is not tensor for length in other.shape}
    return lengths.issuperset(tensor.shape) and not lengths.issuperset(twin.shape)


def _unlike_its_bias(fit: Fit) -> Iterator[Finding]:
    for name, bias in fit.tensors.items():
        # A router may have rows for shared experts and no bias for those, and a gate may have a bias for each head.
        if name.endswith(".bias") and len(bias.shape) == 1 and not name.endswith("gate.bias"):
            weight = fit.tensors.get(name.removesuffix("bias") + "weight")
            if weight and len(weight.shape) == 2 and bias.count not in weight.shape:
                problem = f"Its shape is {list(weight.shape)}, but its bias has {bias.count:,} values"
                yield CONFIG_MISMATCH.finding(problem, weight.path, weight.name)


def _unlike_its_values(fit: Fit) -> Iterator[Finding]:
    """Finds a matrix of attention's values whose input is not the keys', or whose output is too wide to be taken."""
    names = list(fit.tensors)
    for own, of_keys, of_output in ATTENTIONS:
        for values in (fit.tensors[names[place]] for place in containing(names, f".{own}.weight")):
            keys, output = (fit.tensors.get(values.name.replace(own, other)) for other in (of_keys, of_output))
            if not keys or not output or not len(values.shape) == len(keys.shape) == len(output.shape) == 2:
                continue
            if keys.shape[1] != values.shape[1] or output.shape[1] < values.shape[0]:
                other = keys if keys.shape[1] != values.shape[1] else output
                problem = f"Its shape is {list(values.shape)}, which does not go with the {list(other.shape)}"
                yield CONFIG_MISMATCH.finding(f"{problem} of {other.name}", values.path, values.name)
