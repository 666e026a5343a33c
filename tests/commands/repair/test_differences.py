"""Damage that reaches further than the values which a scan names."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.files import pack, planted, save, save_shards, weights
from tests.repairs import alarms, flip, overwrite, reasons, repair

TENSORS = {f"{i}.weight": weights((256, 512), "F16", seed=i) * np.float16(0.02) for i in range(3)}
GOOD, NAN = pack(TENSORS), np.float16(np.nan).tobytes()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def copy(tmp_path):
    return save(tmp_path / "copy.safetensors", TENSORS)


@pytest.fixture
def shifted(path):
    """Some of its values are NaN, and thirty times as many are wrong."""
    overwrite(save(path, TENSORS), 300_100, GOOD[300_101:310_101])
    return path


def test_a_copy_restores_all_of_a_shifted_range(shifted, out, copy):
    repair(shifted, out, "--from", copy)
    assert out.read_bytes() == GOOD


def test_a_copy_on_a_server_is_compared_once_the_neighbours_differ(shifted, out, web):
    web.files[shifted.name] = GOOD
    repair(shifted, out, "--from", f"{web.url}/{shifted.name}")
    assert out.read_bytes() == GOOD


@pytest.mark.parametrize(
    "ignored", [(), ("--ignore", "outlier", "--ignore", "saturated")], ids=["outliers", "patterns"]
)
def test_replacing_only_the_nan_of_stray_bytes_is_no_pass(tmp_path, shifted, out, ignored):
    earlier = save(tmp_path / "earlier.safetensors", {name: x * np.float16(1.01) for name, x in TENSORS.items()})
    for options in ("--fill", "zero"), ("--from", earlier):
        assert "error unproven-repair" in alarms(repair(shifted, out, *options, *ignored, "--force", status=1))


def test_a_copy_fills_a_hole_that_is_too_short_for_the_scan(path, out, copy):
    overwrite(save(path, TENSORS), 100_100, bytes(3000))
    repair(path, out, "--from", copy)
    assert out.read_bytes() == GOOD


def test_a_hole_in_the_copy_is_not_taken(path, out, copy):
    overwrite(save(path, TENSORS), 100_100, NAN)
    overwrite(copy, 110_100, bytes(3000))
    repair(path, out, "--from", copy)
    assert out.read_bytes() == GOOD


def test_copies_that_differ_where_neither_has_a_fault_fail(path, out, copy):
    overwrite(save(path, TENSORS), 100_100, NAN)
    flip(path, 600_000)
    (finding,) = repair(path, out, "--from", copy, status=1)["findings"]
    assert "but for bytes 600,000 to 600,001" in finding["message"]


CHANGES = {
    "all": lambda x: x * np.float16(1.01),
    "the last rows": lambda x: planted(x, np.s_[40:], x[40:] * 2),
    "sparse": lambda x: np.where(weights(x.shape) > 2, x * 2, x),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_training_has_changed_is_kept(path, out, copy, change):
    trained = change(TENSORS["1.weight"])
    save(path, TENSORS | {"1.weight": planted(trained, (50, 7), np.nan)})
    (note,) = repair(path, out, "--from", copy)["findings"]
    assert np.array_equal(load_file(out)["1.weight"], planted(trained, (50, 7), TENSORS["1.weight"][50, 7]))
    assert (note["severity"], "another save" in note["message"]) == ("note", True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"1.weight": np.s_[40 * 512 : 60 * 512]}, "bytes 303,"),
        ({"1.weight": np.s_[20_000:60_000:7]}, "bytes 302,"),
        ({"0.weight": np.s_[:], "2.weight": np.s_[10_100:20_200]}, "bytes 544,"),
    ],
    ids=["some rows", "a sparse part", "a torn range beside a trained tensor"],
)
def test_a_range_that_training_does_not_explain_is_kept_and_is_no_pass(path, out, copy, changes, words):
    tensors = {name: x.copy() for name, x in TENSORS.items()}
    for name, places in changes.items():
        tensors[name].reshape(-1)[places] *= 2
    (gap,) = repair(save(path, tensors), out, "--from", copy, status=2)["not_checked"]
    assert f"whether training or damage made {words}" in gap["reason"]
    assert out.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("places", "status"), [(np.s_[:700], 0), (np.s_[:2000:80], 0), (np.s_[30_100:30_800], 2)])
def test_values_that_have_only_drifted_are_never_taken_back(path, out, copy, places, status):
    trained = TENSORS["1.weight"].copy()
    trained.reshape(-1)[places] *= np.float16(1.002)
    save(path, TENSORS | {"1.weight": planted(trained, (200, 7), np.nan)})
    repair(path, out, "--from", copy, status=status)
    assert np.array_equal(load_file(out)["1.weight"], trained)


def test_a_stale_index_is_not_rebuilt_if_it_names_a_tensor_that_is_gone(tmp_path):
    save_shards(tmp_path / "in", [{name: x} for name, x in TENSORS.items()])
    homes = dict.fromkeys((*TENSORS, "3.weight"), "model-00001-of-00001.safetensors")
    (tmp_path / "in/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert "no shard holds 3.weight" in reasons(repair(tmp_path / "in", tmp_path / "out", status=1))


def test_text_that_fills_most_of_a_tensor_has_no_outlier_and_is_still_no_pass(path, out):
    overwrite(save(path, TENSORS), 1000, b"step 1200 | loss 2.4312 and the learning rate is unchanged\n" * 4300)
    assert "error unproven-repair" in alarms(repair(path, out, "--fill", "zero", "--force", status=1))
