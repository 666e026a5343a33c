"""Rules about LoRA adapters, as PEFT, kohya, diffusers and MLX save them."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from tensorcheck.records import Finding, NotChecked, Rule
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.loras import (
    CONV_1D,
    PEFT_PREFIX,
    Lora,
    Targets,
    is_b,
    pairs_among,
    stated_for,
    unknown_setting,
    with_layers_repeated,
)
from tensorcheck.rules.names import STRIPPED_BY_REPAIR
from tensorcheck.rules.stacks import NUMBERED
from tensorcheck.words import counted, listed, spelled

TITLE = "Adapters"

BROKEN_ADAPTER = Rule(
    "broken-adapter",
    "error",
    "A LoRA adapter whose parts do not fit together. An A matrix lacks its B or the reverse, or the ranks disagree "
    "with each other or with `adapter_config.json`. That config may also leave out a layer that has a pair, disagree "
    "about DoRA or the method, or have no pairs at all beside it; or PEFT's prefix is absent from the names, or there "
    "twice. With `--base`, it also reports a target weight that the base lacks or has in another shape, a saved "
    "embedding of another size than the base's, and a pair or a saved module that the config calls for and the file "
    "lacks.",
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
NAMED_METHODS = "IA3 LOKR OFT BOFT VERA HRA FOURIERFT VBLORA RANDLORA DELORA GRALORA POLY LN_TUNING TRAINABLE_TOKENS"
METHODS = {method: f".{method.lower()}_" for method in NAMED_METHODS.split()}  # with a word in their tensors' names
METHODS |= {"ADALORA": ".lora_E", "LOHA": ".hada_"}
METHODS |= dict.fromkeys(("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"), "prompt_embeddings")


@each_checkpoint
def broken_adapter(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    config = checkpoint.documents.adapter_config
    is_of_peft = config.get("peft_type") == "LORA"
    if config and checkpoint.is_whole and (problem := _of_another_method(checkpoint)):
        yield checkpoint.finding(BROKEN_ADAPTER, problem)
        return
    if not (checkpoint.loras or is_of_peft) or checkpoint.is_of_one_rank:
        return
    from tensorcheck.rules.coverage import absent_from, lone_gaps  # which other models do without

    loras, lone = pairs_among(checkpoint.weights.values())
    is_gathered = all(tensor.count for tensor in checkpoint.tensors.values())
    for has_b, what in (False, "an A without its B"), (True, "a B without its A"):
        names = [half.name for half in lone if is_b(half) == has_b]
        if names and checkpoint.is_whole and is_gathered and checkpoint.path:
            problem = f"{len(names):,} of {counted(len(loras) + len(lone), 'layer')} have {what}: {listed(names)}"
            yield checkpoint.finding(BROKEN_ADAPTER, problem)
    if is_of_peft and (unknown := unknown_setting(config, *WITHOUT_EFFECT_ON_SHAPES)):
        reason = f"the shapes of its pairs, because of {unknown}"
        yield NotChecked(path=checkpoint.path, reason=reason, blocking=checkpoint.base is not None)
        return
    has_pefts_pairs = is_of_peft and is_gathered and not lone
    if has_pefts_pairs and checkpoint.tensors:
        yield from islice(_what_peft_would_skip(checkpoint, loras), 1)
    yield from _ranks(checkpoint, loras)
    if checkpoint.base is not None and loras:
        targets = Targets(with_layers_repeated(checkpoint.base.tensors, config).values())
        results = list(list(_saved_tables(checkpoint, targets))[:1] or _against_the_base(checkpoint, loras, targets))
        yield from results
        fits = all(isinstance(result, Compared) for result in results)
        if has_pefts_pairs and fits and (absent := list(absent_from(checkpoint, loras, targets))):
            problem = f"adapter_config.json calls for what is not stored: {listed(absent)}"
            yield checkpoint.finding(BROKEN_ADAPTER, problem)
    elif has_pefts_pairs and checkpoint.is_whole and (gaps := list(lone_gaps(config, loras))):
        reason = f"whether it lost the pair for {listed(gaps)}, which its other layers have: give --base"
        yield NotChecked(path=checkpoint.path, reason=reason, blocking=True)


def _of_another_method(checkpoint: CheckpointContext) -> str | None:
    """Finds a `peft_type` whose tensors are not the stored ones. A method that is not known may have any."""
    method, names = checkpoint.documents.adapter_config.get("peft_type"), checkpoint.tensors
    if not isinstance(method, str) or not method.isupper():
        is_wrong = any(name.startswith(PEFT_PREFIX) for name in names)
    elif method == "LORA":
        is_wrong = any(name.endswith(METHODS["ADALORA"]) for name in names)
    else:
        is_wrong = method in METHODS and bool(names) and not any(METHODS[method] in name for name in names)
    problem = f"adapter_config.json has the peft_type {spelled(method)}, for which PEFT does not load these tensors"
    return problem if is_wrong else None


def _what_peft_would_skip(checkpoint: CheckpointContext, loras: list[Lora]) -> Iterator[Finding]:
    """Finds what PEFT loads with only a warning, although a part of the adapter is then lost."""
    config = checkpoint.documents.adapter_config
    if not loras:
        yield checkpoint.finding(BROKEN_ADAPTER, "adapter_config.json is a LoRA's, but no pair of matrices is stored")
    if doubled := [lora for lora in loras if lora.target.startswith(2 * PEFT_PREFIX)]:
        yield _finding_for(checkpoint, doubled, f"Its name has `{PEFT_PREFIX}` twice, so the model was wrapped twice")
    if bare := [lora for lora in loras if not lora.target.startswith((PEFT_PREFIX, *STRIPPED_BY_REPAIR))]:
        yield _finding_for(checkpoint, bare, f"Its name does not start with `{PEFT_PREFIX}`, so PeftModel skips it")
    if left_out := [lora for lora in loras if _is_left_out(config, lora.target)]:
        yield _finding_for(checkpoint, left_out, "adapter_config.json does not have it among its targets")
    has_magnitudes = any("lora_magnitude_vector" in name for name in checkpoint.tensors)
    if bool(config.get("use_dora")) != has_magnitudes:
        stated = "lacks use_dora, but DoRA's" if has_magnitudes else "has use_dora, but no"
        yield checkpoint.finding(BROKEN_ADAPTER, f"adapter_config.json {stated} magnitudes are stored")


def _is_left_out(config: Mapping[str, Any], target: str) -> bool:
    """Whether a list of targets surely lacks one. It goes by the last word of each, since loaders rename the rest."""
    modules, layers, words = config.get("target_modules"), config.get("layers_to_transform"), target.split(".")
    if not isinstance(modules, list) or config.get("target_parameters") or config.get("ensure_weight_tying"):
        return False
    if target.removeprefix(PEFT_PREFIX) in modules:  # to which no choice of layers applies
        return False
    numbers = [int(word) for word in words if word.isdecimal() and len(word) < 10]
    is_in_another_layer = isinstance(layers, list) and layers and numbers and not any(n in layers for n in numbers)
    return bool(is_in_another_layer) or not any(str(module).rpartition(".")[2] in words for module in modules)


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
    tables = roles.token_tables(list(targets.by_name.values()))  # which are stored once, if they are tied
    absent = (lora for lora, weights in found if not weights and not lora.target.endswith("lm_head"))
    lacking = [lora for lora in absent if not any(_fits(lora, table) for table in tables)]
    renamed = sum(lora.target.startswith("lora_") or bool(is_fused and "experts" in lora.target) for lora in lacking)
    if (renamed and (is_fused or renamed > len(loras) // 2)) or _may_be_renamed(lacking, targets):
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


def _may_be_renamed(lacking: list[Lora], targets: Targets) -> bool:
    """Whether the base has their layers at their width. transformers renames the weights of some as it loads them."""
    wanted = {(found[1], lora.sizes[0]) for lora in lacking if (found := NUMBERED.search(lora.target))}
    numbered = ((found[1], tensor) for name, tensor in targets.by_name.items() if (found := NUMBERED.search(name)))
    return bool(wanted) and wanted <= {(number, math.prod(tensor.shape[1:])) for number, tensor in numbered}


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
