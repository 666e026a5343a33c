"""What llama.cpp's converter does to each architecture, besides giving each tensor the name in gguf's map.

One that is not listed here is not compared. scripts/sweeps/conversions.py holds this table to the converter.
"""

import numpy as np

from tensorcheck.checkpoints.conversion.steps import (
    Compute,
    Drop,
    Opaque,
    Order,
    Permute,
    Rename,
    Sizes,
    Split,
    Stack,
    Step,
    Transpose,
    TransposeEachHead,
    Trim,
)
from tensorcheck.encodings.views import Rewrite


def _interleaved(rows: Order, heads: int) -> Order:
    """Interleaves each head's two halves, since rope pairs halves in transformers and neighbours in llama.cpp."""
    return rows.reshape(heads, 2, -1).swapaxes(1, 2)


def _in_halves(rows: Order, sizes: Sizes) -> Order:
    """Undoes the interleaving of the rotated part of each head, if rope has several sections."""
    if "rope.dimension_sections" not in sizes.metadata:
        return rows
    heads, rotated = rows.reshape(-1, sizes["attention.key_length"]), sizes["rope.dimension_count"]
    return np.hstack([heads[:, :rotated:2], heads[:, 1:rotated:2], heads[:, rotated:]])


def _gathered(rows: Order, groups: int, *shares: int) -> list[Order]:
    """Each group has rows of several parts, in these proportions. Gives each part's rows, from all groups."""
    table = rows.reshape(groups, sum(shares), -1)
    return [part.ravel() for part in np.split(table, np.cumsum(shares[:-1]), axis=1)]


def _q_k_and_v(rows: Order, sizes: Sizes) -> Order:
    return np.concatenate(_gathered(rows, sizes.key_heads, sizes.heads // sizes.key_heads, 1, 1))


def _keys_and_values(rows: Order, sizes: Sizes) -> list[Order]:
    of_values = sizes["attention.value_length_mla"]
    return _gathered(rows, sizes.heads, len(rows) // sizes.heads - of_values, of_values)


def _qkv_and_gate(rows: Order, sizes: Sizes) -> list[Order]:
    groups, of_keys = sizes["ssm.group_count"], sizes["ssm.state_size"]
    *qkv, gate = _gathered(rows, groups, of_keys, of_keys, *[sizes["ssm.inner_size"] // groups] * 2)
    return [np.concatenate(qkv), gate]


def _value_heads_in_turn(indices: Order, sizes: Sizes) -> Order:
    """Takes one value head of each key head in turn, as llama.cpp does. Queries and keys before them stay."""
    groups, heads = sizes["ssm.group_count"], sizes["ssm.time_step_rank"]
    start = max(len(indices) - sizes["ssm.inner_size"], 0)
    return np.append(indices[:start], indices[start:].reshape(groups, heads // groups, -1).swapaxes(0, 1))


def _times(pattern: str, key: str, place: int | None = None) -> Step:
    return Compute(pattern, lambda s: Rewrite(float(s.config[key] if place is None else s.config[key][place])))


def _parts_of_mamba(sizes: Sizes) -> Rewrite:
    inner, state = sizes["ssm.inner_size"], sizes["ssm.group_count"] * sizes["ssm.state_size"]
    rows = inner, inner, state, state, sizes["ssm.time_step_rank"]
    return Rewrite(np.repeat(sizes.config["ssm_multipliers"], rows).tolist())


def _plus_one(pattern: str) -> Step:
    return Compute(pattern, lambda _: Rewrite(addend=1))


OF_ALL = [
    Rename(r"language_model\.|text_model\.|thinker\.", ""),
    # What sees or hears goes into a file of its own.
    Drop(
        r"visual\.|vision[._]|audio[._]|projector\.|talker\.|image_newline|\A(model\.)?(vit|vpm|merger|mlp_AR|connector)\."
    ),
    Drop(r"\.(position_ids|inv_freq|masked_bias)\Z"),
    Rename(r".*(e_score_correction_bias|expert_bias)\Z", "blk.N.exp_probs_b.bias"),
    Rename(r"\.dt_bias\Z", ".dt_proj.bias"),
    Rename(r"\.sinks\Z", ".sinks.weight"),
    Rename(r"\.layer_scalar\Z", ".layer_scalar.weight"),
    Compute(r"\.A_log\Z", lambda _: Rewrite(is_minus_exp=True)),
]
EXPERTS = [
    Stack(r"(?<=experts\.)([0-9]+)\."),
    Rename(r".*\.experts\.(gate_proj|w1)(\.weight)?\Z", "blk.N.ffn_gate_exps.weight"),
    Rename(r".*\.experts\.(up_proj|w3)(\.weight)?\Z", "blk.N.ffn_up_exps.weight"),
    Rename(r".*\.experts\.(down_proj|w2)(\.weight)?\Z", "blk.N.ffn_down_exps.weight"),
    Split(r"\.(experts\.gate_up_proj|block_sparse_moe\.input_linear)", ("ffn_gate_exps", "ffn_up_exps")),
    Rename(r".*\.(experts\.gate_up_proj|block_sparse_moe\.input_linear).*", "blk.N.ffn_gate_up_exps.weight"),
]
# Where the file lacks a kind of tensor, it may have it joined with others, one above the other.
JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
FROM_THE_CONFIG = "rope_freqs", "rope_factors_long", "rope_factors_short"  # tensors that the converter adds

LLAMA: list[Step] = [
    Permute(r"\.q_proj\.", lambda rows, sizes: _interleaved(rows, sizes.heads)),
    Permute(r"\.k_proj\.", lambda rows, sizes: _interleaved(rows, sizes.key_heads)),
]
GRANITE = [
    *LLAMA,
    Rename(r"\.block_sparse_moe\.router\.weight", ".block_sparse_moe.router.layer.weight"),
    Split(r"shared_mlp\.input_linear", ("ffn_gate_shexp", "ffn_up_shexp")),
    Split(r"shared_mlp\.input_linear", ("ffn_gate", "ffn_up")),
    Rename(r".*shared_mlp\.input_linear.*", "blk.N.ffn_up_shexp.weight"),
    Rename(r".*shared_mlp\.output_linear.*", "blk.N.ffn_down.weight", if_it_has="ffn_down"),
]
NORMS_PLUS_ONE = _plus_one(r"(?<!linear_attn\.)norm\.weight\Z")
UNUSED_TOKENS = Trim(r"embed_tokens\.weight", after=1024)
EXPERTS_TRANSPOSED = Transpose(r"\.experts\.(gate_up|down)_proj\Z")
LATENT_ATTENTION = [
    Split(r"\.kv_b_proj\.weight", ("attn_k_b", "attn_v_b"), _keys_and_values),
    TransposeEachHead(r"\.attn_k_b\."),
]
GEMMA_4 = [
    UNUSED_TOKENS,
    Drop(r"masked_embedding"),
    Rename(r".*\.router\.scale\Z", "blk.N.ffn_gate_inp.scale"),
    Rename(r".*\.per_expert_scale\Z", "blk.N.ffn_down_exps.scale"),
]
OTHER_TASKS = Drop(
    r"(\A|\.)(pooler|cls\.predictions|cls\.seq_relationship|lm_head|vocab_(transform|layer_norm|projector))\."
)

TABLE: dict[str, list[Step]] = {
    """afmoe chatglm codeshell cohere2 cohere2moe command-r dots1 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe
    exaone4 glm4moe hunyuan-dense hunyuan-moe hunyuan_vl jais2 jamba laguna lfm2 lfm2moe mamba mamba2 mellum
    minicpm3 minimax-m2 olmo2 olmoe orion paddleocr phi2 phi3 phimoe plm qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe
    qwen3vl rnd1 seed_oss starcoder starcoder2 t5""": [],
    "arcee arctic deci deepseek llama llama-embed minicpm nemotron_h nemotron_h_moe olmo smollm3": LLAMA,
    "mistral3": [
        *LLAMA,
        Rename(r".*\.ada_rms_norm\.linear1\..*", "blk.N.ffn_norm_ada_down.weight"),
        Rename(r".*\.ada_rms_norm\.linear2\..*", "blk.N.ffn_norm_ada_up.weight"),
    ],
    "granite granite_swa granitehybrid granitemoe": GRANITE,
    "deepseek2 deepseek32 glm-dsa mistral4": LATENT_ATTENTION,
    "bloom falcon gptneox": [Permute(r"\.query_key_value\.", _q_k_and_v), Drop(r"\.attention\.bias\Z")],
    "gemma gemma2 nemotron": [NORMS_PLUS_ONE],
    "gemma3 gemma-embedding": [NORMS_PLUS_ONE, UNUSED_TOKENS],
    "gemma4": GEMMA_4,
    "gemma3n": [
        Rename(r"_scale\Z", "_scale.weight"),
        Stack(r"(?<=_projections\.)([0-9]+)\."),
        Opaque(r"embed_tokens_per_layer"),  # which is padded with zeros
    ],
    "glm4": [Permute(r"\.[qk]_proj\.", _in_halves)],
    "gpt2": [Transpose(r"\.(c_attn|c_proj|c_fc)\.weight"), Drop(r"\.attn\.bias\Z")],
    "llama4 qwen3vlmoe": [EXPERTS_TRANSPOSED],
    "gpt-oss": [
        EXPERTS_TRANSPOSED,
        Split(r"\.gate_up_proj\Z", ("ffn_gate_exps", "ffn_up_exps"), lambda rows, _: [rows[::2], rows[1::2]]),
        Split(r"\.gate_up_proj_bias", ("ffn_gate_exps", "ffn_up_exps"), lambda rows, _: [rows[::2], rows[1::2]], -1),
        Rename(r".*\.down_proj_bias", "blk.N.ffn_down_exps.bias"),
    ],
    "qwen3next": [NORMS_PLUS_ONE, Split(r"\.in_proj_qkvz\.", ("attn_qkv", "attn_gate"), _qkv_and_gate)],
    "qwen35 qwen35moe": [
        NORMS_PLUS_ONE,
        Permute(r"linear_attn\.(in_proj_|A_log|dt_proj|conv1d)", _value_heads_in_turn),
        Permute(r"linear_attn\.out_proj\.weight", _value_heads_in_turn, axis=1),
    ],
    "falcon-h1": [
        Rename(r".*\.pre_ff_layernorm\..*", "blk.N.ffn_norm"),
        _times("gate_proj", "mlp_multipliers", 0),
        _times("down_proj", "mlp_multipliers", 1),
        _times("k_proj", "key_multiplier"),
        _times("[qkv]_proj", "attention_in_multiplier"),
        _times("o_proj", "attention_out_multiplier"),
        _times("out_proj", "ssm_out_multiplier"),
        _times("in_proj", "ssm_in_multiplier"),
        Compute("in_proj", _parts_of_mamba),
        _times("lm_head", "lm_head_multiplier"),
        _times("embed_tokens", "embedding_multiplier"),
    ],
    "apertus": [Drop(r"\.act_fn\.")],  # which become metadata
    "bert modern-bert": [
        OTHER_TASKS,
        Trim(r"position_embeddings", before=2),
        Rename(r"\Aclassifier\.(?=weight|bias)", "classifier.out_proj.", if_it_has="cls.output"),
        Rename(r"\.gamma\Z", ".weight"),
        Rename(r"\.beta\Z", ".bias"),
    ],
    "stablelm": [Opaque(r"_layernorm\.norms\.")],
    "t5encoder": [Drop(r"\Adecoder\.|lm_head")],
    "hy_v3": [Rename(r"(?<=exp_probs_b)\.bias", "")],
    "beam": [Rename(r".*\.gate_bias\Z", "blk.N.attn_gate.bias")],
    "kolibri1": [
        Rename(r".*\.post_attn_norm\..*", "blk.N.post_attention_norm.weight"),
        Rename(r".*\.post_ffn_norm\..*", "blk.N.post_ffw_norm.weight"),
    ],
    "lfm3": [
        Rename(r".*embedding_norm\.", "output_norm."),
        Rename(r".*\.post_operator_norm\..*", "blk.N.post_attention_norm.weight"),
        Rename(r".*\.post_ffn_norm\..*", "blk.N.post_ffw_norm.weight"),
    ],
}
STEPS = {name: [*OF_ALL, *steps, *EXPERTS] for names, steps in TABLE.items() for name in names.split()}
