"""Values of a possible size that do not belong."""

from dataclasses import replace

import numpy as np
import pytest

import tensorcheck
from tensorcheck.execution import cache
from tests.files import NUMPY, alarms, planted, save, weights

X = weights((1024, 512)) * np.float32(0.02)


def found(target, **options):
    return [(finding.rule, finding.index) for finding in tensorcheck.scan(target, **options).findings]


def filled(x, start, size, byte=0xAA):
    data = bytearray(x.tobytes())
    data[start : start + size] = bytes([byte]) * size
    return np.frombuffer(data, x.dtype).reshape(x.shape)


@pytest.mark.parametrize("shape", [(1024, 512), (40, 30), (8, 8)])
def test_a_flipped_exponent_bit_in_f16(path, device, shape):
    x = (weights(shape) * 0.02).astype(np.float16)
    x[5, 7] = 0.01
    assert found(save(path, {"fc.weight": x}), device=device) == []
    x.view(np.uint16)[5, 7] ^= 0x4000
    assert found(save(path, {"fc.weight": x}), device=device) == [("outlier", (5, 7))]


@pytest.mark.parametrize("size", [64, 4096, 200_000])
def test_text_among_f16_weights(path, size):
    x = X.astype(np.float16)
    x.ravel()[70_000 : 70_000 + size // 2] = np.frombuffer((b"the loss is low " * size)[:size], np.float16)
    assert found(save(path, {"fc.weight": x})) == [("outlier", (136, 368))]


def test_fp8_at_its_limit_is_no_outlier(path):
    assert alarms(save(path, {"fc.weight": planted(X.astype(NUMPY["F8_E4M3"]), (0, 0), 448)})) == []


def test_the_ratio_is_that_of_the_typical_block(path, tmp_path):
    assert alarms(save(path, {"fc.weight": planted(X, (3, 4), 38)})) == []
    assert alarms(save(path, {"fc.weight": planted(X, (3, 4), 42)})) == ["warning outlier"]
    (policy := tmp_path / "policy.toml").write_text("[rules.outlier]\nratio = 3000\n")
    assert alarms(path, config=policy) == []


def test_what_is_no_weight_or_is_mostly_dead_has_no_outliers(tmp_path, path):
    spiky = planted(X, (3, 4), 900)
    others = {"fc.weight.grad": spiky, "state.0.exp_avg": spiky, "hidden_states": spiky, "norm.weight": spiky[3]}
    assert alarms(save(path, others | {"conv.weight": planted(X * 100, np.s_[:700], 1e-30)})) == []
    unseen = planted(X, np.s_[5:900], 0)
    assert alarms(save(tmp_path / "grads.safetensors", {"fc.weight": spiky, "lm_head.weight": unseen})) == []


@pytest.mark.parametrize("dtype", ["F32", "BF16", "F16", "F8_E4M3"])
@pytest.mark.parametrize("start", [0, 100_004, 300_000])
def test_a_run_of_one_byte(path, device, dtype, start):
    x = (X * 50).astype(NUMPY[dtype])
    (finding,) = tensorcheck.scan(save(path, {"fc.weight": filled(x, start, 65_536)}), device=device).findings
    assert (finding.rule, finding.index) == ("filled-hole", np.unravel_index(start // x.itemsize, x.shape))
    assert finding.problem.startswith("65,536 consecutive bytes are 0xAA")
    assert found(save(path, {"fc.weight": filled(x, start, 65_000)}), device=device) == []


def test_a_run_that_crosses_many_pieces_and_arrays_in_memory(device):
    report = tensorcheck.scan({"fc.weight": filled(X, 1000, 2_000_000)}, device=device)
    assert report.findings[0].problem.startswith("2,000,000 consecutive bytes")


def test_constants_that_are_no_fill(path):
    scales = filled(np.zeros((512, 512), NUMPY["F8_E8M0"]), 0, 512 * 512, 127)
    assert (
        alarms(save(path, {"a.scale": scales, "norm.weight": np.ones(50_000, "f"), "ids": np.full(50_000, -1)})) == []
    )


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_position_ids_that_are_not_whole(path, dtype):
    ids = np.arange(77).reshape(1, 77).astype(NUMPY[dtype])
    assert found(save(path, {"embeddings.position_ids": ids})) == []
    assert found(save(path, {"embeddings.position_ids": planted(ids, (0, 41), 40.97)})) == [("fractional-ids", (0, 41))]


def test_a_file_whose_data_is_all_zero_and_padding_that_is_no_hole(path):
    assert "error zero-hole" in alarms(save(path, {"lm_head.weight": X * 0, "norm.weight": X[0] * 0}))
    assert "error zero-hole" in alarms(save(path, {"fc.qweight": np.zeros((512, 512), np.int32)}))
    padded = planted(planted(weights((2, 64, 1024)), np.s_[0, 10:], 0), np.s_[1, 60:], 0)
    assert alarms(save(path, {"prompt": padded})) == []


def test_an_older_cache_entry_gains_what_it_lacks(path, tmp_path, monkeypatch, reads):
    save(path, {"a.weight": filled(X, 1000, 70_000), "b.weight": planted(X, (3, 4), 900)})
    encode = cache.CacheEntry.encode

    def as_before(entry):
        return encode(replace(entry, answers={}))

    with monkeypatch.context() as patch:
        patch.setattr(cache.CacheEntry, "encode", as_before)
        expected = tensorcheck.scan(path, cache=tmp_path / "cache").findings
    for reads_values in True, False:
        reads.clear()
        report = tensorcheck.scan(path, cache=tmp_path / "cache")
        assert (report.files[0].cached, report.findings, len(expected), bool(reads)) == (
            True,
            expected,
            2,
            reads_values,
        )
