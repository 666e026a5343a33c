"""The rule that holds the weights to their config. It knows the keys that configs use, and no model by name."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked, Rule
from tensorcheck.records.documents import Compared
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.sections import ConfigSection, LayerCount, StatedSize, layer_counts, sections_of
from tensorcheck.rules.stacks import NUMBERED, Stack, stacks_in, stacks_within

TITLE = "Weights and their config"

CONFIG_MISMATCH = Rule(
    "config-mismatch",
    "error",
    "Weights that do not fit their config. Layers or experts are missing; the embedding is missing, or has another "
    "vocabulary size or width; projections disagree with the number of heads or the sizes; or only one of the weights "
    "and the config is quantised. Extra layers are a warning, unless the config explains them, as with multi-token "
    "prediction. Only sizes that the config states are compared. A GGUF file's metadata is its config.",
    "A loader will crash, or fill what is missing with random weights. The config belongs to another model, or the "
    "weights were pruned, resized or only partly saved. Save both again together.",
    is_damage=True,
)
IGNORED = "A loader ignores the extra layers. If the model was meant to have fewer layers, there is nothing to do."

EXTRA_LAYERS = (
    "num_nextn_predict_layers",
    "mtp_num_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)
WIDTHS = "hidden_size", "d_model", "n_embd", "dim", "embed_dim", "emb_dim"
EMBEDDING_WIDTHS = "embedding_size", "word_embed_proj_dim", "d_embed", "embedding_dim", "input_embedding_size"
EXPERTS = "num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"
OF_LAYERS = regex(r"(?i)(^|[._])(layers?|h|blocks?|blk|resblocks|stages|encoders?|decoders?)\.\Z")
IS_TRANSFORMER = regex(r"(?i)attn|attention|mixer|mamba|mlp|ffn|feed_forward|intermediate")
OF_STAGES = regex(r"(\w+\.)?(blocks|layers|albert_layers|resnets)\.\d")
QUERIES, KEYS = (rf"(self_attn\.{x}_proj|attn_{x})\.weight" for x in "qk")
UP = r"(mlp\.up_proj|intermediate\.dense|ffn_up)\.weight"
GAIN = regex(r"(?i)norm|ln")
OF_IMAGES = regex(r"quantize|vq|audio|codebook")  # which are tables of other tokens
TAKES_TOKENS = regex(r"(ForCausalLM|LMHeadModel|ForMaskedLM)\Z")
MAX_SECTIONS = 40
QUANTISERS = "gptq", "awq", "bitsandbytes", "fp8", "modelopt", "mxfp4"


@each_checkpoint
def config_mismatch(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    documents = checkpoint.documents
    if not documents.config or checkpoint.is_of_one_rank:
        return
    comparison = _Comparison(checkpoint)
    findings = [*comparison.layers(), *comparison.experts(), *comparison.quantisation()]
    if comparison.has_shapes:  # a wrong width or vocabulary would be found again in the projections
        findings += [*comparison.vocabularies(), *comparison.widths()] or comparison.projections()
    if comparison.compared:
        yield Compared(f"{documents.config_name}: {', '.join(comparison.compared)}")
    else:
        reason = f"whether it fits {documents.config_name}, which has no known setting for the sizes of these weights"
        yield NotChecked(path=checkpoint.path, reason=reason, blocking=False)
    yield from dict.fromkeys(findings)


class _Comparison:
    """Holds the weights to each section of a config. `layers` comes first, as it gives each section its stacks."""

    def __init__(self, checkpoint: CheckpointContext) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.documents.config
        self.sections = list(sections_of(self.config, "", 0))[:MAX_SECTIONS]
        self.tensors = checkpoint.weights
        if checkpoint.loras:
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if not roles.is_lora(tensor)}
        self.stacks = stacks_in(self.tensors.items())
        self.has_shapes = not checkpoint.quantised.undecoded and all(tensor.count for tensor in self.tensors.values())
        self.compared: dict[str, None] = {}

    def mismatch(self, size: StatedSize, rest: str, tensor: Tensor | None = None) -> Finding:
        problem = f"{self.checkpoint.documents.config_name} has {size.key} {size.number:,}, but {rest}"
        if tensor:
            return CONFIG_MISMATCH.finding(problem, tensor.path, tensor.name)
        return CONFIG_MISMATCH.finding(problem, self.checkpoint.path)

    def layers(self) -> Iterator[Finding]:
        free = sorted((stack for stack in self.stacks if OF_LAYERS.search(stack.name)), key=lambda stack: -stack.values)
        stacks, unmatched = list(free), []
        for count in (count for section in self.sections for count in layer_counts(section)):
            lengths = range(count.size.number, count.size.number + count.section.number(*EXTRA_LAYERS) + 1)
            fitting = [stack for stack in free if count.may_be_of(stack) and stack.length in lengths]
            if stack := max(fitting, key=lambda stack: self.has_width(count.section, stack), default=None):
                free.remove(stack)
                yield from self.judge_layers(count, stack)
            else:
                unmatched.append(count)
        for count in unmatched:
            likely = (stack for stack in free if count.may_be_of(stack) and self.has_width(count.section, stack))
            stack = next((stack for stack in likely if _is_of_the_kind(count, stack)), None)
            if stack and not _is_explained(count, stack, stacks):
                free.remove(stack)
                yield from self.judge_layers(count, stack)
            elif not self.stacks and count.section is self.sections[0] and self.takes_tokens():
                yield self.mismatch(count.size, "the weights have no numbered layers")

    def has_width(self, section: ConfigSection, stack: Stack) -> bool:
        width = section.number(*WIDTHS)
        return not self.has_shapes or not width or width in stack.sizes

    def judge_layers(self, count: LayerCount, stack: Stack) -> Iterator[Finding]:
        count.section.stacks.append(stack)
        self.compared["layers"], wanted = None, count.size.number
        is_short = sum(number < wanted for number in stack.members) < wanted
        if is_short or stack.length > wanted + count.section.number(*EXTRA_LAYERS):
            rest = f"the weights have {stack.numbers('layer')} in {stack.name.rstrip('.')}"
            finding = self.mismatch(count.size, rest)
            yield finding if is_short else replace(finding, severity="warning", advice=IGNORED)

    def experts(self) -> Iterator[Finding]:
        for section in self.sections:
            size = section.size(*EXPERTS)
            if not size or size.number < 2:
                continue
            inner = (inner for stack in section.stacks for inner in stacks_within(stack))
            widths = section.length("moe_intermediate_size")  # each modality may have a set of its own width
            counts = size.number, size.number * (widths.number if widths else 1)
            for stack in (stack for stack in inner if stack.name.endswith(".experts.")):
                self.compared["experts"] = None
                if stack.length not in counts or len(stack.members) != stack.length:
                    yield self.mismatch(size, f"the weights have {stack.numbers('expert')} in {stack.name.rstrip('.')}")
                    break
            if not self.has_shapes:
                continue
            for name, tensor in self.within(section):
                if len(tensor.shape) == 3 and re.search(r"(^|\.)(experts|switch_mlp)\.\D|_exps\.", name):
                    self.compared["experts"] = None
                    if tensor.shape[0] != size.number:
                        yield self.mismatch(size, f"its shape is {list(tensor.shape)}", tensor)
                        break

    def within(self, section: ConfigSection) -> Iterator[tuple[str, Tensor]]:
        return (item for stack in section.stacks for member in stack.distinct.values() for item in member.items())

    def takes_tokens(self) -> bool:
        names = self.config.get("architectures")
        is_gguf = "token_embd.weight" in self.tensors or "output_norm.weight" in self.tensors
        return is_gguf or (isinstance(names, list) and any(TAKES_TOKENS.search(str(name)) for name in names))

    def vocabularies(self) -> Iterator[Finding]:
        layers = (member for stack in self.stacks if OF_LAYERS.search(stack.name) for member in stack.members.values())
        inside = {tensor for member in layers for tensor in member.values()}
        outside = [tensor for tensor in self.tensors.values() if tensor not in inside and len(tensor.shape) == 2]
        stated = {section.path: (section, size) for section in self.sections if (size := section.size("vocab_size"))}
        if "text_config." in stated:
            stated.pop("", None)  # which older versions left at its default
        others = (item for section in self.sections for item in section.settings.items() if item[0] != "vocab_size")
        known = {value for key, value in others if "vocab" in key and type(value) is int}
        known |= {size.number for _, size in stated.values()}
        for section, size in stated.values():
            yield from self.vocabulary(section, size, outside, known, is_the_only=len(stated) == 1)

    def vocabulary(
        self, section: ConfigSection, size: StatedSize, outside: list[Tensor], known: set[int], is_the_only: bool
    ) -> Iterator[Finding]:
        """Compares one. `outside` are the matrices that are in no layer, and `known` the sizes of all vocabularies."""
        tables = list(filter(_is_a_table, outside))
        widths = {section.number(key) for key in (*WIDTHS, *EMBEDDING_WIDTHS)}
        if any(size.number in tensor.shape for tensor in outside):
            self.compared["vocabulary"] = None
            tables = [table for table in tables if is_the_only and not NUMBERED.search(table.name)]
            is_absent = bool(tables) and not _has_an_embedding(outside, size)
        else:
            is_absent = not tables
            tables = [t for t in tables if section.may_own(t.name) and (is_the_only or t.shape[1] in widths)]
        if is_absent and is_the_only and self.takes_tokens():
            yield self.mismatch(size, "the weights have no embedding")
        elif odd := [table for table in tables if table.shape[0] not in known and not _is_padded(table, section, size)]:
            self.compared["vocabulary"] = None
            yield self.mismatch(size, f"it has {odd[0].shape[0]:,} rows", odd[0])

    def widths(self) -> Iterator[Finding]:
        for section in self.sections:
            size = section.size(*WIDTHS)
            if not size or not section.stacks:
                continue
            self.compared["width"] = None
            stated = {section.number(key) for key in WIDTHS}
            members = [tensor for _, tensor in self.within(section)]
            gains = [t for name, t in self.within(section) if len(t.shape) == 1 and GAIN.search(name)]
            # Fused projections have other sizes too, so a stated width must be among their inputs.
            sizes = {tensor.shape[0] for tensor in gains}
            sizes.update(length for tensor in members for length in tensor.shape[1:])
            tables = roles.token_tables(list(self.tensors.values()))
            tables = [t for t in tables if _is_a_table(t) and t.shape[0] == section.number("vocab_size")]
            agreed = {tensor.shape[-1] for tensor in (*gains, *tables)}
            if tables and gains and len(agreed) == 1:
                sizes = agreed
            if sizes and sizes.isdisjoint(stated):
                example = next(iter(gains), members[0])
                yield self.mismatch(size, f"its shape is {list(example.shape)}", example)

    def projections(self) -> Iterator[Finding]:
        for section in self.sections:
            queries = (t.shape[0] for name, t in self.within(section) if t.shape and re.fullmatch(QUERIES, name))
            for pattern, size, rows, what in _projections(section, next(queries, 0)):
                found = [t for name, t in self.within(section) if len(t.shape) == 2 and re.fullmatch(pattern, name)]
                if not found:
                    continue
                self.compared[what] = None
                if not any(tensor.shape[0] in rows for tensor in found):
                    problem = f"its shape is {list(found[0].shape)}, and it should have {rows[0]:,} rows"
                    yield self.mismatch(size, problem, found[0])
                    break

    def quantisation(self) -> Iterator[Finding]:
        documents, quantised = self.checkpoint.documents, self.checkpoint.quantised
        owners = (section.settings for section in self.sections if section.path in ("", "text_config."))
        stated = (settings.get(key) for settings in owners for key in ("quantization_config", "quantization"))
        declared = next((own for own in stated if isinstance(own, dict) and own), None)
        if (declared or documents.declares_quantisation) and (quantised.weights or quantised.undecoded):
            self.compared["quantisation"] = None
        if quantised.weights and not declared and not documents.declares_quantisation and "model_type" in self.config:
            weight = next(iter(quantised.weights.values()))
            problem = (
                f"config.json has no quantization_config, but {len(quantised.weights):,} weights are {weight.type_name}"
            )
            yield self.checkpoint.finding(CONFIG_MISMATCH, problem)
        if declared and not (quantised.weights or quantised.undecoded or quantised.flaws):
            method = declared.get("quant_method", "MLX" if "group_size" in declared else None)
            is_packed = declared.get("format") not in ("dense", "sparse-24-bitmask") and declared.get("config_groups")
            if method in (*QUANTISERS, "MLX") or (declared.get("quantization_status") == "compressed" and is_packed):
                problem = f"config.json declares {method} quantisation, but no weight is quantised"
                yield self.checkpoint.finding(CONFIG_MISMATCH, problem)


def _is_of_the_kind(count: LayerCount, stack: Stack) -> bool:
    """Whether a stack has what is counted: stages with layers of their own, or else a transformer's layers."""
    names = [name for member in stack.distinct.values() for name in member]
    has_stages = any(map(OF_STAGES.match, names))
    if count.size.key.endswith(("depths of length", "block_types of length")):
        return has_stages
    return not has_stages and any(map(IS_TRANSFORMER.search, names))


def _is_explained(count: LayerCount, stack: Stack, stacks: list[Stack]) -> bool:
    """Whether another key counts this stack, or the counted layers are spread over two. Not if it is one short."""
    settings = count.section.settings
    others = (
        value for key, value in settings.items() if type(value) is int and re.search(r"layers|depth|blocks|groups", key)
    )
    is_shared = any(
        other is not stack and count.may_be_of(other) and other.length + stack.length == count.size.number
        for other in stacks
    )
    return stack.length != count.size.number - 1 and (stack.length in others or is_shared)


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


def _projections(section: ConfigSection, queries: int) -> Iterator[tuple[str, StatedSize, tuple[int, ...], str]]:
    """Gives the names of matrices, the size that decides their rows, and the numbers of rows that fit it.

    `queries` are the rows of a q matrix, which may hold a gate too. A config may leave out the size of a head.
    """
    heads, shared = section.size("num_attention_heads"), section.size("num_key_value_heads")
    if heads and queries and not section.size("kv_lora_rank", "qk_rope_head_dim"):
        stated, own = section.number("head_dim"), max(queries // heads.number, 1)
        yield QUERIES, heads, tuple((stated or own) * heads.number * gates for gates in (1, 2)), "heads"
        if shared:
            head_sizes = [stated] if stated else [own, own // 2]
            yield KEYS, shared, tuple(size * shared.number for size in head_sizes), "heads"
    if inner := section.size("intermediate_size"):
        rows = inner.number, 2 * inner.number, section.number("out_hidden_size")
        yield UP, inner, rows, "MLP width"
