"""Rules about the configs and tokenizers beside a model's weights."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, TensorReport
from tensorcheck.records.documents import Compared
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.words import counted, listed, number

TITLE = "Configs and tokenizers"

BAD_CONFIG = Rule(
    "bad-config",
    "error",
    "A config or a tokenizer that its loader cannot parse. It may be cut short, empty, or a Git LFS pointer. An "
    "adapter's config and `trainer_state.json` count too. It is a warning if the file has a byte order mark (BOM) or "
    "is in UTF-16, which tensorcheck reads and transformers does not.",
    "The model will not load. Fetch or save this file again.",
    is_damage=True,
)
RESAVE = "Save it as UTF-8 without a BOM."

TOKENIZER_MISMATCH = Rule(
    "tokenizer-mismatch",
    "warning",
    "A token whose id is past the embedding's last row. An embedding with extra rows is fine. It is only a note if all "
    "such tokens are mask, image or audio tokens, which a text model is never given.",
    "Tokens were added without `resize_token_embeddings`, or this is another model's tokenizer. Using one of them "
    "crashes.",
    is_damage=True,
)
PLACEHOLDER = regex(r"(?i)<.*(mask|image|audio|video|soft_token).*>|\[mask\]")
NEVER_GIVEN = "Published models have such tokens too. There is nothing to do unless you give them to this model."


@each_checkpoint
def tokenizer_mismatch(checkpoint: CheckpointContext) -> Iterator[Finding | Compared]:
    if not (tokens := checkpoint.documents.tokens) or checkpoint.is_of_one_rank:
        return
    tables = [t for t in roles.token_tables(list(checkpoint.weights.values())) if not roles.is_head(t) and t.count]
    if not (table := max(tables, key=lambda table: table.shape[0], default=None)):
        return
    rows, name = table.shape[0], os.path.basename(tokens.path)
    beyond = [token for number, token in sorted(tokens.added.items()) if number >= rows]
    yield Compared(f"{name}: highest token id")
    if beyond or tokens.plain > rows:
        highest = max(tokens.plain - 1, *tokens.added, 0)
        problem = f"{name} has ids up to {highest:,}, but {table.name} has {counted(rows, 'row')}"
        if tokens.plain <= rows + len(beyond):
            problem += f", and so none for {listed(beyond)}"
        is_harmless = beyond and tokens.plain <= rows + len(beyond) and all(map(PLACEHOLDER.fullmatch, beyond))
        options: dict[str, Any] = {"severity": "note", "advice": NEVER_GIVEN} if is_harmless else {}
        yield TOKENIZER_MISMATCH.finding(problem, tokens.path, **options)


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
    if text_settings(checkpoint.documents.config).get("tie_word_embeddings") is not True:
        return
    tables = roles.token_tables(list(checkpoint.tensors.values()))
    stored = (table for table in tables if table.count and table.name not in checkpoint.quantised.uses)
    read = {table: found for table in stored if (found := checkpoint.statistics(table.name))}
    heads = [table for table in read if roles.is_head(table)]
    for head in heads if len(heads) == 1 else ():
        embeddings, found = (
            [read[table] for table in read if table is not head and table.shape == head.shape],
            read[head],
        )
        if embeddings and not any(_are_alike(found, embedding) for embedding in embeddings):
            problem = f"config.json ties it to {embeddings[0].name}, but they differ"
            norms = f"their norms are {number(found.l2)} and {number(embeddings[0].l2)}"
            yield checkpoint.finding(UNTIED_HEAD, f"{problem}: {norms}", head.name)


def _are_alike(a: TensorReport, b: TensorReport) -> bool:
    """Allows for the accuracy of the statistics, and for a cast of one of the two."""
    tolerance, scale = 2e-6 if a.dtype == b.dtype else 1e-2, (a.l1 or 0) / a.count
    pairs = (a.l1, b.l1), (a.l2, b.l2), (a.min, b.min), (a.max, b.max)
    has_same_mean = abs((a.mean or 0) - (b.mean or 0)) <= tolerance * scale
    return has_same_mean and all(math.isclose(x or 0, y or 0, rel_tol=tolerance) for x, y in pairs)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that also sees or hears keeps those of its language model apart."""
    return {**nested, **config} if isinstance(nested := config.get("text_config"), dict) else config
