"""Rules about the configs beside a model's weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorcheck.records import Finding, Rule, TensorReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.words import number

TITLE = "Configs"

BAD_CONFIG = Rule(
    "bad-config",
    "error",
    "A config or a tokenizer that its loader cannot parse. It may be cut short, empty, a Git LFS pointer, a server's "
    "error reply, or in a pipeline that of another library than `model_index.json` names. An adapter's config and "
    "`trainer_state.json` count too. So does a file that is absent although the others call for it: the config of a "
    "pipeline's component, of a PEFT adapter or of a model that has a `generation_config.json`; a tokenizer's "
    "vocabulary; sentence-transformers' `modules.json`, or a file of a module that it lists; or the weights for an "
    "`adapter_config.json` that lies beside a whole model. It is a warning for `generation_config.json`, without "
    "which a model loads, and for a file that has a byte order mark (BOM) or is in UTF-16, which tensorcheck reads "
    "and transformers does not.",
    "The model will not load. Fetch or save this file again.",
    is_damage=True,
)
RESAVE = "Save it as UTF-8 without a BOM."
DEFAULTS_ARE_USED = "The model loads, but loses its stop tokens and its settings for sampling. Fetch or save it again."

UNTIED_HEAD = Rule(
    "untied-head",
    "warning",
    "An output head that differs from the embedding that it is tied to. The config says that they are tied, but both "
    "are stored, and their statistics differ.",
    "A loader that ties them throws the trained head away. Set `tie_word_embeddings` to false, if both were trained.",
    is_damage=True,
)


@each_checkpoint
def untied_head(checkpoint: CheckpointContext) -> Iterator[Finding]:
    if not checkpoint.documents.config or checkpoint.documents.is_tied is not True:
        return
    stored = [tensor for name, tensor in checkpoint.tensors.items() if name not in checkpoint.quantised.uses]
    if found := head_and_embedding(stored, lambda tensor: checkpoint.statistics(tensor.name)):
        head, embedding, are_alike = found
        if not are_alike:
            problem = f"config.json ties it to {embedding.name}, but they differ"
            norms = f"their norms are {number(head.l2)} and {number(embedding.l2)}"
            yield checkpoint.finding(UNTIED_HEAD, f"{problem}: {norms}", head.name)


def head_and_embedding(
    tensors: Sequence[Tensor], statistics: Callable[[Tensor], TensorReport | None]
) -> tuple[TensorReport, TensorReport, bool] | None:
    """Gives the statistics of both, if both are stored and known, and says whether one is a copy of the other."""
    read = {table: found for table in roles.token_tables(tensors) if table.count and (found := statistics(table))}
    heads = [table for table in read if roles.is_head(table)]
    if len(heads) != 1:
        return None
    head = read.pop(heads[0])
    embeddings = [found for table, found in read.items() if table.shape == head.shape]
    return (head, embeddings[0], any(_are_alike(head, other) for other in embeddings)) if embeddings else None


def _are_alike(a: TensorReport, b: TensorReport) -> bool:
    """Whether two tensors have the same statistics, within their accuracy and that of a cast."""
    tolerance, scale = 2e-6 if a.dtype == b.dtype else 1e-2, (a.l1 or 0) / a.count
    pairs = (a.l1, b.l1), (a.l2, b.l2), (a.min, b.min), (a.max, b.max)
    has_same_mean = abs((a.mean or 0) - (b.mean or 0)) <= tolerance * scale
    return has_same_mean and all(math.isclose(x or 0, y or 0, rel_tol=tolerance) for x, y in pairs)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a config with its language model's settings, which a model that also sees or hears keeps apart."""
    return {**nested, **config} if isinstance(nested := config.get("text_config"), dict) else config
