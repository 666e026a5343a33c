"""`.npy` and `.npz` as NumPy writes them, with `numpy.load` as the oracle."""

import io
import itertools
import os
import random
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorcheck
from tensorcheck.formats import limits
from tests.files import NUMPY, READ, alarms, assert_refused, gaps, planted, run, run_json, save, weights
from tests.oracle import assert_statistics
from tests.saves import flip

DTYPES = [name for name, kind in READ.items() if kind.__module__ == "numpy"]
SAVERS = {"npy": lambda path, w: np.save(path, w), "npz": np.savez, "deflated.npz": np.savez_compressed}
LAYOUTS = {
    "C": np.asarray,
    "Fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "both": lambda x: np.asfortranarray(x).astype(x.dtype.newbyteorder(">")),
}
X = weights((30, 20, 7))


@pytest.fixture
def stored(tmp_path):
    def path_of(x, saver="npy", layout="C", stem="w"):
        SAVERS[saver](path := tmp_path / f"{stem}.{saver}", w=LAYOUTS[layout](x))
        return path

    return path_of


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_statistics_of_each_dtype_in_each_layout(stored, device, dtype):
    x = weights((30, 20, 7), dtype)
    for saver in SAVERS:
        for layout in LAYOUTS:
            (found,) = tensorcheck.scan(stored(x, saver, layout), device=device).files[0].tensors
            assert (found.name, found.dtype) == ("w", dtype)
            assert_statistics(found, x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 5), (5, 1, 1, 3), (1,) * getattr(np, "MAXDIMS", 64)])
def test_odd_shapes(tmp_path, shape):
    np.savez(tmp_path / "a.npz", w=np.array(weights(shape), ">f4", order="F"), other=X)
    assert_statistics(tensorcheck.scan(tmp_path).files[0].tensors[0], weights(shape))
    assert run_json("diff", tmp_path / "a.npz", save(tmp_path / "b", {"w": weights(shape), "other": X}))["rel_l2"] == 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Several tasks and slabs of values, whose first NaN in row-major order is not the first in Fortran's."""
    x = planted(planted(weights((3, 1700, 900)).round(1), (0, 1600, 800), np.nan), (2, 5, 1), np.nan)
    x[1, 3, 899], x[2, 0, 0] = 1e7, -1e7
    return x, save(tmp_path_factory.mktemp("large") / "w.safetensors", {"w": x})


@pytest.mark.parametrize(("saver", "layout"), [("npy", "both"), ("npz", "C"), ("deflated.npz", "Fortran")])
def test_every_command_gives_what_it_does_for_safetensors(stored, large, tmp_path, device, saver, layout):
    x, twin = large
    path = stored(x, saver, layout)

    def reports(*arguments, status=1):
        return (
            run_json(arguments[0], file, *arguments[1:], "--device", device, status=status) for file in (path, twin)
        )

    def places(report):
        return [(finding["rule"], finding["index"], finding["message"]) for finding in report["findings"]]

    ours, theirs = reports("scan", "--cast", "fp16")
    assert places(ours) == places(theirs)
    assert [index for rule, index, _ in places(ours) if rule in ("nan", "huge-value")] == [[0, 1600, 800], [1, 3, 899]]
    ours, theirs = reports("show", "w")
    assert (ours["histogram"], ours["map"]) == (theirs["histogram"], theirs["map"])
    ours, theirs = reports("norm", "--axis", 1)
    assert ours["tensors"][0]["norm"] == theirs["tensors"][0]["norm"]
    ours, theirs = reports("kl", twin, "--tensor", "w")
    assert (ours["total"], ours["total"]["rows"]) == (theirs["total"], 5100)
    ours, theirs = reports("diff", twin, status=0)
    assert ours["tensors"] == theirs["tensors"]
    run_json("unscale", path, out := tmp_path / "out.safetensors", "--scale", 4, "--device", device, status=1)
    np.testing.assert_array_equal(load_file(out)["w"], x / 4)


def test_the_npu_reads_them(stored):
    report = tensorcheck.scan(stored(planted(X, (1, 2, 3), np.inf), "npz", "both"), device="npu")
    assert (report.npu.register_set, report.findings[0].index) == (("w",), (1, 2, 3))


def test_dead_rows_in_fortran_order(stored):
    path = stored(planted(weights((400, 64)), np.s_[5:9], 0), "npy", "Fortran", "lm_head.weight")
    (finding,) = tensorcheck.scan(path).findings
    assert (finding.rule, finding.problem.endswith("ids 5-8")) == ("dead-rows", True)


def test_a_hole_is_a_run_of_the_files_bytes_in_fortran_order_too(stored):
    path = stored(weights((300, 200)), "npy", "Fortran")
    with path.open("r+b") as file:
        file.seek(128 + 4 * 950)
        file.write(bytes(100_000))
    (finding,) = tensorcheck.scan(path).findings
    assert (finding.rule, finding.index, np.load(path)[finding.index]) == ("zero-hole", (50, 3), 0)
    assert "bytes 3,928 to 103,927 of the file" in finding.problem
    pruned = planted(weights((300, 200)), np.s_[:, 20:150], 0)
    assert alarms(stored(pruned, "npy", "Fortran")) == []


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("target", ["out", "out.npy", "out.npz"])
def test_unscale_keeps_the_format_unless_the_name_calls_for_another(stored, tmp_path, saver, target):
    for _ in range(2):  # the second replaces the first
        assert run("unscale", stored(X, saver, "both"), tmp_path / target, "--scale", 2).returncode == 0
    is_archive = target == "out.npz" or (target == "out" and saver != "npy")
    result = np.load(tmp_path / target)
    np.testing.assert_array_equal(result["w"] if is_archive else result, X / 2)


def test_unscale_drops_nothing(tmp_path):
    np.savez(tmp_path / "two.npz", a=X, b=X)
    np.savez(tmp_path / "text.npz", a=X, note="hello")
    assert_refused(run("unscale", "two.npz", "out.npy", "--scale", 2, cwd=tmp_path), "as a .npy file")
    assert_refused(run("unscale", "text.npz", "out.npz", "--scale", 2, cwd=tmp_path), "note")
    save(tmp_path / "bf16", {"g": weights(4, "BF16")})
    assert_refused(run("unscale", "bf16", "out.npz", "--scale", 2, cwd=tmp_path), "BF16")
    assert sorted(os.listdir(tmp_path)) == ["bf16", "text.npz", "two.npz"]


def test_a_files_name_is_no_difference(stored, path, tmp_path):
    a, b = stored(X, stem="step-1"), stored(10 * X, stem="step-2")
    assert run_json("diff", a, b, status=1)["tensors"][0]["rel_l2"] == pytest.approx(9)
    assert tensorcheck.scan(a, like=b).passed
    assert alarms(stored(X[0], stem="cut"), like=b) == ["error unlike-reference"]
    (tmp_path / "cut.npy").unlink()
    assert [finding["rule"] for finding in run_json("timeline", tmp_path, status=1)["findings"]] == ["blow-up"]
    run_json("diff", a, save(path, {"fc.weight": X}))


def test_folders_of_arrays_pair_by_their_files(tmp_path):
    for side, factor in (("a", 1), ("b", 2)):
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "fc.weight.npy", X * factor)
        np.save(tmp_path / side / "fc.bias.npy", X[0, 0])
    report = run_json("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert [(pair["name"], pair["changed"]) for pair in report["tensors"]] == [("fc.weight", X.size), ("fc.bias", 0)]
    assert tensorcheck.scan(tmp_path / "b", like=tmp_path / "a").passed
    assert len(run_json("norm", tmp_path)["tensors"]) == 4
    (tmp_path / "b/fc.bias.npy").unlink()
    assert alarms(tmp_path / "b", like=tmp_path / "a") == ["error unlike-reference"]


def test_links_of_other_names_to_one_file(stored, tmp_path):
    os.link(stored(planted(X, (1, 2, 3), np.nan), stem="a"), tmp_path / "b.npy")
    assert [finding.tensor for finding in tensorcheck.scan(tmp_path).findings] == ["a", "b"]


def test_a_file_is_known_by_its_bytes(stored, tmp_path):
    for saver in SAVERS:
        assert tensorcheck.scan(stored(X, saver).replace(tmp_path / "blob")).passed
        assert alarms(stored(X, saver).replace(tmp_path / "x.safetensors")) == ["error not-safetensors"]
    assert tensorcheck.scan(stored(X, "npz").rename(tmp_path / "W.NPY")).passed
    assert tensorcheck.scan(save(tmp_path / "w.npz", {"w": X})).passed


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_arrays_that_were_appended_in_each_version(tmp_path, version):
    with (path := tmp_path / "w.npy").open("wb") as file:
        for x in (X, planted(X, (1, 2, 3), np.nan)):
            np.lib.format.write_array(file, x, version)
        file.write(b"rest")
    found = [(f.rule, f.severity, f.tensor) for f in tensorcheck.scan(path).findings]
    assert found == [("trailing-bytes", "warning", None), ("nan", "error", "w.1")]


@pytest.mark.parametrize(
    ("x", "verdict"),
    [
        (np.array([{"a": 1}]), "pass"),
        (np.array("text"), "pass"),
        pytest.param(X.astype(np.clongdouble), "incomplete", marks=pytest.mark.long_double),
        (X.astype(NUMPY["BF16"]), "incomplete"),
        (np.zeros(3, "f4,i2"), "incomplete"),
    ],
)
def test_what_cannot_be_read_is_named_and_unread_numbers_are_no_pass(stored, tmp_path, x, verdict):
    (reason,) = gaps(tensorcheck.scan([stored(X, stem="good"), stored(x)]))
    assert reason.startswith("w: its values are")
    assert_refused(run("diff", stored(x), stored(x)), "its values are")
    np.savez(mixed := tmp_path / "mixed.npz", w=x, good=X)
    report = tensorcheck.scan(mixed)
    assert (report.verdict, [gap.reason for gap in report.not_checked]) == (verdict, [reason])
    for command in (("diff", mixed, mixed), ("kl", mixed, mixed, "--max-mean", 1), ("norm", mixed)):
        assert run(*command).returncode == (0 if verdict == "pass" else 2)


@pytest.mark.parametrize("repeats", [1, 9999])
def test_damage_that_touches_no_tensor(tmp_path, repeats):
    np.savez(path := tmp_path / "a.npz", a=X, note="some text" * repeats, b=X)
    whole = path.read_bytes()
    text, comment_length = whole.index("text".encode("utf-32-le")), whole.index(b"PK\1\2") + 33
    for place, rule in ((text, "checksum-mismatch"), (comment_length, "bad-header")):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert alarms(path) == [f"error {rule}"]


def test_data_beside_a_model_is_read_and_is_not_held_to_the_rules_for_weights(path, tmp_path):
    save(path, {"w": X})
    np.save(tmp_path / "stats.npy", np.full((9, 9), 1e31))
    (policy := tmp_path / "policy.toml").write_text("required = ['w']\ndtypes = ['F32']\ncast = 'fp16'")
    assert alarms(tmp_path, config=policy) == []
    np.save(tmp_path / "stats.npy", np.float32([np.nan]))
    assert alarms(tmp_path, config=policy) == ["error nan"]


@pytest.mark.parametrize("array", ["predictions.npy", "predictions.npz", "optimizer.npz"])
@pytest.mark.parametrize("other", ["trainer_state.json", "optimizer.pt", "../checkpoint-1/model.safetensors"])
def test_arrays_do_not_stand_in_for_lost_weights(tmp_path, array, other):
    (folder := tmp_path / "checkpoint-2").mkdir()
    SAVERS[array[-3:]](folder / array, w=X)
    save(folder / other, {"w": X})
    if other.endswith(".json"):
        (folder / other).write_text("{}")
    assert alarms(tmp_path) == ["error missing-weights"]
    assert run_json("timeline", tmp_path, status=1)["first_bad"] == str(folder)


def test_a_config_with_only_data_beside_it_is_no_pass(stored, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    stored(X, stem="stats")
    assert "no weights" in gaps(tensorcheck.scan(tmp_path))[0]


def test_beside_safetensors_scan_checks_them_and_the_others_leave_them_out(stored, path, tmp_path):
    save(path, {"w": X})
    extra = stored(planted(X, (1, 2, 3), np.nan), "npz", stem="model")
    np.save(tmp_path / "labels.npy", np.array([{}]))
    report = tensorcheck.scan(tmp_path, like=tmp_path)
    assert (report.verdict, [f.path for f in report.findings]) == ("fail", [str(extra)])
    assert report.checkpoints[0].path == str(tmp_path)
    for arguments in (("norm", tmp_path), ("diff", tmp_path, path), ("show", tmp_path, "w")):
        assert run_json(*arguments)["findings"] == []
    assert str(extra) in [gap["path"] for gap in run_json("norm", tmp_path)["not_checked"]]
    assert len(tensorcheck.scan([tmp_path, extra]).findings) == 1


def test_data_is_not_a_saves_weights(tmp_path):
    for step in (1, 2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text("{}")
        np.save(folder / "losses.npy", X)
    save(tmp_path / "checkpoint-1/model.safetensors", {"w": X})
    np.save(tmp_path / "predictions_900.npy", X)
    assert alarms(tmp_path) == ["error missing-weights"]
    report = run_json("timeline", tmp_path, status=1)
    assert [(step["step"], step["verdict"]) for step in report["checkpoints"]] == [(1, "pass"), (2, "fail")]
    (tmp_path / "checkpoint-2/tf_model.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    assert tensorcheck.scan(tmp_path).verdict == "incomplete"


def test_timeline_reads_a_saves_training_state(tmp_path):
    for step, value in ((1, 0), (2, np.nan)):
        folder = save(tmp_path / f"checkpoint-{step}/model.safetensors", {"w": X}).parent
        np.savez(folder / "optimizer.npz", m=planted(X, (0, 0, 0), value))
    assert run_json("timeline", tmp_path, status=1)["last_good"] == str(tmp_path / "checkpoint-1")


def test_installed_packages_are_not_searched(path, tmp_path):
    save(path, {"w": X})
    (code := tmp_path / "venv/site-packages/scipy").mkdir(parents=True)
    np.save(code / "special.npy", np.float32([np.nan]))
    assert (alarms(tmp_path), alarms([tmp_path, code / "special.npy"])) == ([], ["error nan"])


def test_a_checksum_that_fails_is_never_cached(stored, tmp_path):
    path, cache = stored(X, "npz"), tmp_path / "cache"
    assert [tensorcheck.scan(path, cache=cache).files[0].cached for _ in range(2)] == [False, True]
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    os.link(path, tmp_path / "twin.npz")
    for _ in range(2):
        findings = tensorcheck.scan([path, tmp_path / "twin.npz"], cache=cache).findings
        assert [(f.rule, os.path.basename(f.path)) for f in findings if f.rule == "checksum-mismatch"] == [
            ("checksum-mismatch", name) for name in ("w.npz", "twin.npz")
        ]


def loaded_by_numpy(data):
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = np.load(io.BytesIO(data))
            return dict(loaded) if hasattr(loaded, "files") else {"w": loaded}
    except Exception:
        return None


@pytest.mark.parametrize("saver", SAVERS)
def test_what_passes_after_random_damage_is_what_numpy_loads(stored, saver):
    path, chance, verdicts = stored(X[:2, :9], saver, "Fortran"), random.Random(0), set()
    whole = path.read_bytes()
    for _ in range(700):
        data, place = bytearray(whole), chance.randrange(len(whole))
        match chance.randrange(4):
            case 0:
                del data[place : place + chance.choice([1, 9, 9999])]
            case 1:
                data[place : place + 4] = chance.choice([bytes(4), b"\xff" * 4, chance.randbytes(4)])
            case _:
                data[place] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        report, arrays = tensorcheck.scan(path, ignore=["nan", "inf", "huge-value"]), loaded_by_numpy(data)
        verdicts.add(report.verdict)
        if report.passed:
            assert arrays, bytes(data)
            assert len(report.files[0].tensors) == 1
            for found in report.files[0].tensors:
                assert_statistics(found, arrays[found.name].astype(NUMPY[found.dtype]))
    assert verdicts >= {"pass", "fail"}


@pytest.mark.parametrize("saver", [np.savez, np.savez_compressed])
def test_no_flipped_bit_in_a_directory_loses_an_array_in_silence(tmp_path, saver):
    saver(path := tmp_path / "a.npz", a=X[0, 0], **{"b" * 14: X[0, 1]}, c=X[0, 2])  # b's record takes 64 bytes
    whole = path.read_bytes()
    start = whole.index(b"PK\1\2")
    for place, bit in itertools.product(range(start, start + 46), range(8)):
        path.write_bytes(whole)
        flip(path, place, 1 << bit)
        if tensorcheck.scan(path).passed:
            assert len(loaded_by_numpy(path.read_bytes()) or ()) == 3, (place, bit)


def test_an_appended_array_whose_start_is_damaged_or_shifted(tmp_path):
    np.save(path := tmp_path / "w.npy", X)
    one = path.read_bytes()
    for data in one + b"?" + one[1:], one[:-3] + one, one + b"?" + one:
        path.write_bytes(data)
        assert alarms(path, header_only=True) == ["error bad-header"]


@pytest.mark.parametrize(
    ("version", "old", "new"),
    [
        (3, b"}  ", b"}#\xff"),
        (3, b"7, 7), } ", b"7L, 7), }"),
        (1, b"7, 7), }" + b" " * 24, b"%d, %d), }" % (2**40, 2**40)),
    ],
)
def test_headers_that_numpy_parses_in_part_and_refuses(tmp_path, version, old, new):
    with (path := tmp_path / "w.npy").open("wb") as file:
        np.lib.format.write_array(file, np.zeros((0, 7, 7)), (version, 0))
    path.write_bytes(path.read_bytes().replace(old, new))
    assert (loaded_by_numpy(path.read_bytes()), alarms(path)) == (None, ["error bad-header"])


@pytest.mark.parametrize("name", ["twice.npy", "weights.bin"])
def test_values_in_an_archive_that_are_not_read_make_a_scan_incomplete(tmp_path, name):
    np.save(array := tmp_path / "w.npy", X)
    with zipfile.ZipFile(path := tmp_path / "model.npz", "w") as archive:
        archive.write(array, "w.npy")
        archive.writestr(name, array.read_bytes() * 2 if name == "twice.npy" else X.tobytes())
    assert tensorcheck.scan(path).verdict == "incomplete"


def test_archives_that_other_tools_made(tmp_path):
    np.save(array := tmp_path / "w.npy", X)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("layers")
        archive.writestr("README", "hello")
        archive.write(array, "layers/w.npy")
    report = tensorcheck.scan(path)
    assert ([t.name for t in report.files[0].tensors], report.passed) == (["layers/w"], True)
    assert [gap.reason for gap in report.not_checked] == ["README: it is not an array"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        archive.write(array, "w.npy")
    assert "another method" in gaps(tensorcheck.scan(path))[0]
    with zipfile.ZipFile(path, "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        [archive.write(array, "w.npy") for _ in range(2)]
    assert alarms(path) == ["error bad-header"]
    np.savez(path)
    assert alarms(path) == ["error no-tensors"]


def test_past_a_limit_an_archive_is_refused(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", **{f"{i:099}": X[0, 0] for i in range(1000)})
    for name, limit in (("MAX_ARRAYS", 999), ("MAX_DIRECTORY_BYTES", 100_000)):
        with monkeypatch.context() as patch:
            patch.setattr(limits, name, limit)
            assert f"limit of {limit:,}" in gaps(tensorcheck.scan(path))[0]


def test_memory_does_not_grow_with_a_deflated_array_in_fortran_order(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", w=np.ones((8000, 5000), np.float32, order="F"))  # 160 MB
    commands = [("diff", path, path, "--threads", 2), ("scan", path, "--ignore", "constant-matrix", "--threads", 2)]
    np.savez(small := tmp_path / "small.npz", w=X)
    for command in commands:
        run_json(*(small if word is path else word for word in command))  # compiles
    tracemalloc.start()
    try:
        for command in commands:
            run_json(*command)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kept", [2, 4])
def test_a_second_array_of_which_only_the_first_bytes_are_left_fails(tmp_path, kept):
    np.save(path := tmp_path / "x.npy", weights((8, 8)))
    first = path.read_bytes()
    path.write_bytes(first + first[:kept] + b"\x07" * (len(first) - kept))
    assert [finding.rule for finding in tensorcheck.scan(path).findings] == ["bad-header"]
