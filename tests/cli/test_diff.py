import math
from fractions import Fraction

import numpy as np
import pytest

from tests.files import NUMPY, assert_refused, planted, run, run_json, save, save_shards, weights

INF, NAN = math.inf, math.nan


@pytest.fixture
def diff(tmp_path):
    def report(a, b, *options, status=1):
        a, b = (side if isinstance(side, dict) else {"x": side} for side in (a, b))
        paths = save(tmp_path / "a.safetensors", a), save(tmp_path / "b.safetensors", b, misalign=3)
        return run_json("diff", *paths, *options, status=status)

    return report


def expected(a, b):
    x, y = (side.astype(np.float64).astype(np.longdouble).ravel() for side in (a, b))
    gaps = abs(y - x)
    return {
        "changed": np.count_nonzero(gaps),
        "max_abs": float(gaps.max()),
        "index": list(np.unravel_index(gaps.astype(np.float64).argmax(), a.shape)),
        "rel_l2": pytest.approx(float(np.sqrt(gaps @ gaps / (x @ x))), rel=1e-9),
        "cosine": pytest.approx(float(x @ y / np.sqrt(x @ x) / np.sqrt(y @ y)), rel=1e-9),
    }


def picked(pair, fields):
    return {field: pair[field] for field in fields}


@pytest.mark.parametrize(
    "dtypes", ["BF16 BF16", "F32 F16", "F64 F32", "F8_E4M3 BF16", "F4 F6_E3M2", "I8 I32", "BOOL BOOL"]
)
def test_figures_match_wider_arithmetic(diff, device, dtypes):
    first, second = dtypes.split()
    a = {str(shape): weights(shape, first) for shape in [(4,), (3, 7, 100), (1100, 2052)]}
    b = {
        name: np.where(weights(x.shape, "F32", 1) > -0.5, weights(x.shape, first, 2), x).astype(np.float64)
        for name, x in a.items()
    }
    b = {name: x.astype(NUMPY[second]) for name, x in b.items()}
    for pair in diff(a, b, "--device", device)["tensors"]:
        wanted = expected(a[pair["name"]], b[pair["name"]])
        assert picked(pair, wanted) == wanted


def test_one_changed_bit_is_found_anywhere_and_ties_give_the_first(diff, device):
    x = np.ones(1_100_003, np.float32)
    places = [[0], [2047], [2048], [32768], [524_287], [524_288], [1_100_002], [70, 4100, 600_000], [129, 4]]
    b = {str(min(place)): planted(x, place, 1 + 2**-23) for place in places}
    report = diff(dict.fromkeys(b, x), b, "--device", device)
    found = {(pair["name"], *pair["index"], pair["changed"], pair["max_abs"]) for pair in report["tensors"]}
    assert found == {(str(min(place)), min(place), len(place), 2**-23) for place in places}


def test_float64_extremes_and_long_integers(diff, device):
    x = weights(5000, "F64")
    a = {"huge": x * 1e300, "tiny": x * 1e-300, "long": np.array([2**62, -(2**63)], np.int64)}
    b = {"huge": x * 1.5e300, "tiny": x * 1.5e-300, "long": a["long"] + [0, 1]}
    pairs = {pair["name"]: pair for pair in diff(a, b, "--device", device)["tensors"]}
    assert [pairs[name]["rel_l2"] for name in ("huge", "tiny")] == pytest.approx([0.5, 0.5], rel=1e-12)
    assert picked(pairs["long"], ("changed", "max_abs", "index")) == {"changed": 1, "max_abs": 1, "index": [1]}
    assert pairs["long"]["rel_l2"] == pytest.approx(math.sqrt(Fraction(1, 2**124 + 2**126)), rel=1e-12)


def test_no_tolerance_covers_a_value_that_is_not_finite(diff, device):
    x, cases = weights(5000), {"new NaN": (1, NAN), "old NaN": (NAN, 1), "new Inf": (1, INF), "sign": (INF, -INF)}
    a, b = ({name: planted(x, 4100, values[i]) for name, values in cases.items()} for i in (0, 1))
    for bounds in (["--atol", "1e300", "--rtol", "1e300"], ["--max-rel-l2", "1e300"]):
        pairs = diff(a, b, *bounds, "--device", device)["tensors"]
        assert [(pair["changed"], pair["index"], pair["allowed"]) for pair in pairs] == [(1, [4100], False)] * 4
        assert [pair["max_abs"] for pair in pairs] == ["NaN", "NaN", "Infinity", "Infinity"]


def test_what_is_no_difference(diff):
    x = np.float32([0, -INF, NAN, 1.5])
    report = diff({"x": x, "empty": x[:0]}, {"x": planted(x, 0, -0.0).astype(np.float16), "empty": x[:0]}, status=0)
    assert [(pair["changed"], pair["index"]) for pair in report["tensors"]] == [(0, None)] * 2
    assert [(f["rule"], f["severity"]) for f in report["findings"]] == [
        ("shared-nan", "warning"),
        ("shared-inf", "warning"),
    ]


@pytest.mark.parametrize(
    ("name", "value", "rules"),
    [
        ("fc.weight", INF, ["shared-inf"]),
        ("fc.weight", -INF, ["shared-inf"]),
        ("causal_mask", -INF, []),
        ("causal_mask", INF, ["shared-inf"]),
        ("observer.min_val", INF, []),
        ("observer.min_val", -INF, ["shared-inf"]),
    ],
)
def test_inf_on_both_sides_is_a_warning_unless_it_is_healthy(diff, name, value, rules):
    side = {name: np.full(3, value, np.float32)}
    assert [finding["rule"] for finding in diff(side, side, status=0)["findings"]] == rules


def test_a_gap_that_overflows_float64_still_has_its_relative_size(diff):
    a, b = np.array([1.7e308, 1e308]), np.array([-1.7e308, 1e308])
    report = diff(a, b)
    (pair,) = report["tensors"]
    assert [pair["rel_l2"], report["rel_l2"]] == pytest.approx([3.4 / math.hypot(1.7, 1)] * 2, rel=1e-12)
    assert pair["cosine"] == pytest.approx((1 - 1.7**2) / (1 + 1.7**2), rel=1e-12)
    assert (pair["max_abs"], pair["index"], pair["changed"]) == ("Infinity", [0], 1)
    for options, status in {"--max-rel-l2 1.7": 1, "--max-rel-l2 1.8": 0, "--rtol 1.5": 1, "--rtol 2.5": 0}.items():
        diff(a, b, *options.split(), status=status)


def test_complex_values_count_by_parts(diff):
    (pair,) = diff(np.complex64([1, 3 + 4j]), np.complex64([1, 3 - 4j]))["tensors"]
    assert picked(pair, ("changed", "max_abs", "index")) == {"changed": 1, "max_abs": 8, "index": [1]}


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("", 1),
        ("--atol 1", 0),
        ("--atol 0.99", 1),
        ("--rtol 0.25", 0),
        ("--rtol 0.21", 1),
        ("--rtol 0.125 --atol 0.5", 0),
        ("--max-rel-l2 0.2", 0),
        ("--max-rel-l2 0.19", 1),
        ("--max-rel-l2 0.2 --atol 0.5", 1),
        ("--max-rel-l2 0.19 --atol 1", 1),
    ],
)
def test_every_bound_that_is_given_must_hold(diff, options, status):
    report = diff(np.float32([3, 4]), np.float32([3, 5]), *options.split(), status=status)
    assert report["tensors"][0]["allowed"] == (not status)


def test_unpaired_and_reshaped_tensors_fail_whatever_the_tolerance(diff):
    x = weights((2, 3))
    report = diff({"same": x, "turned": x, "old": x}, {"same": x, "turned": x.T, "new": x}, "--atol", "100")
    assert (report["only_in_a"], report["only_in_b"]) == (["old"], ["new"])
    assert [(t["name"], t["shape"], t["shape_in_b"]) for t in report["reshaped"]] == [("turned", [2, 3], [3, 2])]
    diff({"same": x, "old": x}, {"same": x, "new": x}, "--rename", "old=new", status=0)
    diff({"same": x, "old": x}, {"same": x}, "--exclude", "old", status=0)


def test_pairs_are_ranked_by_verdict_then_distance_then_changes(diff):
    worst_first = {
        "two NaNs": [NAN, NAN, 1, 1],
        "one NaN": [NAN, 1, 1, 1],
        "infinite": [INF, 1, 1, 1],
        "far in four places": [2, 2, 2, 2],
        "as far in one": [3, 1, 1, 1],
        "near, but beyond the bound": [1.75, 1, 1, 1],
        "further, but within it": [1.5, 1.5, 1.5, 1.5],
        "equal": [1, 1, 1, 1],
    }
    numbered = {f"{9 - place} {name}": np.float32(x) for place, (name, x) in enumerate(worst_first.items())}
    b = dict(sorted(numbered.items()))
    report = diff(dict.fromkeys(b, np.ones(4, np.float32)), b, "--atol", "0.5")
    assert [pair["name"] for pair in report["tensors"]] == list(numbered)


def test_the_text_of_differently_sharded_checkpoints(tmp_path):
    a = {"fc.weight": np.float32([3, 4]), "fc.bias": np.float32([1, 0]), "head.bias": np.float32([1])}
    save_shards(tmp_path / "a", [{name: x} for name, x in a.items()])
    save(
        tmp_path / "b/model.safetensors", {"module.fc.weight": np.float16([3, 5]), "module.fc.bias": np.float32([2, 0])}
    )
    done = run("diff", "a", "b", cwd=tmp_path)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert lines[0].startswith("FAIL 2 pairs, 2 changed relative L2 27.7% overall, 100% at worst")
    assert lines[3:9] == [
        "paired 2 names despite the prefix `module.` in B",
        "tensor dtype changed max abs at rel L2 cosine",
        "fc.bias F32 1 of 2 1 [0] 100% 1.000000",
        "fc.weight F32 to F16 1 of 2 1 [1] 20% 0.994692",
        "only in A",
        "head.bias",
    ]
    assert run("diff", "-q", "a", "a", cwd=tmp_path).stdout == ""


def test_damage_is_never_equality(tmp_path):
    x = weights(100)
    for side in "ab":
        save_shards(tmp_path / side, [{"x": x}, {"y": x}])[1].unlink()
        path = save(tmp_path / f"{side}.safetensors", {"x": x, "y": x})
        path.write_bytes(path.read_bytes()[:-1])
    for suffix, rule in (("", "missing-shard"), (".safetensors", "truncated")):
        report = run_json("diff", tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", status=1)
        assert {finding["rule"] for finding in report["findings"]} == {rule}


def test_pipelines_pair_by_subfolder_and_leave_out_optimizers(tmp_path):
    for seed, side in enumerate("ab"):
        save(tmp_path / side / "unet/model.safetensors", {"w": weights(4, seed=seed)})
        save(tmp_path / side / "vae/model.safetensors", {"w": weights(4)})
    save(tmp_path / "a/optimizer.safetensors", {"w": weights(4)})
    report = run_json("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert [(pair["name"], pair["changed"]) for pair in report["tensors"]] == [("unet/w", 4), ("vae/w", 0)]
    assert (report["only_in_a"], [gap["reason"] for gap in report["not_checked"]]) == ([], ["not a part of the model"])


def test_the_npu_sees_the_values(diff):
    report = diff(np.float16([1, 2]), np.float16([1, INF]), "--device", "npu")
    assert (report["npu"]["register_set"], report["tensors"][0]["index"]) == (["x"], [1])


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--atol nan", "finite"),
        ("--rtol -1", "finite"),
        ("--rename x", "OLD=NEW"),
        ("--rename q=r", "no name"),
        ("--include q", "matches no tensor"),
        ("--exclude *", "no tensor"),
    ],
)
def test_refusals(path, options, word):
    assert_refused(run("diff", save(path, {"x": weights(3)}), path, *options.split()), word)


def test_a_missing_side(path):
    assert_refused(run("diff", save(path, {"x": weights(3)}), "absent"), "absent", "no such file")


def test_a_quiet_report_says_what_would_have_failed_it(tmp_path):
    a, b = (save(tmp_path / f"{seed}.safetensors", {"w": weights((4, 4), seed=seed)}) for seed in range(2))
    done = run("diff", a, b, "--ignore", "values-differ", "--quiet")
    assert (done.returncode, done.stdout) == (0, "suppressed: 1 values-differ (--ignore)\n")


@pytest.mark.parametrize(("kept", "name", "rule"), [(20, "w", "truncated"), (None, "other", "tensors-differ")])
def test_ignoring_why_nothing_was_compared_gives_no_pass(tmp_path, kept, name, rule):
    a = save(tmp_path / "a.safetensors", {"w": weights(4), "v": weights(5)})
    b = save(tmp_path / "b.safetensors", {name: weights(4), f"{name}2": weights(5)})
    b.write_bytes(b.read_bytes()[:kept])
    done = run("diff", a, b, "--ignore", rule)
    assert (done.returncode, "no pair of tensors could be compared" in done.stderr) == (2, True)
