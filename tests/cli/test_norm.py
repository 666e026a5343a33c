import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import tensorcheck
from tests.files import assert_refused, on_a_full_disk, run, run_json, run_process, save, save_shards, weights

TENSORS = {"layers.10": np.array([[3, 4], [0, 0]], np.float32), "layers.2": np.array([[12, 0]], np.float32)}


def norms(report):
    return {tensor["name"]: tensor["norm"] for tensor in report["tensors"]}


def test_the_text_begins_with_the_total_and_lists_layers_in_order(path):
    done = run("norm", save(path, TENSORS))
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["PASS", "2", "tensors", "6", "values", "total", "L2", "norm", "13"],
        ["tensor", "dtype", "shape", "norm"],
        ["layers.2", "F32", "[1,", "2]", "12"],
        ["layers.10", "F32", "[2,", "2]", "5"],
        ["total", "13"],
    ]
    assert (done.returncode, run("norm", "-q", path).stdout) == (0, "")


@pytest.mark.parametrize(
    ("options", "expected", "total"),
    [
        ("", [5, 12], 13),
        ("--squared", [25, 144], 169),
        ("-p 0", [2, 1], 3),
        ("-p INF", [4, 12], 12),
        ("-p -inf", [0, 0], 0),
        ("--axis -1", [[5, 0], [12]], 13),
        ("--axis 0 --keepdim", [[[3, 4]], [[12, 0]]], 13),
        ("--keepdim", [[[5]], [[12]]], 13),
        ("--exclude *.2", [5], 5),
    ],
)
def test_options_on_shards(tmp_path, device, options, expected, total):
    save_shards(tmp_path, [{name: x} for name, x in TENSORS.items()])
    report = run_json("norm", tmp_path, "--device", device, *options.split())
    assert (report["schema"], report["verdict"], report["total"]) == (1, "pass", total)
    assert list(norms(report).values()) == expected


def test_many_norms_are_nested_lists_in_json_and_tensors_in_a_file(path, tmp_path):
    shapes = (700, 2), (3, 300, 2), (300, 3, 2), (2, 300, 2, 2), (300, 0, 2), (2,)
    tensors, out = {f"é{shape}": weights(shape) for shape in shapes}, tmp_path / "norms.st"
    for _ in range(2):  # it replaces its own file
        report = run_json("norm", save(path, tensors), "--axis", "-1", "--write", out)
    saved = load_file(out)
    assert saved.keys() == tensors.keys()
    for name, x in tensors.items():
        np.testing.assert_allclose(saved[name], np.linalg.norm(x.astype(float), axis=-1), rtol=1e-12, strict=True)
        assert norms(report)[name] == saved[name].tolist()
    assert float(safe_open(out, "np").metadata()["total"]) == report["total"]


@pytest.mark.parametrize(("value", "spelled"), [(np.nan, "NaN"), (-np.inf, "Infinity")])
def test_a_norm_that_is_not_finite_fails(path, value, spelled):
    save(path, TENSORS | {"bad\x1b[2J": np.array([1, value], np.float32)})
    report = run_json("norm", path, status=1)
    assert norms(report)["bad\x1b[2J"] == report["total"] == spelled
    assert [(finding["rule"], finding["tensor"]) for finding in report["findings"]] == [
        ("non-finite-norm", "bad\x1b[2J")
    ]
    assert "\x1b" not in run("norm", path).stdout


def test_a_norm_that_can_hide_an_inf_says_so(path):
    done = run("norm", save(path, {"x": np.float32([1, np.inf])}), "-p", "-inf")
    assert (done.returncode, "not checked: whether the values are finite" in done.stdout) == (0, True)


def test_a_total_of_part_of_a_checkpoint_fails_and_is_not_saved(tmp_path):
    save_shards(tmp_path / "model", [{name: x} for name, x in TENSORS.items()])[1].unlink()
    done = run("norm", tmp_path / "model", "--write", tmp_path / "norms.safetensors")
    assert done.returncode == 1
    assert "5, of only what could be read" in done.stdout
    assert "missing-shard" in done.stdout
    assert "was not written" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--axis 2", ["--axis 2", "layers.10", "[2, 2]"]),
        ("-p nan", ["-p", "NaN"]),
        ("-p fro", ["-p"]),
        ("-p 1 --squared", ["--squared"]),
        ("--include nothing", ["matches no tensor"]),
        ("absent.safetensors", ["absent.safetensors"]),
        ("other.safetensors", ["layers.10", "twice"]),
        ("--write model.safetensors", ["input"]),
        ("--write other.safetensors", ["checkpoint"]),
        ("--write no/folder", ["cannot write no/folder"]),
        ("--write model.safetensors.index.json", ["use -o"]),
        pytest.param("--write /dev/stdout", ["standard output"], marks=pytest.mark.unix),
        ("-o norms.st", ["same file"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(path, tmp_path, options, words):
    before = {file: file.read_bytes() for file in (save(path, TENSORS), save(tmp_path / "other.safetensors", TENSORS))}
    runner = run_process if "/dev/stdout" in options else run
    assert_refused(runner("norm", "--write", "norms.st", path, *options.split(), cwd=tmp_path), *words)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.unix
@pytest.mark.parametrize("rows", [20_000, 1_100_000], ids=["the output", "the spool"])
def test_a_full_disk_leaves_no_file(path, tmp_path, rows):
    save(path, {"x": weights((rows, 1))})
    assert_refused(
        run_process("norm", path, "--axis", 1, "--write", tmp_path / "n", preexec_fn=on_a_full_disk), "too large"
    )
    assert list(tmp_path.iterdir()) == [path]


def test_arrays_of_one_name_each_keep_their_norm(tmp_path):
    paths = [tmp_path / rank / "grad.npy" for rank in "01"]
    for path, x in zip(paths, TENSORS.values(), strict=True):
        path.parent.mkdir()
        np.save(path, x)
    expected = {f"{paths[0]}:grad": 5, f"{paths[1]}:grad": 12}
    assert tensorcheck.norm(paths).norms == expected
    assert run("norm", *paths, "--write", tmp_path / "norms.safetensors").returncode == 0
    assert load_file(tmp_path / "norms.safetensors") == expected


@pytest.mark.parametrize("name", ["__metadata__", "\udcff"], ids=["reserved", "not Unicode"])
def test_a_name_that_safetensors_cannot_hold_is_refused(tmp_path, name):
    given, out = tmp_path / "grads.pt", tmp_path / "out.safetensors"
    torch = pytest.importorskip("torch")
    torch.save({name: torch.ones(3), "x": torch.ones(3)}, given)
    assert_refused(run("norm", given, "--write", out), "cannot hold a tensor named")
    assert_refused(run("unscale", given, out, "--scale", 2), "cannot hold a tensor named")
    assert not out.exists()
