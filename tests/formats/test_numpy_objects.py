"""Dicts and lists of arrays that NumPy has pickled, with `numpy.load(allow_pickle=True)` as the oracle."""

import os
import random
import signal

import numpy as np
import pytest

import tensorcheck
from tensorcheck.formats import limits
from tests.files import alarms, assert_refused, gaps, planted, run, run_json, save, weights
from tests.formats.test_pickles import Calls
from tests.oracle import assert_statistics

X, BIAS = weights((40, 50)), weights(7, "F16")
BAD = planted(X, (3, 4), np.nan)
STATE = {"conv": [np.asfortranarray(X), BIAS], "fc": {"weight": X[:9], "units": 9}}
ARCHIVERS = np.savez, np.savez_compressed


def read(path):
    return {tensor.name: tensor for tensor in tensorcheck.scan(path).files[0].tensors}


def faults(path):
    return [(finding.rule, finding.tensor, finding.index) for finding in tensorcheck.scan(path).findings]


@pytest.mark.parametrize("archiver", [None, *ARCHIVERS])
def test_arrays_are_named_by_their_keys(tmp_path, archiver):
    path, prefix = (tmp_path / "w.npz", "net.") if archiver else (tmp_path / "w.npy", "")
    archiver(path, net=STATE) if archiver else np.save(path, STATE)
    loaded = np.load(path, allow_pickle=True)
    state = (loaded["net"] if archiver else loaded).item()
    arrays = {"conv.0": state["conv"][0], "conv.1": state["conv"][1], "fc.weight": state["fc"]["weight"]}
    found = read(path)
    assert list(found) == [prefix + name for name in arrays]
    for name, x in arrays.items():
        assert_statistics(found[prefix + name], x)
    assert tensorcheck.scan(path, strict=True).passed
    twin = save(tmp_path / "w.safetensors", {prefix + name: x for name, x in arrays.items()})
    assert len(run_json("diff", path, twin)["tensors"]) == 3


def test_a_ragged_list_is_numbered(tmp_path):
    np.save(path := tmp_path / "w.npy", np.array([BIAS, BAD], object))
    assert faults(path) == [("nan", "1", (3, 4))]


@pytest.mark.parametrize("archiver", ARCHIVERS)
def test_a_nan_beside_sound_arrays(tmp_path, archiver):
    archiver(path := tmp_path / "w.npz", good=X, state={"w": BAD})
    assert faults(path) == [("nan", "state.w", (3, 4))]


def test_arrays_that_follow_a_pickle_are_read(tmp_path):
    with (path := tmp_path / "w.npy").open("wb") as file:
        for x in (X, {"step": 1}, {"a": BAD, "b": X + 1}, BAD):
            np.save(file, x)
    assert faults(path) == [("nan", "w.2.a", (3, 4)), ("nan", "w.3", (3, 4))]


def test_an_array_under_two_keys(tmp_path):
    np.save(path := tmp_path / "w.npy", {"embed": X, "head": X})
    assert (list(read(path)), alarms(path)) == (["embed", "head"], [])


def test_what_a_pickle_names_is_reported_and_not_run(tmp_path):
    np.savez(path := tmp_path / "w.npz", good=X, other=Calls(os.mkdir, str(tmp_path / "ran")))
    assert alarms(path) == ["error unsafe-pickle"]
    assert not (tmp_path / "ran").exists()


def test_a_cut_anywhere_in_the_pickle_fails(tmp_path):
    np.save(path := tmp_path / "w.npy", STATE)
    whole = path.read_bytes()
    for size in [*range(128, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert alarms(path) == ["error truncated"], size


@pytest.mark.parametrize("archiver", ARCHIVERS)
def test_what_passes_after_a_flipped_bit_still_has_its_values(tmp_path, archiver):
    archiver(path := tmp_path / "w.npz", net=STATE, good=BIAS)
    whole, sound, chance, failures = path.read_bytes(), read(path), random.Random(0), 0
    for _ in range(150):
        data = bytearray(whole)
        data[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        passed = tensorcheck.scan(path).passed
        assert not passed or read(path) == sound
        failures += not passed
    assert failures > 140


def test_a_pickle_past_a_limit_is_no_pass_unless_it_is_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    np.savez_compressed(path := tmp_path / "labels.npz", state={"w": BAD}, good=X)
    (reason,) = gaps(tensorcheck.scan(path))
    assert reason.startswith("state: it is past tensorcheck's limit")
    save(tmp_path / "model.safetensors", {"w": X})
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.reason for gap in report.not_checked]) == ("pass", [reason])


def test_arrays_that_come_to_one_name_are_all_compared(tmp_path):
    for stem, x in ("a", X), ("b", X + 1):
        np.savez(tmp_path / f"{stem}.npz", **{"fc": {"w": x}, "fc.w": BIAS})
    pairs = run_json("diff", tmp_path / "a.npz", tmp_path / "b.npz", status=1)["tensors"]
    assert {pair["name"]: pair["changed"] for pair in pairs} == {"fc.w": X.size, "fc.w#2": 0}
    with (path := tmp_path / "w.npy").open("wb") as file:
        np.save(file, {"w.1": X})
        np.save(file, BIAS)
    assert list(read(path)) == ["w.1", "w.1#2"]


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.float32, np.bool_, np.str_, signal.Handlers])
def test_a_key_is_spelled_as_its_value(tmp_path, kind):
    """If such keys had no names, tensors would pair by their order."""
    np.save(path := tmp_path / "w.npy", {kind(1): X, kind(0): BIAS})
    assert list(read(path)) == [str(kind(1)), str(kind(0))]


def test_a_long_list_of_numpy_floats_is_listed(tmp_path):
    np.save(path := tmp_path / "w.npy", {"w": X, "losses": list(BAD.ravel())})
    assert [gap.reason for gap in tensorcheck.scan(path).not_checked] == ["losses: Python floats, which are not read"]


def test_unscale_does_not_drop_the_other_objects(tmp_path):
    np.save(path := tmp_path / "g.npy", {"w": X, "step": 3})
    assert_refused(run("unscale", path, tmp_path / "out.npy", "--scale", 2), "pickled objects")
    assert not (tmp_path / "out.npy").exists()
