import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck
from tests.files import alarms, data_of, pack, planted, save, weights

KIB = 1024
HOLE = ["error zero-hole"]


def holes(path, tensors, *ranges, **options):
    """Each range is a start, counted from the first value, and a size in bytes."""
    content = bytearray(pack(tensors, misalign=1))
    first = len(content) - sum(len(data_of(x)) for x in tensors.values())
    for start, size in ranges:
        content[first + start : first + start + size] = bytes(size)
    path.write_bytes(content)
    return first, [finding for finding in tensorcheck.scan(path, **options).findings if finding.rule == "zero-hole"]


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["BF16", "F32", "F8_E4M3", "I32", "U8", "F4"]),
    shape=st.sampled_from([(600, 1000), (1, 600, 1000), (100, 60, 10, 10), (2, 300_000), (6000, 100)]),
    start=st.integers(0, 100 * KIB),
    size=st.integers(66 * KIB, 180 * KIB),
)
def test_a_hole_anywhere_is_found_unless_it_lines_up_with_rows(path, device, dtype, shape, start, size):
    x = weights(shape, dtype)
    x[x == 0] = 1
    width = len(data_of(x)) / x.size
    row = x.size // next(length for length in shape if length > 1)
    start, size = start // 4 * 4, size // 4 * 4
    covered = max(-start / width % row, (start + size) / width % row)
    _, found = holes(path, {"fc.weight": x}, (start, size), device=device)
    if covered >= 24 or covered < 16:  # packed rows are compared by whole bytes
        assert len(found) == (covered >= 16)
    if found:
        assert found[0].problem.startswith(f"{size:,} consecutive zero bytes")


def test_the_message_gives_the_bytes(path):
    first, (found,) = holes(path, {"a.weight": weights((500, 1000))}, (4400, 64 * KIB))
    assert found.index == (1, 100)
    assert f"bytes {first + 4400:,} to {first + 4400 + 64 * KIB - 1:,} of the file" in found.problem
    assert holes(path, {"a.weight": weights((500, 1000))}, (4400, 64 * KIB - 4))[1] == []


def test_a_hole_whose_parts_are_each_short(path):
    tensors = {"a.weight": weights((100, 500)), "a.bias": weights(100, "F16"), "b.weight": weights((100, 500), "BF16")}
    _, (found,) = holes(path, tensors, (200_000 - 30 * KIB, 64 * KIB))
    assert (found.tensor, found.problem.endswith("also cover a.bias, b.weight")) == ("a.weight", True)


def test_every_hole_is_found_beside_longer_padding(path, device):
    x = planted(weights((2000, 1000)), slice(1500, None), 0)
    _, found = holes(path, {"fc.weight": x}, (10_000, 70 * KIB), (3_001_000, 64 * KIB), device=device)
    assert [finding.index for finding in found] == [(2, 500), (750, 250)]


def test_a_hole_that_leaves_no_row_intact(path):
    assert len(holes(path, {"fc.weight": weights((50, 1000))}, (2000, 198_000))[1]) == 1


def test_a_hole_that_starts_beside_pruned_rows(path):
    x = planted(weights((100, 1000)), [8, 9], 0)
    assert len(holes(path, {"fc.weight": x}, (42_000, 358_000))[1]) == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("a.weight", "b.weight"), [*HOLE, "warning constant-matrix"]),
        (("a.weight", "b.lora_B.weight"), ["warning constant-matrix", "warning noop-adapter"]),
        (("momentum_encoder.a.weight", "momentum_encoder.b.weight"), [*HOLE, "warning constant-matrix"]),
        (("a.momentum_buffer", "b.momentum"), []),
        (("a.exp_avg", "a.exp_avg_sq"), []),
        (("0.mask", "1.mask"), [*HOLE, "warning constant-matrix"]),
    ],
)
def test_two_swallowed_matrices(path, names, expected):
    zeros = np.zeros((100, 100), np.float32)
    tensors = {"c.lora_B.weight": weights((4, 4)), names[0]: zeros, "bias": zeros[0], names[1]: zeros}
    tensors |= {name.replace("_B", "_A"): weights(x.shape) for name, x in tensors.items() if "lora_B" in name}
    assert alarms(save(path, tensors)) == expected
    assert HOLE[0] not in alarms(save(path, tensors | {"bias": weights(100)}))


@pytest.mark.parametrize("start", [0, 5000, 200_000 - 64 * KIB])
def test_a_hole_in_a_matrix_that_is_packed_into_one_column(path, start):
    assert len(holes(path, {"fc.weight": weights((200_000, 1), "U8")}, (start, 64 * KIB))[1]) == 1


@pytest.mark.parametrize("end", ["weight", "down_proj_blocks", "W_q"])
def test_two_swallowed_matrices_of_packed_integers(end, path):
    assert alarms(save(path, {f"{i}.{end}": np.zeros((200, 200), np.uint8) for i in range(2)})) == HOLE


def sparse(x, share):
    return x * (np.random.default_rng(1).random(x.shape) > share)


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("pruned.weight", planted(weights((300, 1000)), np.r_[20:60, 100:170, 250:300], 0)),
        ("sparse.weight", planted(sparse(weights((300, 1000)), 0.9), np.r_[20:60, 100:170], 0)),
        ("padded.weight", np.pad(weights((200, 900)), [(0, 56), (0, 124)])),
        ("experts.weight", np.pad(weights((4, 100, 500)), [(0, 0), (0, 60), (0, 0)])),
        ("causal_mask", np.tril(np.ones((40, 40_000), np.float32), 20_000)[:, ::-1]),
        ("identity.weight", np.eye(8, 40_000, dtype=np.float32)),
        ("input_ids", (np.arange(30_000) < np.array([[9000], [100], [30_000]])) * 7),
        ("flat.weight", planted(weights(100_000), slice(500, 90_000), 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_zeros_that_follow_the_shape_are_no_hole(path, name, x):
    assert alarms(save(path, {name: x})) == alarms({name: x}) == []


def test_a_hole_in_a_strided_array():
    x = weights((500, 1000))
    x.reshape(-1)[1100:60_000] = x.reshape(-1)[200_100:230_000] = 0
    assert [finding.index for finding in tensorcheck.scan({"w": x.T.copy().T}).findings] == [(1, 100), (200, 100)]


def test_an_array_gives_the_same_findings_and_statistics_however_it_lies_in_memory():
    x = weights((40, 50, 60))
    x[3, 4, 5], x[2, 49, 59], x[0, 0, :7] = np.nan, np.nan, 0
    for tensor in (x, np.nan_to_num(x)):
        dense, turned = (tensorcheck.scan({"w": w}).checkpoints[0] for w in (tensor, np.asfortranarray(tensor)))
        assert turned.findings == dense.findings
        (a,), (b,) = turned.files[0].tensors, dense.files[0].tensors
        assert (a.nan, a.zeros, a.min, a.max, a.l2) == (b.nan, b.zeros, b.min, b.max, pytest.approx(b.l2, rel=1e-6))
    assert [finding.index for finding in tensorcheck.scan({"w": np.asfortranarray(x)}).findings] == [(2, 49, 59)]


@pytest.mark.parametrize(("trained", "lost", "count"), [(0, 0, 0), (1, 0, 1), (0, 70 * KIB + 100, 1)])
def test_the_zero_layers_of_a_controlnet_are_no_hole_until_one_is_trained(path, trained, lost, count):
    tensors = {f"controlnet_down_blocks.{i}.weight": weights((128, 128, 1, 1)) * (i < trained) + 0 for i in range(3)}
    tensors["pos_embed.pos_embed"] = planted(weights((1, 256, 128)), (0, 0, slice(32)), 0)  # as the sines of 0 are
    assert len(holes(path, tensors, (3 * 64 * KIB, lost))[1]) == count
