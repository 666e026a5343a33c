"""Holds the vocabulary, the other tables, the labels and the width to the config."""

import re
from collections.abc import Iterator
from itertools import product

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.configs.fit import OF_LAYERS, WIDTHS, ConfigSection, Fit, StatedSize
from tensorcheck.rules.stacks import NUMBERED

EMBEDDING_WIDTHS = "embedding_size", "word_embed_proj_dim", "d_embed", "embedding_dim", "input_embedding_size"
GAIN = regex(r"(?i)norm|ln")
OF_IMAGES = regex(r"quantize|vq|audio|codebook")  # which are tables of other tokens
CLASSIFIES = regex(r"For(Sequence|Token|Image|Audio|Video)Classification")
CLASSIFIER = regex(r"(classifier|score|classification_head)(\.out_proj|\.1)?\.weight")
# What is compared, its keys, the table, and how many rows some models reserve beyond the stated ones.
TABLES = (
    ("positions", ("n_positions", "max_position_embeddings"), r"(\w+\.)?(embeddings\.position_embeddings|wpe)", 2),
    ("positions", ("max_source_positions",), r"(model\.)?encoder\.embed_positions", 2),
    ("positions", ("max_target_positions",), r"(model\.)?decoder\.embed_positions", 2),
    ("positions", ("relative_attention_num_buckets",), r".*SelfAttention\.relative_attention_bias", 0),
    ("token types", ("type_vocab_size",), r"(\w+\.)?embeddings\.token_type_embeddings", 0),
)
IN_TABLES = "position", "wpe", "relative_attention_bias", "token_type"
LONGEST_VECTOR = 8  # times the width, as for the bias of a gated MLP


def vocabularies(fit: Fit) -> Iterator[Finding]:
    layers = (member for stack in fit.stacks if OF_LAYERS.search(stack.name) for member in stack.members.values())
    inside = {tensor for member in layers for tensor in member.values()}
    outside = [tensor for tensor in fit.tensors.values() if tensor not in inside and len(tensor.shape) == 2]
    stated = {section.path: (section, size) for section in fit.sections if (size := section.size("vocab_size"))}
    if "text_config." in stated:
        names = [tensor.name for tensor in outside if _is_a_table(tensor)]
        stated.pop("", None)  # which older versions left at its default
        for path in stated.keys() - {"text_config."}:
            if not any(map(stated[path][0].may_own, names)):  # a tower that copies the key, and has no table
                del stated[path]
    others = (item for section in fit.sections for item in section.settings.items() if item[0] != "vocab_size")
    known = {value for key, value in others if "vocab" in key and type(value) is int}
    known |= {size.number for _, size in stated.values()}
    for section, size in stated.values():
        yield from _vocabulary(fit, section, size, outside, known, is_the_only=len(stated) == 1)


def _vocabulary(
    fit: Fit, section: ConfigSection, size: StatedSize, outside: list[Tensor], known: set[int], is_the_only: bool
) -> Iterator[Finding]:
    """Holds the token tables to one `vocab_size`. `outside` are the matrices in no layer, and `known` all sizes."""
    tables = list(filter(_is_a_table, outside))
    widths = {section.number(key) for key in (*WIDTHS, *EMBEDDING_WIDTHS)}
    if any(size.number in tensor.shape for tensor in outside):
        fit.compared.append("vocabulary")
        tables = [table for table in tables if is_the_only and not NUMBERED.search(table.name)]
        is_absent = bool(tables) and not _has_an_embedding(outside, size) and not fit.checkpoint.documents.is_tied
    else:
        is_absent = not tables
        tables = [t for t in tables if section.may_own(t.name) and (is_the_only or t.shape[1] in widths)]
    if is_absent and is_the_only and fit.takes_tokens:
        yield fit.mismatch(size, "the weights have no embedding")
    elif odd := [table for table in tables if table.shape[0] not in known and not _is_padded(table, section, size)]:
        fit.compared.append("vocabulary")
        yield fit.mismatch(size, f"it has {odd[0].shape[0]:,} rows", odd[0])


def rows(fit: Fit) -> Iterator[Finding]:
    """Holds the small tables to their keys. The longest text, for one, is often edited by hand."""
    tensors, section = roles.named(list(fit.tensors.values()), *IN_TABLES), fit.sections[0]
    for (what, keys, module, reserved), tensor in product(TABLES, tensors):
        size = section.size(*keys)
        if size and len(tensor.shape) >= 2 and re.fullmatch(rf"{module}\.weight", tensor.name):
            fit.compared.append(what)
            if not any(0 <= tensor.shape[0] - length <= reserved for length in section.numbers_ending(*keys)):
                yield fit.misfit(size, tensor)


def labels(fit: Fit) -> Iterator[Finding]:
    own = (section for section in fit.sections if section.path in ("", "text_config."))
    sizes = [size for section in own if (size := section.size("num_labels") or section.length("id2label"))]
    sizes = sizes or [StatedSize("no id2label, so the number of labels is", 2)]
    if fit.has_a_usual_class and CLASSIFIES.search(fit.config["architectures"][0]):
        for head in (t for name, t in fit.tensors.items() if len(t.shape) == 2 and CLASSIFIER.fullmatch(name)):
            fit.compared.append("labels")
            if not any(size.number == head.shape[0] for size in sizes):
                yield fit.misfit(sizes[0], head)


def widths(fit: Fit) -> Iterator[Finding]:
    for section in fit.sections:
        size = section.size(*WIDTHS)
        if size and not section.path and not any(other.stacks for other in fit.sections):
            yield from _anywhere(fit, section.size("d_latents") or size)  # a Perceiver may not use its `d_model`
        if not size or not section.stacks:
            continue
        fit.compared.append("width")
        stated = {section.number(key) for key in WIDTHS}
        members = [tensor for _, tensor in fit.within(section)]
        largest = max(members, key=lambda tensor: tensor.count)
        if largest.count > LONGEST_VECTOR * size.number and all(len(tensor.shape) < 2 for tensor in members):
            yield fit.mismatch(size, "its layers have no matrix, as if a sharding wrapper had flattened them", largest)
            continue
        gains = [t for name, t in fit.within(section) if len(t.shape) == 1 and GAIN.search(name)]
        # Fused projections have other sizes too, so a stated width must be among their inputs.
        sizes = {tensor.shape[0] for tensor in gains}
        sizes.update(length for tensor in members for length in tensor.shape[1:])
        tables = roles.token_tables(list(fit.tensors.values()))
        tables = [t for t in tables if _is_a_table(t) and t.shape[0] == section.number("vocab_size")]
        agreed = {tensor.shape[-1] for tensor in (*gains, *tables)}
        if tables and gains and len(agreed) == 1:
            sizes = agreed
        if sizes and sizes.isdisjoint(stated):
            yield fit.misfit(size, next(iter(gains), members[0]))


def _anywhere(fit: Fit, width: StatedSize) -> Iterator[Finding]:
    """Checks that some matrix has the width, where no layers were found."""
    matrices = [tensor for tensor in fit.tensors.values() if len(tensor.shape) > 1]
    if fit.stacks and matrices and not any(width.number in tensor.shape for tensor in matrices):
        yield fit.mismatch(width, "no weight has an axis of that length")


def _is_a_table(tensor: Tensor) -> bool:
    return roles.is_token_table(tensor) and not OF_IMAGES.search(tensor.name)


def _has_an_embedding(tensors: list[Tensor], size: StatedSize) -> bool:
    return any(
        not roles.is_head(tensor) and (size.number in tensor.shape or "emb" in tensor.name) for tensor in tensors
    )


def _is_padded(table: Tensor, section: ConfigSection, size: StatedSize) -> bool:
    """Whether the config explains extra rows: for images, for the codes of sounds, or to fill a multiple."""
    spare, settings = table.shape[0] - size.number, section.settings
    multiples = (value for key, value in settings.items() if re.search(r"pad_vocab|vocab.*divisible", key))
    has_more_tokens = not settings.keys().isdisjoint(("cross_attention_layers", "num_codebooks", "num_channels"))
    return spare > 0 and (has_more_tokens or any(type(multiple) is int and spare < multiple for multiple in multiples))
