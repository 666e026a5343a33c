import numpy as np
import pytest

import tensorcheck
from tests.files import NUMPY, alarms, planted, save, save_shards, weights

OTHER = {"other.weight": weights((4, 4))}


@pytest.mark.parametrize(
    ("name", "shape", "fires"),
    [
        ("q_proj.weight", 0, True),
        ("q_proj.lora_A.weight", (0, 16), True),
        ("experts.gate_up_proj", 0, True),
        ("scaled_fp8", 0, False),
        ("fc._extra_state", 0, False),
        ("fc.weight_g_idx", 0, False),
    ],
)
def test_an_empty_tensor(name, shape, fires):
    tensors = OTHER | {name: np.zeros(shape, np.float32)}
    assert alarms(tensors) == alarms(tensors, header_only=True) == ["error empty-tensor"] * fires


def test_a_checkpoint_with_no_values_at_all():
    assert alarms({"w1": np.zeros(0), "w2": np.zeros(0)}) == ["error empty-tensor"]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "value", "fires"),
    [
        ("fc.weight", (8, 8), "BF16", 0, True),
        ("conv.weight", (8, 4, 1, 1), "F8_E4M3", 0.5, True),
        ("fc.weight_scale", (8, 8), "F32", 0, True),
        ("fc.lora_B.weight", (8, 8), "F32", 1, True),
        ("fc.weight_scale_inv", (8, 8), "F32", 0.5, False),
        ("fc.bias", 8, "F32", 0, False),
        ("cls_token", (1, 1, 8), "F32", 0, False),
        ("attention_mask", (8, 8), "F32", 1, False),
        ("fc.qzeros", (8, 8), "I32", 7, False),
    ],
)
def test_a_constant_matrix(name, shape, dtype, value, fires):
    assert alarms({name: np.full(shape, value, NUMPY[dtype])}) == ["warning constant-matrix"] * fires


@pytest.mark.parametrize(
    "name",
    ["q.lora_B.weight", "q.lora_B.default.weight", "lora_unet_q.lora_up.weight", "q.lora.up.weight", "q.lora_b"],
)
@pytest.mark.parametrize("rank", [1, 4])
def test_an_adapter_that_changes_nothing(name, rank):
    idle, trained = np.zeros((16, rank), np.float32), weights((16, rank))
    assert alarms(OTHER | {f"0.{name}": idle, f"1.{name}": idle}) == ["error noop-adapter"]
    assert alarms(OTHER | {f"0.{name}": idle, f"1.{name}": trained}) == ["warning noop-adapter"]
    assert alarms(OTHER | {f"0.{name}": trained, "q.lora_B.bias": np.zeros(16)}) == []


def test_an_adapter_is_judged_over_all_its_shards(tmp_path):
    trained = dict.fromkeys(("1.lora_B.weight", "0.lora_A.weight", "1.lora_A.weight"), weights((4, 4)))
    first, _ = save_shards(tmp_path, [{"0.lora_B.weight": np.zeros((4, 4))}, trained])
    assert alarms(tmp_path) == alarms(first) == alarms(tmp_path, include="0.*") == ["warning noop-adapter"]


@pytest.mark.parametrize(
    ("name", "fires"),
    [
        ("model.embed_tokens.weight", True),
        ("transformer.wte.weight", True),
        ("bert.embeddings.word_embeddings.weight", True),
        ("backbone.embeddings.weight", True),
        ("base_model.model.lm_head.modules_to_save.weight", True),
        ("output.weight", True),
        ("embeddings.position_embeddings.weight", False),
        ("layers.3.attention.output.weight", False),
    ],
)
def test_dead_rows_are_named(name, fires, device):
    table = planted(weights((300, 32), "BF16"), [7, *range(290, 300)], 1e-21)
    findings = tensorcheck.scan({name: table}, device=device).findings
    assert [(f.severity, f.index, f.problem.split(": ")[1]) for f in findings] == [
        ("warning", (7, 0), "ids 7, 290-299")
    ] * fires


@pytest.mark.parametrize(
    ("rows", "factor", "severities"),
    [([0], 0, ["note"]), ([0, 1], 0.0099, ["warning"]), ([0, 1], 0.0101, []), (range(80), 0, ["warning"])],
)
def test_how_small_and_how_many(rows, factor, severities):
    table = np.sign(weights((100, 16)))
    table[rows] *= factor
    assert [finding.severity for finding in tensorcheck.scan({"wte.weight": table}).findings] == severities


def test_a_nan_does_not_hide_dead_rows():
    table = planted(planted(weights((100, 16)), (0, 0), np.nan), slice(5, 9), 0)
    assert alarms({"wte.weight": table}) == ["error nan", "warning dead-rows"]


@pytest.mark.parametrize("name", ["lm_heads.0", "decoder.embed_tokens.0", "output_projection", "transformer.ff_out"])
def test_dead_rows_under_rarer_names(name):
    assert alarms({f"{name}.weight": planted(weights((50, 8)), slice(40, None), 0)}) == ["warning dead-rows"]


@pytest.mark.parametrize("name", ["weight_ih_l0", "experts.w1", "up_proj_blocks", "A_log", "weight.original1"])
def test_empty_weights_under_rarer_names(name):
    assert alarms({"fc.weight": weights(4), f"block.{name}": weights(0)}) == ["error empty-tensor"]


def test_a_table_whose_rows_are_too_long_for_their_norms_is_listed():
    report = tensorcheck.scan({"embed_tokens.weight": weights((2, 70_000)), "lm_head.weight": weights((1, 8))})
    assert report.passed
    assert [gap.reason.partition(",")[0] for gap in report.not_checked] == ["dead-rows in embed_tokens.weight"]


@pytest.mark.parametrize(
    ("kernel", "kernel_shape", "name", "shape", "is_a_bias"),
    [
        ("query.kernel", (16, 4, 8), "query.bias", (4, 8), True),
        ("query.kernel.value", (16, 4, 8), "query.bias.value", (4, 8), True),
        ("query_dense.vars.0", (16, 4, 8), "query_dense.vars.1", (4, 8), True),
        ("gru.cell.vars.0", (16, 24), "gru.cell.vars.2", (2, 24), True),
        ("gru.cell.vars.0", (16, 6), "gru.cell.vars.1", (2, 6), False),
        ("query.kernel", (16, 4, 8), "query.bias", (8, 4), False),
        ("key.kernel", (16, 4, 8), "query.bias", (4, 8), False),
    ],
)
def test_a_bias_of_several_axes_starts_at_zero(tmp_path, kernel, kernel_shape, name, shape, is_a_bias):
    path = save(tmp_path / "model.safetensors", {kernel: weights(kernel_shape), name: np.zeros(shape, np.float32)})
    assert alarms(path) == ([] if is_a_bias else ["warning constant-matrix"])
