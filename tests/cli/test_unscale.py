import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.files import (
    COMMAND,
    assert_refused,
    on_a_full_disk,
    pack,
    planted,
    run,
    run_json,
    run_process,
    save,
    save_shards,
    save_sparse,
    weights,
)
from tests.ops.oracle import FLOATS


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def test_floats_are_divided_and_integers_are_copied(path, out, device):
    floats = {dtype: weights((3, 5), dtype) for dtype in FLOATS} | {"large": weights(2_500_001), "no": weights(0)}
    tensors = {"mask": weights(3, "BOOL"), **floats, "step": weights((), "I64")}
    report = run_json("unscale", save(path, tensors, misalign=3), out, "--scale", 8, "--device", device)
    divided = {name: (x.astype(float) / 8).astype(x.dtype) for name, x in floats.items()}
    assert out.read_bytes() == pack(tensors | divided, misalign=3)
    assert (report["found_inf"], report["unscaled"], report["copied"], report["written"]) == (False, 6, 2, str(out))


@pytest.mark.unix
def test_metadata_is_kept_and_the_umask_holds(path, out):
    save_file({"g": np.array([65504], np.float16)}, path, {"step": "7"})
    done = run_process("unscale", path, out, "--scale", "65536", umask=0o027)
    assert (done.returncode, done.stdout) == (0, f"PASS  {out}   1 tensor divided by 65536\n")
    assert (load_file(out)["g"], safe_open(out, "np").metadata()) == (65504 / 65536, {"step": "7"})
    assert out.stat().st_mode & 0o777 == 0o640


def test_tensors_that_overflowed_are_named_and_all_are_written(path, out, device):
    late = planted(planted(weights((3, 1_000_000)), (2, 5), np.nan), (1, 999_999), 3e38)
    save(path, {"fine": weights(9), "late": late, "half": np.array(40_000, np.float16)})
    report = run_json("unscale", path, out, "--scale", 0.5, "--device", device, status=1)
    assert (report["verdict"], report["found_inf"], report["overflowed"]) == ("fail", True, ["late", "half"])
    assert [finding["message"].partition(". ")[0] for finding in report["findings"]] == [
        "1 NaN or Inf in the input and 1 too large for F32 once divided, the first at [1, 999999]",
        "1 too large for F16 once divided",
    ]
    np.testing.assert_array_equal(load_file(out)["fine"], 2 * weights(9))


@pytest.mark.parametrize("source", ["in", "in/model.safetensors.index.json"])
def test_shards_go_to_a_new_folder(tmp_path, source):
    paths = save_shards(tmp_path / "in", [{"a": weights(4)}, {"b": weights(5)}])
    assert run_process("unscale", source, "out", "--scale", 2, cwd=tmp_path, umask=0o022).returncode == 0
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "in"))
    assert sys.platform == "win32" or (tmp_path / "out").stat().st_mode & 0o777 == 0o755
    np.testing.assert_array_equal(load_file(tmp_path / "out" / paths[1].name)["b"], weights(5) / 2)
    assert_refused(run("unscale", source, "out", "--scale", 2, cwd=tmp_path), "not an empty folder")


def test_one_shard_never_replaces_the_rest_of_its_checkpoint(tmp_path):
    first, second = save_shards(tmp_path, [{"a": weights(4)}, {"b": weights(5)}])
    for target in (second, tmp_path / "model.safetensors.index.json"):
        assert_refused(run("unscale", first, target, "--scale", 2), "sharded checkpoint")


@pytest.mark.parametrize("content", [b'{"model_type": "gpt2"}', b"PK\x03\x04" + bytes(99), b"\x93NUMPY\x01\x00"])
@pytest.mark.parametrize("name", ["config.json", "out.safetensors"])
def test_only_an_earlier_result_or_an_empty_file_is_replaced(path, tmp_path, name, content):
    (target := tmp_path / name).write_bytes(content)
    assert_refused(run("unscale", save(path, {"g": weights(4)}), target, "--scale", 2), "not a safetensors file")
    assert target.read_bytes() == content
    target.write_bytes(b"")
    for scale in (2, 4):
        assert run("unscale", path, target, "--scale", scale).returncode == 0
        np.testing.assert_array_equal(load_file(target)["g"], weights(4) / scale)


def test_gradients_that_mostly_flush_to_zero_give_a_warning(path, out, device):
    small = planted(planted(np.full(3_000_000, 1e-3, np.float16), np.s_[:10], 0), np.s_[-7:], 9)
    half, sparse = np.float16([1e-3, 1]), planted(np.zeros(100, np.float16), 5, 1)
    save(path, {"small": small, "half": half, "sparse": sparse, "wide": small.astype(np.float32)})
    (finding,) = run_json("unscale", path, out, "--scale", 65536, "--device", device)["findings"]
    assert (finding["rule"], finding["severity"], finding["tensor"]) == ("underflow", "warning", "small")
    assert finding["message"].startswith("2,999,983 of the 2,999,990 values")


@pytest.mark.unix
def test_an_empty_folder_keeps_its_mode(tmp_path):
    save_shards(tmp_path / "in", [{"a": weights(4)}])
    (private := tmp_path / "private").mkdir(0o700)
    assert_refused(run("unscale", "../in", ".", "--scale", 2, cwd=private), "working directory")
    assert run("unscale", tmp_path / "in", private, "--scale", 2).returncode == 0
    assert (private.stat().st_mode & 0o777, len(os.listdir(private))) == (0o700, 2)


@pytest.mark.unix
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_signal_leaves_no_part(path, out, tmp_path, name):
    number = signal.Signals[name]
    command = [*COMMAND, "unscale", save_sparse(path, "F32", 1 << 31), out, "--scale", "2"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        while process.poll() is None and not any(part.stat().st_size for part in tmp_path.glob(".*.part")):
            time.sleep(0.01)
        process.send_signal(number)
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [path])


def test_a_damaged_input_gives_no_output(path, out):
    path.write_bytes(pack({"a": weights(4), "b": weights(4)})[:-1])
    report = run_json("unscale", path, out, "--scale", 2, status=1)
    assert (report["written"], report["findings"][0]["rule"], out.exists()) == (None, "truncated", False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((f"model.safetensors out --scale {scale}", ["--scale"]) for scale in ("0", "-2", "nan", "inf", "big")),
        ("model.safetensors out", ["--scale"]),
        ("model.safetensors ./model.safetensors --scale 2", ["over the input"]),
        ("model.safetensors hard --scale 2", ["over the input"]),
        ("model.safetensors soft --scale 2", ["over the input"]),
        ("model.safetensors no/out --scale 2", ["cannot write no/out"]),
        ("model.safetensors out --scale 2 -o out", ["same file"]),
        pytest.param("model.safetensors /dev/stdout --scale 2", ["standard output"], marks=pytest.mark.unix),
        (". out --scale 2", ["inside the input"]),
        ("absent out --scale 2", ["absent"]),
        ("fp8 out --scale 2", ["quantised", "F8_E4M3"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(path, tmp_path, arguments, words):
    os.link(save(path, {"x": weights(4)}), tmp_path / "hard")
    if "soft" in arguments:
        os.symlink(path, tmp_path / "soft")
    save(tmp_path / "fp8", {"quantised": weights(4, "F8_E4M3")})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    runner = run_process if "/dev/stdout" in arguments else run
    assert_refused(runner("unscale", *arguments.split(), cwd=tmp_path), *words)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.unix
def test_a_full_disk_leaves_things_as_they_were(tmp_path, out):
    paths = save_shards(tmp_path / "in", [{"a": weights(4)}, {"b": weights(100_000)}])
    out.write_bytes(old := pack({"old": weights(1)}))
    for source, target in ((paths[1], out), (tmp_path / "in", tmp_path / "new")):
        assert_refused(
            run_process("unscale", source, target, "--scale", 2, preexec_fn=on_a_full_disk), f"write {target}"
        )
    assert (sorted(os.listdir(tmp_path)), out.read_bytes()) == (["in", out.name], old)
