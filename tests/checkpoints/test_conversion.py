"""A GGUF model beside the weights from which it was converted."""

import gguf
import numpy as np
import pytest

from tests.files import run_json, save, weights
from tests.gguf_files import quantised, write_gguf

HEADS = {"llama.block_count": 1, "llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}


def interleaved(x, heads):
    return x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def exact_in_q8(shape, seed):
    return gguf.quants.dequantize(*quantised(weights(shape, seed=seed), "Q8_0"))


@pytest.fixture
def diff(tmp_path, path, device):
    def report(original, converted, architecture="llama", metadata=HEADS, status=0):
        model = write_gguf(tmp_path / "model.gguf", converted, architecture, metadata)
        options = "--max-rel-l2", 1e-3, "--device", device
        assert run_json("diff", model, save(path, original), *options, status=status)
        return run_json("diff", path, model, *options, status=status)

    return report


@pytest.mark.parametrize("store", [lambda x: x, lambda x: quantised(x, "Q8_0")])
def test_names_and_the_rows_of_q_and_k(diff, store):
    q, k, v, bias = exact_in_q8((64, 96), 0), exact_in_q8((32, 96), 1), exact_in_q8((32, 96), 2), weights(64)
    original = {f"model.layers.0.self_attn.{name}_proj.weight": x for name, x in zip("qkv", (q, k, v), strict=True)}
    original |= {"model.layers.0.self_attn.q_proj.bias": bias, "lm_head.weight": v}
    converted = {"blk.0.attn_q.weight": store(interleaved(q, 4)), "blk.0.attn_k.weight": store(interleaved(k, 2))}
    converted |= {"blk.0.attn_v.weight": store(v), "blk.0.attn_q.bias": interleaved(bias, 4), "output.weight": store(v)}
    report = diff(original, converted | {"rope_freqs.weight": weights(8)})
    assert {pair["name"]: pair["name_in_b"] for pair in report["tensors"]}["lm_head.weight"] == "output.weight"
    assert (len(report["tensors"]), report["rel_l2"]) == (5, 0)
    report = diff(original, converted | {"blk.0.attn_k.weight": store(k)}, status=1)
    assert [pair["name_in_b"] for pair in report["tensors"] if not pair["allowed"]] == ["blk.0.attn_k.weight"]


def test_an_architecture_whose_rows_keep_their_order(diff):
    q, metadata = weights((64, 32)), {key.replace("llama", "qwen2"): size for key, size in HEADS.items()}
    assert diff({"layers.0.self_attn.q_proj.weight": q}, {"blk.0.attn_q.weight": q}, "qwen2", metadata)["rel_l2"] == 0


def test_stacked_experts(diff):
    stacks = {kind: exact_in_q8((3, 8, 32), seed) for seed, kind in enumerate(("gate", "up", "down"))}
    converted = {f"blk.0.ffn_{kind}_exps.weight": quantised(x, "Q8_0") for kind, x in stacks.items()}
    block = "model.layers.0.mlp.experts"
    apart = {f"{block}.{i}.{kind}_proj.weight": x[i] for kind, x in stacks.items() for i in range(3)}
    report = diff(apart, converted)
    assert (len(report["tensors"]), report["rel_l2"], len(report["by_kind"])) == (9, 0, 3)
    del apart[f"{block}.2.up_proj.weight"]
    assert diff(apart, converted, status=1)["only_in_b"] == ["blk.0.ffn_up_exps.weight[2]"]
    fused = {f"{block}.gate_up_proj": np.hstack([stacks["gate"], stacks["up"]]), f"{block}.down_proj": stacks["down"]}
    assert diff(fused, converted)["rel_l2"] == 0


def test_what_the_converter_rewrites(diff):
    gain, matrix = weights(32), weights((32, 96))
    assert diff({"model.norm.weight": gain}, {"output_norm.weight": gain + 1}, "gemma2", {})["rel_l2"] < 1e-6
    assert (
        diff({"backbone.layers.0.mixer.A_log": matrix}, {"blk.0.ssm_a": -np.exp(matrix)}, "mamba", {})["rel_l2"] < 1e-6
    )
    assert (
        diff({"h.0.attn.c_attn.weight": matrix}, {"blk.0.attn_qkv.weight": matrix.T.copy()}, "gpt2", {})["rel_l2"] == 0
    )
