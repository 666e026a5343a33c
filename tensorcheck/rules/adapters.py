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
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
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
    """The two halves that adapt one weight. MLX keeps both transposed."""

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
        """Gives the weights that a name may mean. Either side may have a prefix, such as `bert.`, of its own."""
        if name in self.by_name:
            return [self.by_name[name]]
        key, tail = _key(name), _key(name.removeprefix("base_model.model.").partition(".")[2])
        return self.by_key.get(key) or self.by_tail.get(key) or (tail and self.by_key.get(tail)) or []


def _key(name: str) -> str:
    return WRAPPERS.sub("", re.sub(r"[./]", "_", name)).strip("_")


@each_checkpoint
def broken_adapter(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    if not checkpoint.loras or checkpoint.is_of_one_rank:
        return
    halves: dict[tuple[str, str], dict[bool, Tensor]] = defaultdict(dict)  # by target and adapter, then by being B
    for tensor in roles.loras(checkpoint.weights.values()):
        found = HALF.fullmatch(tensor.name)
        if found and len(tensor.shape) > 1:
            halves[found[1], found[3]][found[2] in ("B", "b", "up")] = tensor
    loras = [Lora(target, own[False], own[True]) for (target, _), own in halves.items() if len(own) == 2]
    is_gathered = all(tensor.count for tensor in checkpoint.tensors.values())
    for is_b, what in (False, "an A without its B"), (True, "a B without its A"):
        lone = [own[is_b].name for own in halves.values() if list(own) == [is_b]]
        if lone and checkpoint.is_whole and is_gathered and checkpoint.path:
            problem = f"{len(lone):,} of {counted(len(halves), 'layer')} have {what}: {listed(lone)}"
            yield checkpoint.finding(BROKEN_ADAPTER, problem)
    yield from _ranks(checkpoint, loras)
    if checkpoint.base is not None and loras:
        yield from _against_the_base(checkpoint, loras, Targets(checkpoint.base.values()))


def _ranks(checkpoint: CheckpointContext, loras: list[Lora]) -> Iterator[Finding | Compared]:
    """Compares each A's rank with its B's, and then with the config's."""
    uneven = [lora for lora in loras if lora.sizes[1] != lora.sizes[2] and not lora.a.name.endswith("conv.weight")]
    if uneven:
        yield _one_for_all(checkpoint, uneven, f"A has the rank {uneven[0].sizes[1]:,} and B {uneven[0].sizes[2]:,}")
        return
    stated = {lora: _rank(checkpoint.documents.adapter_config, lora.target) for lora in loras}
    if any(stated.values()):
        yield Compared("adapter_config.json: the ranks")
    wrong = [lora for lora, rank in stated.items() if rank and rank != lora.sizes[1]]
    if wrong:
        problem = f"adapter_config.json has the rank {stated[wrong[0]]:,}, but the weights have {wrong[0].sizes[1]:,}"
        yield _one_for_all(checkpoint, wrong, problem)


def _rank(config: Mapping[str, Any], target: str) -> int | None:
    """Gives the rank that a config states, if any. AdaLoRA's ranks vary, and fused experts have multiples."""
    if isinstance(config.get("lora_parameters"), dict):
        rank = config["lora_parameters"].get("rank")
    elif config.get("peft_type") == "LORA" and not config.get("target_parameters"):
        patterns, module = config.get("rank_pattern") or {}, target.removeprefix("base_model.model.")
        try:
            ranks = (own for key, own in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            rank = next(ranks, config.get("r"))
        except (AttributeError, re.error):
            return None
    else:
        return None
    return rank if type(rank) is int else None


def _against_the_base(
    checkpoint: CheckpointContext, loras: list[Lora], targets: Targets
) -> Iterator[Finding | Compared | NotChecked]:
    is_fused = checkpoint.documents.adapter_config.get("target_parameters")
    found = [(lora, targets.of(f"{lora.target}.weight")) for lora in loras]
    absent = (lora for lora, weights in found if not weights)
    lacking = [lora for lora in absent if not lora.target.endswith("lm_head")]  # which may be tied
    renamed = sum(lora.target.startswith("lora_") or bool(is_fused and "experts" in lora.target) for lora in lacking)
    if renamed and (is_fused or renamed > len(loras) // 2):
        targets_named = listed([lora.target for lora in lacking])
        reason = f"whether {counted(len(lacking), 'target')} fit the base, whose names follow another scheme"
        yield NotChecked(path=checkpoint.path, reason=f"{reason}: {targets_named}", blocking=True)
    elif lacking:
        yield _one_for_all(checkpoint, lacking, "The base has no such weight")
    yield Compared(f"the base: {counted(len(loras) - len(lacking), 'target')}")
    misfits = [(lora, weights[0]) for lora, weights in found if weights and not any(_fits(lora, w) for w in weights)]
    if misfits:
        lora, weight = misfits[0]
        inputs, _, _, outputs = lora.sizes
        problem = f"The adapter is for a weight of {[outputs, inputs]}"
        problem += f", but the base's {weight.name} is {list(weight.shape)}"
        yield _one_for_all(checkpoint, [lora for lora, _ in misfits], problem)


def _fits(lora: Lora, weight: Tensor) -> bool:
    """Whether it has the shape that the halves are for. Embeddings and GPT-2's layers are stored transposed."""
    (inputs, _, _, outputs), shape = lora.sizes, weight.shape
    is_of_experts = len(lora.a.shape) == 3 and lora.a.name.endswith("lora_a")
    own = shape[-2:] if is_of_experts else (*shape[:1], math.prod(shape[1:]))
    may_be_transposed = roles.is_token_table(weight) or re.search(r"\.(c_attn|c_proj|c_fc|q_attn)\.|embed", weight.name)
    return own == (outputs, inputs) or (own == (inputs, outputs) and bool(may_be_transposed))


def _one_for_all(checkpoint: CheckpointContext, loras: list[Lora], problem: str) -> Finding:
    more = f"; the same goes for {counted(len(loras) - 1, 'more layer')}" if len(loras) > 1 else ""
    return checkpoint.finding(BROKEN_ADAPTER, problem + more, loras[0].a.name)
