"""Holds the numbers of layers and experts to the config."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH, OF_LAYERS, WIDTHS, ConfigSection, Fit, StatedSize
from tensorcheck.rules.stacks import Stack, stacks_within
from tensorcheck.words import plural, ranges

IGNORED = "A loader ignores the extra layers. If the model was meant to have fewer layers, there is nothing to do."

LAYERS = "num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers", "depth", "num_blocks"
LISTS_OF_LAYERS = "layers_block_type", "layer_types"
SIDES = {side: (f"{side}_layers", f"num_{side}_layers", f"{side}_num_hidden_layers") for side in ("encoder", "decoder")}
NAMED_STACKS = {
    "num_single_layers": "single_",
    "down_block_types": "down_blocks",
    "up_block_types": "up_blocks",
    "depths": "",
}
EXTRA_LAYERS = (
    "num_nextn_predict_layers",
    "mtp_num_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)
EXPERTS = "num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"
IS_TRANSFORMER = regex(r"(?i)attn|attention|mixer|mamba|mlp|ffn|feed_forward|intermediate")
OF_STAGES = regex(r"(\w+\.)?(blocks|layers|albert_layers|resnets)\.\d")
COUNTS = regex(r"layers|depth|blocks|groups|stages|^num_\w*_per_")
OF_EACH_STAGE = regex(
    r"(up_)?(block_out_)?channels|\w*(sizes|mults?|multipliers?|ratios|rates|strides|layers|depths|blocks)"
)
LARGE_SHARE = 0.15  # of a model's values, in one stack


class LayerCount(NamedTuple):
    """The number of layers that a section gives for a stack, whose name holds `word` and not `other`."""

    section: ConfigSection
    size: StatedSize
    word: str = ""
    other: str | None = None

    def may_be_of(self, stack: Stack) -> bool:
        has_the_words = self.word in stack.name and not (self.other and self.other in stack.name)
        return has_the_words and self.section.may_own(stack.name)


def _layer_counts(section: ConfigSection) -> Iterator[LayerCount]:
    settings = section.settings
    sides = {side: size for side, keys in SIDES.items() if (size := section.size(*keys))}
    size = section.size(*LAYERS) or section.length(*LISTS_OF_LAYERS)
    reuses_layers = any("loop" in key or "cycles" in key for key in settings)
    if size and "encoder" not in sides and not reuses_layers:
        other = "decoder" if sides else "single_" if section.size("num_single_layers") else None
        yield LayerCount(section, size, other=other)
    if "encoder" in sides:
        yield LayerCount(section, sides["encoder"], "encoder" if "decoder" in sides else "", "decoder")
    if "decoder" in sides and "mask_weight" not in settings:  # a decoder of masks counts its input as a layer
        yield LayerCount(section, sides["decoder"], "decoder")
    for key, word in NAMED_STACKS.items():
        if size := section.size(key) or section.length(key):
            yield LayerCount(section, size, word)


def layers(fit: Fit) -> Iterator[Finding]:
    """Holds each count of layers to its stack, and gives each section the stacks that it describes."""
    free = sorted((stack for stack in fit.stacks if OF_LAYERS.search(stack.name)), key=lambda stack: -stack.values)
    stacks, unmatched = list(free), []
    for count in (count for section in fit.sections for count in _layer_counts(section)):
        lengths = range(count.size.number, count.size.number + count.section.number(*EXTRA_LAYERS) + 1)
        fitting = [stack for stack in free if count.may_be_of(stack) and stack.length in lengths]
        if stack := max(fitting, key=lambda stack: _has_width(fit, count.section, stack), default=None):
            free.remove(stack)
            yield from _judge(fit, count, stack)
        else:
            unmatched.append(count)
    for count in unmatched:
        likely = (stack for stack in free if count.may_be_of(stack) and _has_width(fit, count.section, stack))
        stack = next((stack for stack in likely if _is_of_the_kind(count, stack)), None)
        if stack and not _is_explained(count, stack, stacks):
            free.remove(stack)
            yield from _judge(fit, count, stack)
        elif not fit.stacks and count.section is fit.sections[0] and fit.takes_tokens:
            yield fit.mismatch(count.size, "the weights have no numbered layers")


def assign_the_rest(fit: Fit) -> None:
    """Gives a config with one section the stacks of its width, if no count has led to any."""
    section = fit.sections[0]
    if len(fit.sections) == 1 and not section.stacks:
        own = (stack for stack in fit.stacks if OF_LAYERS.search(stack.name) and _has_width(fit, section, stack))
        section.stacks += filter(_is_a_transformer, own)


def _has_width(fit: Fit, section: ConfigSection, stack: Stack) -> bool:
    width = section.number(*WIDTHS)
    return not fit.has_shapes or not width or width in stack.sizes


def _judge(fit: Fit, count: LayerCount, stack: Stack) -> Iterator[Finding]:
    count.section.stacks.append(stack)
    fit.compared.append("layers")
    wanted = count.size.number
    is_short = sum(number < wanted for number in stack.members) < wanted
    if is_short or stack.length > wanted + count.section.number(*EXTRA_LAYERS):
        finding = fit.mismatch(count.size, _described(stack, "layer"))
        yield finding if is_short else replace(finding, severity="warning", advice=IGNORED)


def _described(stack: Stack, noun: str) -> str:
    spans = ", ".join(span.replace("-", " to ") for span in ranges(sorted(stack.members))[:6])
    return f"the weights have {plural(noun, len(stack.members))} {spans} in {stack.name.rstrip('.')}"


def experts(fit: Fit) -> Iterator[Finding]:
    for section in fit.sections:
        size = section.size(*EXPERTS)
        if not size or size.number < 2:
            continue
        inner = (inner for stack in section.stacks for inner in stacks_within(stack))
        widths = section.length("moe_intermediate_size")  # each modality may have a set of its own width
        counts = size.number, size.number * (widths.number if widths else 1)
        for stack in (stack for stack in inner if stack.name.endswith(".experts.")):
            fit.compared.append("experts")
            if stack.length not in counts or len(stack.members) != stack.length:
                yield fit.mismatch(size, _described(stack, "expert"))
                break
        if not fit.has_shapes:
            continue
        for name, tensor in fit.within(section):
            if len(tensor.shape) == 3 and re.search(r"(^|\.)(experts|switch_mlp)\.\D|_exps\.", name):
                fit.compared.append("experts")
                if tensor.shape[0] != size.number:
                    yield fit.misfit(size, tensor)
                    break


def uncounted_layers(fit: Fit) -> Iterator[Finding]:
    """Judges the large stacks for which no known key gives a count, by every number that may be one."""
    counted = [stack for section in fit.sections for stack in section.stacks]
    total = sum(tensor.count for tensor in fit.tensors.values())
    counts = {size.number: size for section in reversed(fit.sections) for size in _possible_counts(section)}
    own_stages = {len(value) for key, value in fit.config.items() if "coder_block" in key and isinstance(value, list)}
    for stack in fit.stacks:
        if stack in counted or stack.values < LARGE_SHARE * total or len(stack.members) < 2:
            continue
        rest, is_unbroken = _described(stack, "layer"), len(stack.members) == stack.length
        if _has_a_gap(stack):
            yield fit.checkpoint.finding(CONFIG_MISMATCH, f"One layer is missing: {rest}")
        elif is_unbroken and stack.length not in (*counts, *own_stages) and "resnets" not in stack.name:
            yield from (fit.mismatch(size, rest) for length, size in counts.items() if length == stack.length + 1)


def _possible_counts(section: ConfigSection) -> Iterator[StatedSize]:
    """Gives each number or list length that may count layers or stages. The last make the clearest message."""
    yield from filter(None, map(section.length, filter(OF_EACH_STAGE.fullmatch, section.settings)))
    if "mask_weight" in section.settings:  # a decoder of masks counts its input as a layer
        return
    for key in filter(COUNTS.search, section.settings):
        value = section.settings[key]
        if isinstance(value, list) and all(type(depth) is int for depth in value):
            yield StatedSize(f"{section.path}{key} that add up to", sum(value))
        elif size := section.size(key):
            yield size


def _has_a_gap(stack: Stack) -> bool:
    """Whether one block is missing between two others. A gap between single layers may be a module without weights."""
    missing = [number for number in range(min(stack.length, len(stack.members) + 2)) if number not in stack.members]
    return len(missing) == 1 and missing[0] > 0 and all(len(stack.members[missing[0] + step]) > 2 for step in (-1, 1))


def lists_of_layers(fit: Fit) -> Iterator[Finding]:
    for section in fit.sections:
        count, kinds = section.size("num_hidden_layers"), section.length("layer_types")
        if count and kinds and section.stacks and not 0 <= kinds.number - count.number <= section.number(*EXTRA_LAYERS):
            yield fit.mismatch(count, f"{kinds.key} {kinds.number:,}")


def _is_of_the_kind(count: LayerCount, stack: Stack) -> bool:
    """Whether a stack has what is counted: stages with layers of their own, or else a transformer's layers."""
    if count.size.key.endswith(("depths of length", "block_types of length")):
        return _has_stages(stack)
    return _is_a_transformer(stack)


def _has_stages(stack: Stack) -> bool:
    return any(OF_STAGES.match(name) for member in stack.distinct.values() for name in member)


def _is_a_transformer(stack: Stack) -> bool:
    names = (name for member in stack.distinct.values() for name in member)
    return not _has_stages(stack) and any(map(IS_TRANSFORMER.search, names))


def _is_explained(count: LayerCount, stack: Stack, stacks: list[Stack]) -> bool:
    """Whether another key counts this stack, or the counted layers are spread over two. Not if it is one short."""
    settings = count.section.settings
    is_of_one_side = count.word in SIDES or count.other in SIDES  # so that the other side's count is not its own
    keys = () if is_of_one_side else (key for key in settings if re.search(r"layers|depth|blocks|groups", key))
    others = (settings[key] for key in keys if type(settings[key]) is int)
    is_shared = any(
        other is not stack and count.may_be_of(other) and other.length + stack.length == count.size.number
        for other in stacks
    )
    return stack.length != count.size.number - 1 and (stack.length in others or is_shared)
