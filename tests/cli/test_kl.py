import json
import math

import numpy as np
import pytest

from tests.files import NUMPY, assert_refused, bytes_read, planted, run, run_json, save, save_shards, weights
from tests.ops.oracle import log_softmax, logits_kl

INF, NAN = math.inf, math.nan
X = weights((3, 50, 4001)) * 3
Y = X + weights(X.shape, seed=1) * 0.3


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-6)


@pytest.fixture
def files(tmp_path):
    def paths(*sides):
        sides = (side if isinstance(side, dict) else {"logits": side} for side in sides)
        return [save(tmp_path / f"{name}.safetensors", side) for name, side in zip("ab", sides, strict=True)]

    return paths


def assert_summary(summary, x, y, kept=np.s_[:]):
    x, y = (side.reshape(-1, side.shape[-1])[kept] for side in (x, y))
    kl, tops = logits_kl(x, y), (np.arange(len(x)), x.argmax(-1))
    change = np.exp(log_softmax(y))[tops] - np.exp(log_softmax(x))[tops]
    assert (summary["rows"], summary["top1_agreement"]) == (len(kl), np.mean(x.argmax(-1) == y.argmax(-1)))
    assert [summary[key] for key in ("mean", "stderr", "max", "top_prob_rms")] == close(
        [kl.mean(), kl.std(ddof=1) / math.sqrt(len(kl)), kl.max(), float(np.sqrt(np.mean(change**2)))]
    )
    assert summary["percentiles"] == close({key: np.percentile(kl, float(key)) for key in ("50", "90", "99", "99.9")})
    assert [row["kl"] for row in summary["worst"]] == close(sorted(kl)[::-1][:10])


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_the_figures_match_wider_arithmetic(files, device, dtype):
    x, y = X.astype(NUMPY[dtype]), Y.astype(NUMPY[dtype])
    (summary,) = run_json("kl", *files(x, y), "--device", device)["tensors"]
    assert_summary(summary, x, y)
    worst = logits_kl(x, y).argmax()
    assert (summary["worst"][0]["row"], summary["worst"][0]["index"]) == (worst, list(divmod(worst, 50)))


def test_the_first_of_tied_tokens_is_the_top_one(files, device):
    x = planted(np.zeros((3, 70_001), np.float32), np.s_[:, [5, 130, 40_000]], 1)
    y = planted(planted(x, (1, 40_000), 0), (2, 5), 0)
    assert run_json("kl", *files(x, y), "--device", device)["total"]["top1_agreement"] == 2 / 3


@pytest.mark.parametrize(("kind", "convert"), [("logprobs", lambda x: x), ("probs", np.exp)])
def test_normalised_rows(files, device, kind, convert):
    x, y = (convert(log_softmax(planted(side, np.s_[..., :9], -INF))).astype(np.float32) for side in (X, Y))
    report = run_json("kl", *files(x, y), "--input", kind, "--device", device)
    assert_summary(report["total"], X[..., 9:], Y[..., 9:])
    y[1, 2] = convert(log_softmax(Y[1, 2]) + 0.1)
    (finding,) = run_json("kl", *files(x, y), "--input", kind, "--device", device, status=1)["findings"]
    assert (finding["rule"], finding["index"], finding["path"][-13:]) == ("not-normalised", [1, 2], "b.safetensors")
    assert "1.105" in finding["message"]


def test_rounded_rows_count_as_normalised(files):
    x = log_softmax(X).astype(np.float32).astype(NUMPY["BF16"])
    assert run_json("kl", *files(x, x), "--input", "logprobs")["total"]["max"] == 0


def test_probabilities_get_less_slack_and_do_not_pass_for_logits(files):
    x, y = (np.exp(log_softmax(side)).astype(np.float32).astype(NUMPY["BF16"]) for side in (X, -X))
    run_json("kl", *files(x, y), "--input", "probs", "--max-mean", "inf")
    run_json("kl", *files(x, (x * 0.97).astype(x.dtype)), "--input", "probs", status=1)
    assert run_json("kl", *files(x, y), "--max-mean", 0.01, status=1)["findings"][0]["rule"] == "not-logits"


def test_many_short_rows_under_a_mask(files):
    x, y, mask = weights((70_000, 3)), weights((70_000, 3), seed=1), weights(70_000, "BOOL")
    y[~mask] = NAN
    report = run_json("kl", *files({"logits": x, "keep": mask.astype(np.int64)}, y), "--mask", "keep")
    assert_summary(report["total"], x, y, mask)
    assert report["total"]["skipped"] == (~mask).sum()
    assert report["total"]["worst"][0]["row"] == np.nanargmax(logits_kl(x, y))


def test_shards_of_batches_beside_token_ids(tmp_path):
    save_shards(tmp_path / "a", [{f"batch.{i}": x, f"ids.{i}": weights(50, "I64")} for i, x in enumerate(X)])
    other = save(tmp_path / "b.safetensors", {f"batch.{i}": y for i, y in enumerate(Y)})
    report = run_json("kl", tmp_path / "a", other)
    assert_summary(report["total"], X, Y)
    assert [part["name"] for part in report["tensors"]] == ["batch.0", "batch.1", "batch.2"]
    assert_summary(run_json("kl", tmp_path / "a", other, "--tensor", "batch.1")["total"], X[1], Y[1])


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda y: y.astype(">f4")])
def test_npy_in_any_layout_pairs_with_a_lone_tensor(tmp_path, path, layout):
    np.save(other := tmp_path / "other.npy", layout(Y))
    assert_summary(run_json("kl", save(path, {"logits": X, "loss": X[0, 0]}), other)["total"], X, Y)
    np.save(other, layout(planted(Y, (0, 1, 2), NAN)))
    assert [(f["path"], f["index"]) for f in run_json("kl", path, other, status=1)["findings"]] == [
        (str(other), [0, 1])
    ]


def test_a_nan_fails_and_its_row_is_named(files):
    done = run("kl", *files(X, planted(Y, (2, 7, 4000), NAN)))
    assert done.returncode == 1
    assert "row 107, at [2, 7]" in done.stdout
    assert "b.safetensors\n" in done.stdout


def test_the_gate(files):
    mean = logits_kl(X, Y).mean()
    run_json("kl", *files(X, Y), "--max-mean", mean * 1.01)
    assert run_json("kl", *files(X, Y), "--max-mean", mean * 0.99, status=1)["findings"][0]["rule"] == "kl-exceeded"
    run_json("kl", *files(X, X), "--max-mean", 0)
    report = run_json("kl", *files(X, planted(Y, (0, 0, 0), -INF)), "--max-mean", 1e30, status=1)
    assert (report["total"]["mean"], report["total"]["median"] < 1) == ("Infinity", True)


def test_the_text(files):
    x, y = np.log(np.float32([[0.75, 0.25], [0.5, 0.5]])), np.log(np.float32([[0.25, 0.75], [0.5, 0.5]]))
    lines = [" ".join(line.split()) for line in run("kl", *files(x, y)).stdout.splitlines()]
    assert lines[0].endswith("2 rows of logits")
    assert lines[1:3] == ["mean 0.2747 ± 0.27 nats", "median 0.2747"]
    assert lines[-4:] == [
        "top-1 agreement 50%",
        "top probability, RMS change 35.4%",
        "worst rows at KL",
        "logits [0] 0.5493",
    ]


def test_histograms_match_numpy(files, device):
    x, y = weights((1100, 1000)), weights(5000, seed=1) * 1.5
    y[0], span = 1e9, (x.min().item(), x.max().item())
    inside = [np.histogram(side.astype(np.float64), 64, span)[0] for side in (x, y)]
    p, q = (np.append(counts, side.size - counts.sum()) + 0.5 for counts, side in zip(inside, (x, y), strict=True))
    p, q, flat = p / p.sum(), q / q.sum(), np.ones(9, np.float32)
    sides = files({"w": x, "same": x, "flat": flat}, {"w": y, "same": x[::-1], "flat": flat})
    report = run_json("kl", *sides, "--input", "histogram", "--bins", 64, "--device", device)
    means = {part["name"]: part["mean"] for part in report["tensors"]}
    assert means == {"w": pytest.approx((p * np.log(p / q)).sum(), rel=1e-9), "same": 0, "flat": 0}
    assert (report["bins"], report["pseudocount"]) == (64, 0.5)


def test_large_16_bit_tensors_are_read_once_and_counted_as_wider_ones_are(files):
    x, y = weights(2_200_003, "BF16"), planted(weights(2_200_003, "F16", seed=1), 5, 100)
    flat, bad = np.ones_like(x), planted(y, 2_100_000, NAN)
    sides = {"w": x, "bad": x, "flat": flat, "small": x[:9]}, {"w": y, "bad": bad, "flat": x, "small": y[:9]}
    widened = [{name: values.astype(np.float32) for name, values in side.items()} for side in sides]
    narrow, wide = (run_json("kl", *files(*both), "--input", "histogram", status=1) for both in (sides, widened))
    assert (narrow["tensors"], narrow["findings"]) == (wide["tensors"], wide["findings"])
    assert [finding["index"] for finding in narrow["findings"]] == [[2_100_000]]
    paths = files(x, y)
    assert bytes_read(lambda: run("kl", *paths, "--input", "histogram")) < 1.5 * (x.nbytes + y.nbytes)


def test_a_nan_has_no_bin(files):
    report = run_json("kl", *files(X, planted(X, (1, 2, 3), NAN)), "--input", "histogram", status=1)
    assert report["findings"][0]["index"] == [1, 2, 3]


@pytest.mark.parametrize("value", [INF, -INF])
@pytest.mark.parametrize("side", [0, 1])
def test_an_inf_has_no_bin_on_either_side(files, value, side):
    sides = [X, X]
    sides[side] = planted(X, (1, 2, 3), value)
    paths = files(*sides)
    finding = run_json("kl", *paths, "--input", "histogram", "--max-mean", 0.1, status=1)["findings"][0]
    assert (finding["rule"], finding["path"], finding["index"]) == ("no-distribution", str(paths[side]), [1, 2, 3])


def test_a_mask_may_hold_minus_inf_in_a_histogram(files):
    side = {"causal_mask": planted(0 * X, (1, 2, 3), -INF)}
    assert run_json("kl", *files(side, side), "--input", "histogram", "--max-mean", 0)["findings"] == []


@pytest.mark.parametrize(("gate", "status", "severity"), [((), 0, "warning"), (("--max-mean", 1), 1, "error")])
def test_histograms_of_unequal_shapes(files, gate, status, severity):
    (finding,) = run_json("kl", *files(X, X[:2]), "--input", "histogram", *gate, status=status)["findings"]
    assert (finding["rule"], finding["severity"]) == ("tensors-differ", severity)
    assert "[2, 50, 4001], but [3, 50, 4001]" in finding["message"]


SMALL = weights((4, 6))
MODEL = {"fc.weight": SMALL, "fc.bias": SMALL[0]}


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (SMALL, SMALL[:, :5], "", ["[4, 6]", "[4, 5]"]),
        (MODEL, MODEL, "", ["--input histogram"]),
        ({"p": SMALL, "q": SMALL}, {"p": SMALL}, "", ["no match for q"]),
        (SMALL[..., None], SMALL[..., None], "", ["vocabulary"]),
        (SMALL[:0], SMALL[:0], "", ["no row"]),
        (SMALL[:, :0], SMALL[:, :0], "", ["no row"]),
        (SMALL, SMALL, "--mask keep", ["no tensor 'keep'"]),
        (SMALL, SMALL, "--tensor scores", ["matches no tensor"]),
        ({"logits": SMALL, "keep": np.ones(5)}, SMALL, "--mask keep", ["[5]", "[4]"]),
        ({"logits": SMALL, "keep": np.zeros(4)}, SMALL, "--mask keep", ["no row"]),
        (weights((4, 6), "I32"), SMALL, "", ["must be floats"]),
    ],
)
def test_refusals(files, a, b, options, words):
    assert_refused(run("kl", *files(a, b), *options.split()), *words)


def test_damaged_npy(tmp_path):
    np.save(path := tmp_path / "logits.npy", SMALL)
    whole = path.read_bytes()
    for data in (whole[:-1], whole[:30]):
        path.write_bytes(data)
        assert [finding["rule"] for finding in run_json("kl", path, path, status=1)["findings"]] == ["truncated"]
    np.save(path, SMALL.astype(NUMPY["BF16"]))
    assert_refused(run("kl", path, path), "safetensors")


def test_rows_have_a_bound_of_one_nat_unless_it_is_lifted(files):
    for factor, status in (0.9, 0), (-1, 1):
        report = run_json("kl", *files(X, X * np.float32(factor)), status=status)
        assert (report["max_mean"], report["total"]["mean"] > 1) == (1, bool(status))
    assert [finding["rule"] for finding in report["findings"]] == ["kl-exceeded"]
    assert run_json("kl", *files(X, -X), "--max-mean", "inf")["findings"] == []


def test_a_note_does_not_stand_in_for_rows_that_were_compared(tmp_path):
    save_shards(tmp_path, [{"logits": X}, {"mask": np.zeros(X.shape[:-1], np.int64)}])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"total_size": 5}}))
    report = run_json("kl", tmp_path, tmp_path, "--mask", "mask", status=2)
    assert [finding["severity"] for finding in report["findings"]] == ["note"]
    assert [gap["reason"] for gap in report["not_checked"] if gap["blocking"]] == ["no row could be compared"]
