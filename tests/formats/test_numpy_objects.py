"""Dicts and lists of arrays that NumPy has pickled, with `numpy.load(allow_pickle=True)` as the oracle."""

import os
import random

import numpy as np
import pytest

import tensorcheck
from tensorcheck.formats import limits
from tests.files import alarms, planted, run_json, save, weights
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
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(path := tmp_path / "w.npz", good=X, other=Harmful())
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


def test_a_pickle_past_a_limit_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    np.savez_compressed(path := tmp_path / "w.npz", labels=np.array([str(i) for i in range(999)], object), good=X)
    report = tensorcheck.scan(path)
    assert report.passed
    assert [gap.reason.partition(" of ")[0] for gap in report.not_checked] == ["labels: it is past tensorcheck's limit"]
