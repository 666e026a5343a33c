"""Rules about LoRA adapters, as PEFT, kohya, diffusers and MLX save them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensorcheck.records import Finding, NotChecked, Rule
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.loras import (
    CONV_1D,
    Lora,
    Targets,
    is_b,
    pairs_among,
    stated_for,
    unknown_setting,
    with_layers_repeated,
)
from tensorcheck.words import counted, listed

TITLE = "Adapters"

BROKEN_ADAPTER = Rule(
    "broken-adapter",
    "error",
    "A LoRA adapter whose parts do not fit together. An A matrix lacks its B or the reverse, or the ranks disagree "
    "with each other or with `adapter_config.json`. With `--base`, it also reports a target weight that the base "
    "lacks or has in another shape, and a saved embedding of another size than the base's.",
    "A loader will crash, or leave these layers as they were. Save the adapter again, or use the base that it was "
    "trained on.",
)
RESIZE = "The adapter was trained with added tokens. Call `resize_token_embeddings` on the base before loading it."
# These keys stop the check of a merge, but not that of the shapes.
WITHOUT_EFFECT_ON_SHAPES = (
    "init_lora_weights",
    "loftq_config",
    "corda_config",
    "alora_invocation_tokens",
    "layer_replication",
)


@each_checkpoint
def broken_adapter(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    if not checkpoint.loras or checkpoint.is_of_one_rank:
        return
    loras, lone = pairs_among(checkpoint.weights.values())
    is_gathered = all(tensor.count for tensor in checkpoint.tensors.values())
    for has_b, what in (False, "an A without its B"), (True, "a B without its A"):
        names = [half.name for half in lone if is_b(half) == has_b]
        if names and checkpoint.is_whole and is_gathered and checkpoint.path:
            problem = f"{len(names):,} of {counted(len(loras) + len(lone), 'layer')} have {what}: {listed(names)}"
            yield checkpoint.finding(BROKEN_ADAPTER, problem)
    config = checkpoint.documents.adapter_config
    if config.get("peft_type") == "LORA" and (unknown := unknown_setting(config, *WITHOUT_EFFECT_ON_SHAPES)):
        reason = f"the shapes of its pairs, because of {unknown}"
        yield NotChecked(path=checkpoint.path, reason=reason, blocking=checkpoint.base is not None)
        return
    yield from _ranks(checkpoint, loras)
    if checkpoint.base is not None and loras:
        targets = Targets(with_layers_repeated(checkpoint.base, config).values())
        yield from list(_saved_tables(checkpoint, targets))[:1] or _against_the_base(checkpoint, loras, targets)


def _ranks(checkpoint: CheckpointContext, loras: list[Lora]) -> Iterator[Finding | Compared]:
    """Compares each A's rank with its B's, and then with the config's."""
    uneven = [lora for lora in loras if lora.sizes[1] != lora.sizes[2] and not lora.a.name.endswith("conv.weight")]
    if uneven:
        yield _finding_for(checkpoint, uneven, f"A has the rank {uneven[0].sizes[1]:,} and B {uneven[0].sizes[2]:,}")
        return
    stated = {lora: _rank(checkpoint.documents.adapter_config, lora.target) for lora in loras}
    if any(stated.values()):
        yield Compared("adapter_config.json: the ranks")
    wrong = [lora for lora, rank in stated.items() if rank and rank != lora.sizes[1]]
    if wrong:
        problem = f"adapter_config.json has the rank {stated[wrong[0]]:,}, but the weights have {wrong[0].sizes[1]:,}"
        yield _finding_for(checkpoint, wrong, problem)


def _rank(config: Mapping[str, Any], target: str) -> int | None:
    """Gives the rank that a config states, if any. AdaLoRA's ranks vary, and fused experts have multiples."""
    if isinstance(config.get("lora_parameters"), dict):
        rank = config["lora_parameters"].get("rank")
    elif config.get("peft_type") == "LORA" and not config.get("target_parameters"):
        rank = stated_for(config, "r", "rank_pattern", target)
    else:
        return None
    return rank if type(rank) is int else None


def _saved_tables(checkpoint: CheckpointContext, targets: Targets) -> Iterator[Finding]:
    """Finds a saved embedding or head of another size than the base's, into which PEFT cannot load it."""
    for saved in (tensor for tensor in checkpoint.weights.values() if not roles.is_lora(tensor)):
        for table in filter(roles.is_token_table, targets.of(saved.name)):
            if table.shape != saved.shape:
                problem = f"Its shape is {list(saved.shape)}, but the base's {table.name} is {list(table.shape)}"
                advice = RESIZE if table.shape[1:] == saved.shape[1:] else None
                yield BROKEN_ADAPTER.finding(problem, saved.path, saved.name, advice=advice)


def _against_the_base(
    checkpoint: CheckpointContext, loras: list[Lora], targets: Targets
) -> Iterator[Finding | Compared | NotChecked]:
    is_fused = checkpoint.documents.adapter_config.get("target_parameters")
    found = [(lora, targets.of_a_pair(lora)) for lora in loras]
    absent = (lora for lora, weights in found if not weights)
    lacking = [lora for lora in absent if not lora.target.endswith("lm_head")]  # which may be tied
    renamed = sum(lora.target.startswith("lora_") or bool(is_fused and "experts" in lora.target) for lora in lacking)
    if renamed and (is_fused or renamed > len(loras) // 2):
        targets_named = listed([lora.target for lora in lacking])
        reason = f"whether {counted(len(lacking), 'target')} fit the base, whose names follow another scheme"
        yield NotChecked(path=checkpoint.path, reason=f"{reason}: {targets_named}", blocking=True)
    elif lacking:
        yield _finding_for(checkpoint, lacking, "The base has no such weight")
    yield Compared(f"the base: {counted(len(loras) - len(lacking), 'target')}")
    misfits = [(lora, weights[0]) for lora, weights in found if weights and not any(_fits(lora, w) for w in weights)]
    if misfits:
        lora, weight = misfits[0]
        inputs, _, _, outputs = lora.sizes
        problem = f"The adapter is for a weight of {[outputs, inputs]}"
        problem += f", but the base's {weight.name} is {list(weight.shape)}"
        yield _finding_for(checkpoint, [lora for lora, _ in misfits], problem)


def _fits(lora: Lora, weight: Tensor) -> bool:
    """Whether it has the shape that the halves are for. Embeddings and GPT-2's layers are stored transposed."""
    (inputs, _, _, outputs), shape = lora.sizes, weight.shape
    is_of_experts = len(lora.a.shape) == 3 and lora.a.name.endswith("lora_a")
    own = shape[-2:] if is_of_experts else (*shape[:1], math.prod(shape[1:]))
    may_be_transposed = roles.is_token_table(weight) or CONV_1D.fullmatch(weight.name) or "embed" in lora.a.name
    return own == (outputs, inputs) or (own == (inputs, outputs) and bool(may_be_transposed))


def _finding_for(checkpoint: CheckpointContext, loras: list[Lora], problem: str) -> Finding:
    """Reports the first pair's problem, and counts the others that have it."""
    more = f"; the same goes for {counted(len(loras) - 1, 'more layer')}" if len(loras) > 1 else ""
    return checkpoint.finding(BROKEN_ADAPTER, problem + more, loras[0].a.name)
