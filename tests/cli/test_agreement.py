"""One corpus of inputs through every command. What `scan` fails, no other command that reads it may pass."""

import io
import math

import numpy as np
import pytest

from tests.files import pack, planted, run, run_json, save, save_shards, strict_json, weights

X = weights((40, 600))
NAME = "logits"


def as_npy(x):
    np.save(buffer := io.BytesIO(), x)
    return buffer.getvalue()


def as_npz(x, savez=np.savez):
    savez(buffer := io.BytesIO(), **{NAME: x})
    return buffer.getvalue()


FORMATS = {
    "x.safetensors": lambda x: pack({NAME: x}),
    f"{NAME}.npy": lambda x: as_npy(np.asfortranarray(x).astype(">f4")),
    "plain.npz": as_npz,
    "deflated.npz": lambda x: as_npz(x, np.savez_compressed),
}


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "cut in the data": (lambda data: data[:-5000], "truncated"),
    "cut in the header": (lambda data: data[:50], "truncated"),
    "empty": (lambda data: b"", "not-safetensors"),
    "all zero": (lambda data: bytes(len(data)), "not-safetensors"),
    "a pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not-safetensors"),
    "a web page": (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "not-safetensors"),
    "a garbled header": (lambda data: data[:30] + b"\xff" * 8 + data[38:], "bad-header"),
}


@pytest.fixture
def each_command(tmp_path):
    """Runs each command on a bad checkpoint, beside a good one where it takes two. Gives its status and its rules."""

    def outcomes(write):
        good = save(tmp_path / "good/model.safetensors", {NAME: X})
        bad = write(tmp_path / "run/checkpoint-1")
        commands = {
            "scan": ["scan", bad],
            "timeline": ["timeline", tmp_path / "run"],
            "show": ["show", bad, NAME],
            "norm": ["norm", bad],
            "unscale": ["unscale", bad, tmp_path / "out", "--scale", 2],
            "diff of B": ["diff", good, bad, "--max-rel-l2", 1],
            "diff of A": ["diff", bad, good, "--max-rel-l2", 1],
            "kl of the other": ["kl", good, bad, "--max-mean", 1],
            "kl of the reference": ["kl", bad, good, "--max-mean", 1],
            "histogram of the other": ["kl", good, bad, "--input", "histogram", "--max-mean", 1],
            "histogram of the reference": ["kl", bad, good, "--input", "histogram", "--max-mean", 1],
        }
        results = {name: run(*arguments, "--format", "json") for name, arguments in commands.items()}
        assert [done.stderr for done in results.values() if not done.stdout] == []
        return {
            name: (
                done.returncode,
                {f["rule"] for f in strict_json(done.stdout)["findings"] if f["severity"] != "note"},
            )
            for name, done in results.items()
        }

    return outcomes


def written(name, data):
    def write(folder):
        folder.mkdir(parents=True)
        (folder / name).write_bytes(data)
        return folder / name

    return write


def assert_all_fail(outcomes, rule=None):
    wrong = {name: found for name, found in outcomes.items() if found[0] != 1 or (rule and rule not in found[1])}
    assert wrong == {}


@pytest.mark.parametrize("name", FORMATS)
def test_a_healthy_file_passes_without_a_word(each_command, name):
    outcomes = each_command(written(name, FORMATS[name](X)))
    assert outcomes == dict.fromkeys(outcomes, (0, set()))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file(each_command, tmp_path, name, damage):
    spoil, rule = DAMAGE[damage]
    assert_all_fail(each_command(written(name, spoil(FORMATS[name](X)))), rule)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["plain.npz", "deflated.npz"])
def test_a_flipped_bit_in_an_archive(each_command, tmp_path, name):
    assert_all_fail(each_command(written(name, flipped(FORMATS[name](X), 60_001))), "checksum-mismatch")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite(each_command, name, value):
    assert_all_fail(each_command(written(name, FORMATS[name](planted(X, (30, 7), value)))))


def test_trailing_bytes(each_command):
    assert_all_fail(each_command(written("x.safetensors", pack({NAME: X}) + b"more")), "trailing-bytes")


def test_a_missing_shard(each_command):
    def write(folder):
        save_shards(folder, [{NAME: X}, {"other": X}])[1].unlink()
        return folder

    outcomes = each_command(write)
    assert outcomes.pop("show") == (0, set())  # the tensor that it shows is whole, and its tree says what is not
    assert_all_fail(outcomes, "missing-shard")


MATRIX, TABLE = weights((300, 200)), weights((400, 64))
HOLED = planted(MATRIX.ravel(), np.s_[950:30050], 0).reshape(MATRIX.shape)


@pytest.mark.parametrize("place", ["", "unet/"])
@pytest.mark.parametrize(
    ("tensors", "rule"),
    [
        ({"fc.scales": np.uint8([127, 255]), "fc.blocks": weights(32, "U8")}, "bad-scale"),
        ({"lm_head.weight": planted(TABLE, np.s_[5:9], 0)}, "dead-rows"),
        ({"fc.weight": MATRIX[:0], "other": MATRIX}, "empty-tensor"),
        ({"fc.lora_B.weight": 0 * MATRIX, "fc.lora_A.weight": MATRIX.T}, "noop-adapter"),
        ({"fc.weight": HOLED}, "zero-hole"),
        ({"attn.bias": planted(MATRIX, (1, 2), -math.inf)}, "inf"),
    ],
)
def test_show_finds_in_a_tensor_what_scan_does(tmp_path, tensors, rule, place):
    save(tmp_path / f"{place}model.safetensors", tensors)
    if place:
        save(tmp_path / "vae/model.safetensors", {"w": MATRIX})
    name, scanned = next(iter(tensors)), run("scan", tmp_path, "--format", "json")
    (expected,) = strict_json(scanned.stdout)["findings"]
    del expected["checkpoint"]
    assert expected["rule"] == rule
    shown = run_json("show", tmp_path, place + name, status=scanned.returncode)
    assert shown["findings"] == [expected | {"tensor": place + name}]
