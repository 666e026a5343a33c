import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.files import NUMPY, assert_refused, planted, run, run_json, save, save_shards, weights


def test_the_tree_folds_equal_layers_only(path):
    layers = {f"h.{i}.{name}": weights(8 if i == 2 else 4) for i in range(11) for name in ("fc.bias", "norm")}
    save_file(layers, path, {"format": "pt", "note": "\x1b[2J"})
    lines = [" ".join(line.split()) for line in run("show", path).stdout.splitlines()]
    assert lines[3:10] == [
        "h 96 384 B",
        "[0-1, 3-10] x 10 80 320 B",
        "fc.bias F32 [4] 40 160 B",
        "norm F32 [4] 40 160 B",
        "2 16 64 B",
        "fc.bias F32 [8] 8 32 B",
        "norm F32 [8] 8 32 B",
    ]
    assert {"format pt", "note \\x1b[2J", "not checked: the values: only headers were read"} <= set(lines)
    assert run("show", path, "--all").stdout.count("fc.bias") == 11


def test_the_tree_of_shards_reads_no_values_and_tells_of_damage(tmp_path):
    shards = save_shards(tmp_path, [{"x": np.float32([math.nan])}, {"y": weights((2, 3))}])
    files = run_json("show", tmp_path)["files"]
    assert [(t["name"], t["shape"]) for file in files for t in file["tensors"]] == [("x", [1]), ("y", [2, 3])]
    shards[1].unlink()
    assert run_json("show", tmp_path, status=1)["findings"][0]["rule"] == "missing-shard"


@pytest.mark.parametrize(("dtype", "shape"), [("F32", (1100, 1000)), ("BF16", (401, 501)), ("F8_E4M3", (402, 501))])
def test_the_histogram_matches_numpy(path, device, dtype, shape):
    x = weights(shape, dtype)
    x[7, 3:100] = x[0, 0]
    report = run_json("show", save(path, {"model.fc.weight": x}), "fc.weight", "--device", device)
    counts, edges = np.histogram(x.astype(np.float64), 20)
    assert report["histogram"] == {"edges": pytest.approx(edges), "counts": counts.tolist()}
    assert (report["tensor"]["max"], report["map"]) == (float(x.max()), None)


@pytest.mark.parametrize(
    ("x", "counts"),
    [
        (np.int8([-1, 0, 0, 2]), [1, 2, 0, 1]),
        (np.float32([5, 5]), [2]),
        (np.float64([-5e-324, 5e-324]), [1, *[0] * 18, 1]),
        (np.array([0, 2**64 - 1], np.uint64), [1, *[0] * 18, 1]),
        (np.float32([]), None),
    ],
)
def test_odd_ranges(path, x, counts):
    histogram = run_json("show", save(path, {"x": x, "y": weights(1)}), "x")["histogram"]
    assert (histogram and histogram["counts"]) == counts


def test_the_map_places_each_kind_of_bad_value(path, device):
    x = planted(planted(weights((1600, 640)), (1599, 639), math.nan), (100, 10), -math.inf)
    x[800:900], x[250, 325] = 0, 1e30
    report = run_json("show", save(path, {"w": x}), "w", "--device", device, status=1)
    cells = np.full((16, 64), ".")
    cells[15, 63], cells[1, 1], cells[8], cells[2, 32] = "NI0H"
    assert report["map"] == {"lines": ["".join(line) for line in cells], "height": 100, "width": 10}
    assert "A cell is 100 rows by 10 columns" in run("show", path, "w").stdout


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3", "F8_E4M3FNUZ"])
def test_the_map_sees_one_value_of_either_sign_among_zeros(path, dtype):
    x = np.full(6_400_000, -0.0, NUMPY[dtype])  # a cell is cut by the end of a tile
    x[[0, 2_099_999, 4_199_999, 6_399_999]] = 1, -1, 1, math.nan
    (line,) = run_json("show", save(path, {"w": x}), "w", status=1)["map"]["lines"]
    assert line.replace("*", "0") == f".{'0' * 19}.{'0' * 20}.{'0' * 21}N"


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 1_100_000)])  # the second is read in strips of columns
def test_each_bad_index_is_listed_up_to_a_limit(path, shape):
    x = weights(shape)
    x[np.random.default_rng(0).random(shape) < 0.2] = math.nan
    x.flat[:3] = 1, -math.inf, 1e30
    indices = np.argwhere(~(np.abs(x) < 1e30)).tolist()
    report = run_json("show", save(path, {"w": x}), "w", status=1)
    assert (report["bad_count"], [bad["index"] for bad in report["bad"]]) == (len(indices), indices[:10_000])
    assert [bad["kind"] for bad in report["bad"][:3]] == ["Inf", "too large", "NaN"]
    assert f"and {len(indices) - 10:,} more; --all lists" in run("show", path, "w").stdout
    assert f"NaN at {indices[:10_000][-1]}" in run("show", path, "w", "--all").stdout


def test_a_healthy_mask_has_no_bad_values(path):
    report = run_json("show", save(path, {"mask": np.float32([0, -math.inf, -math.inf])}), "mask")
    assert (report["bad_count"], report["bad"]) == (0, [])


def test_names_that_fit_no_tensor_or_several(path):
    save(path, {"a.weight": weights(2), "b.weight": weights(2)})
    assert_refused(run("show", path, "a.wieght"), "did you mean 'a.weight'")
    assert_refused(run("show", path, "weight"), "a.weight, b.weight")
    assert_refused(run("show", "absent", "weight"), "no such file")
