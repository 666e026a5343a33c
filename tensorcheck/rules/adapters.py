"""Rules about LoRA adapters, as PEFT, kohya, diffusers and MLX save them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked, Rule
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.subjects import CheckpointContext, each_checkpoint
from tensorcheck.words import counted, listed

TITLE = "Adapters"

BROKEN_ADAPTER = Rule(
    "broken-adapter",
    "error",
    "A LoRA adapter whose parts do not fit together. An A matrix lacks its B or the reverse, or the ranks disagree "
    "with each other or with `adapter_config.json`. With `--base`, it also reports a target weight that the base "
    "lacks, or has in another shape.",
    "A loader will crash, or leave these layers as they were. Save the adapter again, or use the base that it was "
    "trained on.",
)
HALF = regex(r"(?s)(.*?)[._]?lora(?:_linear_layer|_embedding)?[._](A|B|a|b|down|up)((?:\..*)?)")
WRAPPERS = regex(  # words of a name that depend on who saved it
    r"(?:^|_)(?:base_model|base_layer|language_model|text_model|diffusion_model|text_encoder(?:_\d)?|model|transformer|unet"
    r"|lora|te\d?|processor|weight)(?=_|\Z)"
)


class Lora(NamedTuple):
    """MLX keeps both halves the other way round."""

    target: str
    a: Tensor
    b: Tensor

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The inputs, the rank of A, the rank of B and the outputs."""
        a, b = self.a.shape, self.b.shape
        if self.a.name.endswith("lora_a"):
            return (a[0], a[1], b[0], b[1]) if len(a) == 2 else (a[-1], a[-2], b[-1], b[-2])  # or a stack of experts
        return math.prod(a[1:]), a[0], b[1], b[0]


class Targets:
    """Finds a base's weights by the names that an adapter has for them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.by_key: dict[str, list[Tensor]] = defaultdict(list)
        self.by_tail: dict[str, list[Tensor]] = defaultdict(list)
        self.by_name = {tensor.name: tensor for tensor in tensors}
        for name, tensor in self.by_name.items():
            self.by_key[_key(name)].append(tensor)
            self.by_tail[_key(name.partition(".")[2])].append(tensor)

    def of(self, name: str) -> list[Tensor]:
        """One of the two may have a prefix, such as `bert.`, that the other lacks."""
        if name in self.by_name:
            return [self.by_name[name]]
        key, tail = _key(name), _key(name.removeprefix("base_model.model.").partition(".")[2])
        return self.by_key.get(key) or self.by_tail.get(key) or (tail and self.by_key.get(tail)) or []


def _key(name: str) -> str:
    return WRAPPERS.sub("", re.sub(r"[./]", "_", name)).strip("_")


@each_checkpoint
def broken_adapter(contents: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    halves: dict[tuple[str, str], dict[bool, Tensor]] = defaultdict(dict)
    for tensor in roles.loras(contents.weights.values()) if contents.loras and not contents.is_of_one_rank else ():
        if len(tensor.shape) > 1 and (found := HALF.fullmatch(tensor.name)):
            halves[found[1], found[3]][found[2] in ("B", "b", "up")] = tensor
    if not halves:
        return
    loras = [Lora(target, own[False], own[True]) for (target, _), own in halves.items() if len(own) == 2]
    empty = {tensor.name for tensor in contents.tensors.values() if not tensor.count}
    for is_b, what in (False, "an A without its B"), (True, "a B without its A"):
        lone = [own[is_b].name for own in halves.values() if list(own) == [is_b]]
        if lone and contents.is_whole and not empty and contents.path:
            yield contents.finding(
                BROKEN_ADAPTER, f"{len(lone):,} of {counted(len(halves), 'layer')} have {what}: {listed(lone)}"
            )
    if uneven := [lora for lora in loras if lora.sizes[1] != lora.sizes[2] and not lora.a.name.endswith("conv.weight")]:
        yield _one_for_all(contents, uneven, f"A has the rank {uneven[0].sizes[1]:,} and B {uneven[0].sizes[2]:,}")
    elif (config := contents.documents.adapter_config) and (
        stated := [(x, r) for x in loras if (r := _rank(config, x.target))]
    ):
        yield Compared("adapter_config.json: the ranks")
        if wrong := [(lora, rank) for lora, rank in stated if lora.sizes[1] != rank]:
            problem = f"adapter_config.json has the rank {wrong[0][1]:,}, but the weights have {wrong[0][0].sizes[1]:,}"
            yield _one_for_all(contents, [lora for lora, _ in wrong], problem)
    if contents.base is not None and loras:
        yield from _against_the_base(contents, loras, Targets(contents.base.values()))


def _rank(config: Mapping[str, Any], target: str) -> int | None:
    """AdaLoRA's ranks vary, and those of fused experts are multiples."""
    if isinstance(settings := config.get("lora_parameters"), dict):
        rank = settings.get("rank")
    elif config.get("peft_type") == "LORA" and not config.get("target_parameters"):
        patterns, module = config.get("rank_pattern") or {}, target.removeprefix("base_model.model.")
        try:
            rank = next(
                (own for key, own in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), config.get("r")
            )
        except (AttributeError, re.error):
            return None
    else:
        return None
    return rank if type(rank) is int else None


def _against_the_base(
    contents: CheckpointContext, loras: list[Lora], targets: Targets
) -> Iterator[Finding | Compared | NotChecked]:
    is_fused = contents.documents.adapter_config.get("target_parameters")
    found = [(lora, targets.of(f"{lora.target}.weight")) for lora in loras]
    lacking = [
        lora for lora, weights in found if not weights and not lora.target.endswith("lm_head")
    ]  # which may be tied
    is_renamed = [
        lora for lora in lacking if lora.target.startswith("lora_") or (is_fused and "experts" in lora.target)
    ]
    if is_renamed and (is_fused or len(is_renamed) > len(loras) // 2):
        reason = f"whether {counted(len(lacking), 'target')} fit the base, whose names follow another scheme"
        yield NotChecked(
            path=contents.path, reason=f"{reason}: {listed([lora.target for lora in lacking])}", blocking=True
        )
    elif lacking:
        yield _one_for_all(contents, lacking, "The base has no such weight")
    yield Compared(f"the base: {counted(len(loras) - len(lacking), 'target')}")
    if misfits := [
        (lora, weights[0]) for lora, weights in found if weights and not any(_fits(lora, w) for w in weights)
    ]:
        (inputs, _, _, outputs), weight = misfits[0][0].sizes, misfits[0][1]
        problem = (
            f"The adapter is for a weight of {[outputs, inputs]}, but the base's {weight.name} is {list(weight.shape)}"
        )
        yield _one_for_all(contents, [lora for lora, _ in misfits], problem)


def _fits(lora: Lora, weight: Tensor) -> bool:
    """Embeddings and GPT-2's layers are stored the other way round."""
    (inputs, _, _, outputs), shape = lora.sizes, weight.shape
    own = (
        shape[-2:] if len(lora.a.shape) == 3 and lora.a.name.endswith("lora_a") else (*shape[:1], math.prod(shape[1:]))
    )
    may_be_transposed = roles.is_token_table(weight) or re.search(r"\.(c_attn|c_proj|c_fc|q_attn)\.|embed", weight.name)
    return own == (outputs, inputs) or (own == (inputs, outputs) and bool(may_be_transposed))


def _one_for_all(contents: CheckpointContext, loras: list[Lora], problem: str) -> Finding:
    more = f"; the same goes for {counted(len(loras) - 1, 'more layer')}" if len(loras) > 1 else ""
    return contents.finding(BROKEN_ADAPTER, problem + more, loras[0].a.name)
