"""A GGUF model beside the weights from which it was converted."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import tensorcheck
from tensorcheck.execution import plan, values
from tests.files import gaps, planted, run_json, save, weights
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


def stacked(*parts, axis=0):
    return np.ascontiguousarray(np.concatenate(parts, axis))


def value_heads(x, axis=0):
    """Two key heads have three value heads each."""
    turned = np.moveaxis(x, axis, 0)
    return np.moveaxis(turned.reshape(2, 3, -1, *turned.shape[1:]).swapaxes(0, 1).reshape(turned.shape), 0, axis)


def cases():
    """Gives an architecture, its metadata, a layer of the original, and that layer as the converter writes it."""
    x, stack, vector = weights((48, 32)), weights((3, 32, 64)), weights(6)
    heads, grouped = {"attention.head_count": 4}, x.reshape(2, 4, 6, 32)
    ssm = {"ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.inner_size": 24, "ssm.state_size": 6}
    qkv = "self_attention.query_key_value.weight"
    yield "bloom", heads, {qkv: x}, {"attn_qkv.weight": x.reshape(4, 3, 4, 32).swapaxes(0, 1).reshape(48, 32)}
    parts = (part.reshape(-1, 32) for part in (grouped[:, :2], grouped[:, 2], grouped[:, 3]))
    yield "falcon", heads | {"attention.head_count_kv": 2}, {qkv: x}, {"attn_qkv.weight": stacked(*parts)}
    k, v = np.split(x.reshape(4, 12, 32), [8], axis=1)
    yield (
        "deepseek2",
        heads | {"attention.value_length_mla": 4},
        {"self_attn.kv_b_proj.weight": x, "mlp.gate.e_score_correction_bias": vector},
        {"attn_k_b.weight": k.swapaxes(1, 2), "attn_v_b.weight": v, "exp_probs_b.bias": vector},
    )
    turned, experts = stack.swapaxes(1, 2), {"mlp.experts.gate_up_proj": stack}
    yield "llama4", {}, experts, {"ffn_gate_exps.weight": turned[:, :32], "ffn_up_exps.weight": turned[:, 32:]}
    yield "gpt-oss", {}, experts, {"ffn_gate_exps.weight": turned[:, ::2], "ffn_up_exps.weight": turned[:, 1::2]}
    apart = {
        f"mlp.experts.{n}.{kind}_proj.weight": stack[n, 16 * up :][:16]
        for n in range(3)
        for up, kind in enumerate(("gate", "up"))
    }
    yield "qwen3moe", {}, apart, {"ffn_gate_up_exps.weight": stack}
    gate, out = weights((24, 32), seed=1), weights((32, 24))
    linear = {"in_proj_qkv.weight": x, "in_proj_z.weight": gate, "out_proj.weight": out, "A_log": vector}
    yield (
        "qwen35",
        ssm,
        {f"linear_attn.{name}": own for name, own in linear.items()} | {"input_layernorm.weight": vector},
        {
            "attn_qkv_gate.weight": stacked(x[:24], value_heads(x[24:]), value_heads(gate)),
            "ssm_out.weight": value_heads(out, 1),
            "ssm_a": np.nextafter(-np.exp(value_heads(vector)), 0, dtype="f"),
            "attn_norm.weight": vector + 1,
        },
    )


@pytest.mark.parametrize("tile_bytes", [800, plan.TILE_BYTES])
@pytest.mark.parametrize(
    ("architecture", "metadata", "layer", "block"), list(cases()), ids=[case[0] for case in cases()]
)
def test_each_kind_of_step(tmp_path, path, monkeypatch, device, tile_bytes, architecture, metadata, layer, block):
    monkeypatch.setattr(plan, "TILE_BYTES", tile_bytes)
    prefix = "transformer.h.0." if architecture in ("bloom", "falcon") else "model.layers.0."
    original = {prefix + name: x for name, x in layer.items()}
    converted = {f"blk.0.{name}": np.ascontiguousarray(x) for name, x in block.items()}
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    model = write_gguf(tmp_path / "model.gguf", converted, architecture, metadata)
    assert tensorcheck.diff(save(path, original), model, device=device).passed
    assert tensorcheck.diff(model, path, device=device).passed
    for name, x in original.items():
        index = tuple(length * 3 // 5 for length in x.shape)
        report = tensorcheck.diff(save(path, original | {name: planted(x, index, 3)}), model, device=device)
        assert [(pair.name.partition("[")[0], pair.index) for pair in report.tensors if not pair.allowed] == [
            (name, index)
        ]


def test_a_large_transposed_stack_is_read_in_the_order_of_its_bytes(tmp_path, path, monkeypatch):
    _, _, layer, block = next(case for case in cases() if case[0] == "llama4")
    monkeypatch.setattr(values.is_scattered, "__defaults__", (0,))
    model = write_gguf(tmp_path / "m.gguf", {f"blk.0.{name}": x.copy() for name, x in block.items()}, "llama4")
    assert tensorcheck.diff(save(path, {f"model.layers.0.{name}": x for name, x in layer.items()}), model).passed


def test_an_original_that_is_quantised_itself(tmp_path, path):
    codes = (100 * weights((64, 32))).astype(ml_dtypes.float8_e4m3fn)
    name = "model.layers.0.self_attn.q_proj.weight"
    save(path, {name: codes, f"{name}_scale": np.float32([0.25])})
    stored = {
        "blk.0.attn_q.weight": (interleaved(codes.view(np.uint8), 4), 43),
        "blk.0.attn_q.scale": np.float32([0.25]),
    }
    (pair,) = tensorcheck.diff(path, write_gguf(tmp_path / "m.gguf", stored, metadata=HEADS)).tensors
    assert (pair.changed, pair.a.type_name, pair.b.type_name) == (0, "FP8", "FP8")


def test_multipliers_come_from_the_config(tmp_path):
    x = weights((8, 32), "BF16")
    save(tmp_path / "a/model.safetensors", {"model.layers.0.feed_forward.down_proj.weight": x})
    model = write_gguf(tmp_path / "m.gguf", {"blk.0.ffn_down.weight": x.astype("f") * np.float32(0.3)}, "falcon-h1")
    assert tensorcheck.diff(tmp_path / "a", model).verdict == "incomplete"
    (tmp_path / "a/config.json").write_text('{"mlp_multipliers": [1, 0.3]}')
    assert tensorcheck.diff(tmp_path / "a", model).passed


ORIGINAL = {f"model.layers.{n}.mlp.{kind}_proj.weight": weights((4, 32)) for n in range(2) for kind in ("up", "down")}
CONVERTED = {f"blk.{n}.ffn_{kind}.weight": weights((4, 32)) for n in range(2) for kind in ("up", "down")}


@pytest.mark.parametrize(
    ("original", "converted", "architecture", "metadata", "cause"),
    [
        ({}, {}, "tomorrow", {}, "`tomorrow`"),
        ({}, {}, "llama", {"prism.hadamard.version": 1}, "`prism.hadamard.version`"),
        ({"model.layers.0.novelty": weights(4)}, {"blk.0.new": weights(4)}, "llama", {}, "model.layers.0.novelty"),
        (
            {},
            {"blk.0.ffn_up.scale": weights(1), "blk.0.ffn_up.weight": weights((4, 32), seed=1)},
            "llama",
            {},
            "ffn_up.scale",
        ),
        (
            {"model.layers.0.self_attn.q_proj.weight": weights((4, 32))},
            {"blk.0.attn_q.weight": weights((4, 32))},
            "llama",
            {},
            "q_proj",
        ),
    ],
)
def test_what_is_not_understood_neither_passes_nor_fails(
    tmp_path, path, original, converted, architecture, metadata, cause
):
    model = write_gguf(tmp_path / "m.gguf", CONVERTED | converted, architecture, metadata)
    report = tensorcheck.diff(save(path, ORIGINAL | original), model)
    assert (report.verdict, report.findings, cause in gaps(report)[0]) == ("incomplete", (), True)


@pytest.mark.parametrize(
    "lost", [["blk.1.ffn_up.weight"], ["blk.0.ffn_up.weight", "blk.1.ffn_up.weight"], list(CONVERTED)[2:]]
)
def test_tensors_that_the_conversion_lost(tmp_path, lost):
    save(tmp_path / "a/model.safetensors", ORIGINAL)
    (tmp_path / "a/config.json").write_text('{"num_hidden_layers": 2}')
    model = write_gguf(tmp_path / "m.gguf", {name: x for name, x in CONVERTED.items() if name not in lost})
    report = tensorcheck.diff(tmp_path / "a", model)
    assert (report.verdict, len(report.only_in_a)) == ("fail", len(lost))


@pytest.mark.parametrize("is_kept", [True, False])
def test_prediction_layers_and_towers_may_be_left_out(tmp_path, is_kept):
    x, gain = weights((4, 32), seed=1), weights(32)
    more = {"mtp.fc.weight": x, "mtp.layers.0.mlp.up_proj.weight": x, "mtp.norm.weight": gain, "visual.proj.weight": x}
    save(tmp_path / "a/model.safetensors", ORIGINAL | more)
    (tmp_path / "a/config.json").write_text(json.dumps({"text_config": {"num_hidden_layers": 2}}))
    kept = {"blk.2.nextn.eh_proj.weight": x, "blk.2.ffn_up.weight": x, "blk.2.nextn.shared_head_norm.weight": gain + 1}
    report = tensorcheck.diff(
        tmp_path / "a", write_gguf(tmp_path / "m.gguf", CONVERTED | (kept if is_kept else {}), "qwen35")
    )
    assert (report.verdict, len(report.tensors)) == ("pass", 7 if is_kept else 4)
    assert any("that llama.cpp leaves out" in gap.reason for gap in report.not_checked)
