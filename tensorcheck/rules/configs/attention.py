"""Holds the matrices of attention to the config, on both axes."""

from collections.abc import Iterator, Mapping

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.configs.fit import WIDTHS, ConfigSection, Fit, StatedSize

HEADS = "num_attention_heads", "num_heads", "n_head", "n_heads"
SHARED_HEADS = "num_key_value_heads", "num_kv_heads"
HEAD_WIDTHS = "head_dim", "attention_head_dim", "d_kv", "kv_channels", "dim_head"
OF_ANOTHER_KIND = r"linear_att|cross|encoder_att|EncDec|attn2|indexer|compress|audio"  # whose heads have other keys
OF_ATTENTION = r"attn1?|(Self)?[aA]ttention|temporal_block|mixer(?=\.[qkvo]_proj)"
SELF_ATTENTION = rf"(?!.*({OF_ANOTHER_KIND}))(.*[._]|\w*)({OF_ATTENTION})(\.self|\.\d)?[._]"
PROJECTIONS = {
    role: regex(rf"{SELF_ATTENTION}({names})(\.linear)?\.weight")
    for role, names in {
        "q": "q|q_proj|query|to_q|wq|linear_q|project_q",
        "k": "k|k_proj|key|to_k|wk",
        "v": "v|v_proj|value|to_v|wv",
        "qkv": "qkv|qkv_proj|query_key_value|to_qkv",
        "o": r"o|o_proj|out_proj|output|output\.dense|dense|proj|to_out(\.0)?|wo(_ud)?|(att(n|ention)_)?out",
        "q_norm": "q_norm|norm_q|q_layernorm",
    }.items()
}
# Tables of positions have an entry for each head, or are as wide as one.
FOR_EACH_HEAD = regex(
    r"(relative_attention_bias|rel_attn_embed|rel_pos_bias|igate_preact|attention\.self\.conv)(\.weight)?\Z"
    r"|\.(sinks|attn_sink|(pos_)?bias_[uv]|r_[rws]_bias)\Z"
)
AS_WIDE_AS_A_HEAD = regex(r"\.(rel_pos_[hw]|emb_rel_[kv]|distance_embedding\.weight|per_dim_scale)\Z")

Matrices = Mapping[str, list[Tensor]]  # by their roles


def attention(fit: Fit) -> Iterator[Finding]:
    """Gives each section's first misfit. Layers of several kinds may share a name, so one that fits is enough."""
    for section in fit.sections:
        heads = section.size(*HEADS)
        if not heads or not section.stacks:
            continue
        found = {
            role: [t for name, t in fit.within(section) if pattern.fullmatch(name)]
            for role, pattern in PROJECTIONS.items()
        }
        matrices = {role: [t for t in tensors if len(t.shape) == 2] for role, tensors in found.items()}
        findings = [
            *_tables(fit, section, heads),
            *_heads(fit, section, heads, matrices, found["q_norm"]),
            *_inputs(fit, section, matrices),
        ]
        yield from findings[:1]


def _tables(fit: Fit, section: ConfigSection, heads: StatedSize) -> Iterator[Finding]:
    named = fit.tensors.items() if len(fit.sections) == len(fit.stacks) == 1 else fit.within(section)
    own = (".dt_bias",) if heads.key == "num_heads" else ()  # of a state-space model, unless it has attention too
    if tables := [tensor for name, tensor in named if FOR_EACH_HEAD.search(name) or name.endswith(own)]:
        fit.compared.append("heads")
        if not any(heads.number in tensor.shape for tensor in tables):
            yield fit.misfit(heads, tables[0])


def _heads(
    fit: Fit, section: ConfigSection, heads: StatedSize, matrices: Matrices, norms: list[Tensor]
) -> Iterator[Finding]:
    shared, stated = section.size(*SHARED_HEADS), section.number(*HEAD_WIDTHS)
    of_values = section.number("v_head_dim", "attention.value_length_mla") or stated
    is_latent = section.size("kv_lora_rank", "qk_rope_head_dim", "o_lora_rank")
    if of_values and (section.size("v_head_dim") or not is_latent):
        yield from _axis(fit, "heads", heads, matrices["o"], 1, [heads.number * of_values])
    if is_latent:
        return
    inner = next((t.shape[1] for t in matrices["o"]), next((t.shape[0] for t in matrices["q"]), 0))
    of_one_head = *norms, *(tensor for name, tensor in fit.within(section) if AS_WIDE_AS_A_HEAD.search(name))
    shown = next((t.shape[-1] for t in of_one_head if t.shape and t.shape[-1] < inner), 0)
    if shown and not stated:
        fit.compared.append("heads")
        if heads.number * shown != inner:
            yield fit.mismatch(heads, f"the weights have {inner / shown:g} heads that are {shown:,} wide")
    width = stated or inner // heads.number
    if not width or not (stated or shared):
        return
    queries, keys = heads.number * width, (shared or heads).number * width
    what = "heads" if stated or shown else "heads' ratio"
    # Where the output fits the heads, twice as many rows of queries hold a gate.
    yield from _axis(fit, what, heads, matrices["q"], 0, [queries, 2 * queries] if matrices["o"] else [queries])
    fused = [] if matrices["q"] else matrices["qkv"]
    if shared:
        yield from _axis(fit, what, shared, matrices["k"], 0, [keys])
        yield from _axis(fit, what, shared, matrices["v"], 0, [shared.number * (of_values or width)])
    yield from _axis(fit, what, shared or heads, fused, 0, [queries + 2 * keys])


def _inputs(fit: Fit, section: ConfigSection, matrices: Matrices) -> Iterator[Finding]:
    if width := section.size(*WIDTHS):
        widths = [width.number, *section.numbers_ending(*WIDTHS)]
        for role in "q", "k", "v", "qkv":
            yield from _axis(fit, "width", width, matrices[role], 1, widths)
        yield from _axis(fit, "width", width, matrices["o"], 0, widths)


def _axis(
    fit: Fit, what: str, size: StatedSize, matrices: list[Tensor], axis: int, lengths: list[int]
) -> Iterator[Finding]:
    """Reports a misfit unless some matrix has one of the lengths along the axis."""
    if matrices:
        fit.compared.append(what)
        if not any(matrix.shape[axis] in lengths for matrix in matrices):
            yield fit.misfit(size, matrices[0], f"{lengths[0]:,} {('rows', 'columns')[axis]}")
