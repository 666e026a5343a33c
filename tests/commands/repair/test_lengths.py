"""A file of the wrong length passes only once its values are shown to be in their places."""

import hashlib
import random

import numpy as np
import pytest
import torch
from safetensors.numpy import load

from tests.files import alarms, pack, planted, save, save_shards, seal, weights
from tests.gguf_files import write_gguf
from tests.repairs import reasons, repair

TENSORS = {f"{i}.weight": weights((96, 256), seed=i) * np.float32(0.02) for i in range(4)}
GOOD = pack(TENSORS)
PAGE = b"<html><body>The service is unavailable, please try again later</body></html>\n"
NOISE = random.Random(0).randbytes(5000)


def repeated(data, at=100_000, size=4096):
    return data[:at] + data[at - size :]


def inserted(data, extra, at=100_000):
    return data[:at] + extra + data[at:]


LOCATED = {
    "a repeat": repeated(GOOD),
    "a repeat of odd length": repeated(GOOD, 200_001, 777),
    "a second start": GOOD[:150_000] + GOOD,
    "the end twice": GOOD + GOOD[-4096:],
    "zeros": inserted(GOOD, bytes(4096)),
    "a page at the end": GOOD + PAGE,
    "zeros at the end": GOOD + bytes(4096),
    "noise at the end": GOOD + NOISE,
    "a line end": GOOD + b"\r\n",
}
UNKNOWN = {
    "noise": inserted(GOOD, NOISE),
    "two repeats": repeated(repeated(GOOD), 300_000, 512),
    "a repeat and a page at the end": repeated(GOOD) + PAGE,
    "one value": inserted(GOOD, GOOD[50_000:50_004]),
    "values at the end": GOOD + GOOD[8000:12_000],
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.mark.parametrize("data", LOCATED.values(), ids=LOCATED)
def test_what_can_be_located_is_dropped_and_the_report_says_why(path, out, data):
    path.write_bytes(data)
    (change,) = repair(path, out)["changes"]
    assert (out.read_bytes(), change["count"]) == (GOOD, len(data) - len(GOOD))
    assert "too long by just so many" in change["description"]


@pytest.mark.parametrize("options", [(), ("--fill", "zero")], ids=["plain", "fill"])
@pytest.mark.parametrize("data", UNKNOWN.values(), ids=UNKNOWN)
def test_what_cannot_be_located_is_left(path, out, data, options):
    path.write_bytes(data)
    assert "--from with a sound copy" in reasons(repair(path, out, *options, status=1))
    assert out.read_bytes() == data


@pytest.mark.parametrize("data", UNKNOWN.values(), ids=UNKNOWN)
@pytest.mark.parametrize("is_sharded", [False, True], ids=["file", "shards"])
def test_a_copy_settles_it_however_it_is_stored(tmp_path, path, out, data, is_sharded):
    path.write_bytes(data)
    source = tmp_path / "source"
    shards = [{name: x} for name, x in TENSORS.items()]
    save_shards(source, shards) if is_sharded else save(source / path.name, TENSORS)
    repair(path, out, "--from", source)
    assert out.read_bytes() == GOOD


def test_an_earlier_save_shows_only_whether_the_last_values_are_in_place(tmp_path, path, out):
    source = save(tmp_path / "earlier.safetensors", {name: x * np.float32(1.001) for name, x in TENSORS.items()})
    path.write_bytes(UNKNOWN["values at the end"])
    repair(path, out, "--from", source)
    assert out.read_bytes() == GOOD
    path.write_bytes(UNKNOWN["noise"])
    repair(path, out, "--from", source, "--force", status=1)


@pytest.mark.parametrize("data", [UNKNOWN["noise"], UNKNOWN["one value"], repeated(GOOD)], ids=range(3))
def test_a_seal_locates_one_insertion_of_any_kind(path, out, data):
    seal(save(path, TENSORS)).write_bytes(data)
    repair(path, out)
    assert out.read_bytes() == GOOD


@pytest.mark.parametrize("data", [UNKNOWN["values at the end"], inserted(GOOD, PAGE, 100_003)], ids=range(2))
def test_a_sum_chooses_among_the_possible_places(path, out, data):
    path.write_bytes(data)
    path.with_name("SHA256SUMS").write_text(f"{hashlib.sha256(GOOD).hexdigest()}  {path.name}\n")
    assert "matches SHA256SUMS" in repair(path, out)["changes"][0]["description"]
    assert out.read_bytes() == GOOD


def test_a_repair_that_still_fails_its_sum_is_no_pass(path, out):
    path.write_bytes(GOOD + PAGE)
    path.with_name("SHA256SUMS").write_text(f"{'0' * 64}  {path.name}\n")
    repair(path, out, status=1)


@pytest.mark.parametrize("last", [np.zeros(1024, np.float32), np.zeros(5000, np.float32)], ids=["as long", "longer"])
def test_a_models_own_zeros_are_no_foreign_tail(path, out, last):
    path.write_bytes(inserted(pack(TENSORS | {"bias": last}), NOISE[:4096]))
    repair(path, out, status=1)


def test_a_models_own_equal_rows_are_no_repeat(path, out):
    x = TENSORS["0.weight"]
    path.write_bytes(inserted(pack(TENSORS | {"0.weight": planted(x, 8, x[7])}), GOOD[9000:10_024], 300_000))
    repair(path, out, status=1)


def save_torch(path):
    torch.save({name: torch.from_numpy(x) for name, x in TENSORS.items()}, path)


WRITERS = {
    "m.gguf": lambda path: write_gguf(path, TENSORS),
    "m.npy": lambda path: np.save(path, np.concatenate(list(TENSORS.values()))),
    "m.npz": lambda path: np.savez(path, **TENSORS),
    "m.pt": save_torch,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_repeat_fails_the_scan_of_any_format_and_is_undone(tmp_path, name):
    WRITERS[name](given := tmp_path / name)
    good = given.read_bytes()
    given.write_bytes(repeated(good, 100_100))
    assert any(alarm.startswith("error") for alarm in alarms(given))
    repair(given, out := tmp_path / f"out-{name}")
    assert out.read_bytes() == good


def test_a_range_that_was_lost_from_the_middle_is_not_taken_for_a_cut(tmp_path, path, out):
    path.write_bytes(GOOD[:100_000] + GOOD[104_096:])
    repair(path, out, "--from", save(tmp_path / "copy.safetensors", TENSORS))
    assert out.read_bytes() == GOOD
    earlier = save(tmp_path / "earlier.safetensors", {name: x * np.float32(1.001) for name, x in load(GOOD).items()})
    assert "dropped from its middle" in reasons(repair(path, out, "--from", earlier, "--force", status=1))
