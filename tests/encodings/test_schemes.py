"""Weights that each quantiser wrote, beside what it decodes them to. scripts/fixtures/quantised/ makes both."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorcheck
from tensorcheck.checkpoints.pair import load_side
from tensorcheck.execution import plan, summaries
from tensorcheck.execution.values import Values
from tests.files import alarms, essence, gaps, run, run_json, save, weights
from tests.oracle import assert_statistics
from tests.reading import bytes_of
from tests.saves import as_numpy, rules_of
from tests.servers import Web

FIXTURES = Path(__file__).parent / "fixtures"
NOT_DECODED = ["ct-pack-3bit-padded-words", "gptq-planar-3bit"]
CASES = sorted({folder.name for folder in FIXTURES.iterdir()} - set(NOT_DECODED))


LAYER = "model.layers.0.mlp.down_proj"
WEIGHT = f"{LAYER}.weight"
SCALES = {  # one case of each scheme, with the ending of its scales
    "gptq-4bit-g32-asym": "scales",
    "awq-4bit-g32": "scales",
    "bnb-nf4-b64": "weight.absmax",
    "bnb-nf4-bf16-storage": "weight.absmax",
    "bnb-int8": "SCB",
    "ct-pack-4bit-g32": "weight_scale",
    "ct-int8-channel": "weight_scale",
    "ct-fp8-channel": "weight_scale",
    "ct-nvfp4": "weight_scale",
    "ct-mxfp4": "weight_scale",
    "ct-mxfp8": "weight_scale",
    "fp8-block": "weight_scale_inv",
    "mlx-4bit-g32": "scales",
    "mlx-nvfp4": "scales",
    "modelopt-nvfp4": "weight_scale",
}


@pytest.fixture
def edited(tmp_path):
    """Gives the weights of a copy of a case, in which `change` has been applied to the tensors."""

    def copy_of(case, change=lambda tensors: None):
        folder = shutil.copytree(FIXTURES / case, tmp_path / case, dirs_exist_ok=True)
        (folder / "expected.npz").unlink()
        change(tensors := {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()})
        save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
        return folder

    return copy_of


@pytest.fixture(params=["whole", "in small tiles"])
def tiles(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(summaries, "CODE_BYTES", 300)
        monkeypatch.setattr(plan, "TILE_BYTES", 8 * 500)


def expected(case):
    return dict(np.load(FIXTURES / case / "expected.npz"))


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_of_the_library(case):
    tensors = load_side(str(FIXTURES / case / "model.safetensors")).tensors
    for name, x in expected(case).items():
        chance, slack = random.Random(0), 2e-7 * np.abs(x).max() * case.startswith("mlx")
        assert tensors[name].shape == x.shape
        with Values() as values:
            for first, stop in [(0, x.size), *(sorted(chance.sample(range(x.size + 1), 2)) for _ in range(20))]:
                ours = np.frombuffer(bytes_of(values, tensors[name], first, stop - first), np.float32)
                np.testing.assert_allclose(ours, x.ravel()[first:stop], rtol=3e-7, atol=slack)


@pytest.mark.parametrize("case", CASES)
def test_a_scan_passes_with_the_statistics_of_both_forms(case, device, tiles):
    report = tensorcheck.scan(path := FIXTURES / case / "model.safetensors", device=device, strict=True)
    assert (report.verdict, report.findings, report.not_checked) == ("pass", (), ())
    ((file,), stored, decoded) = report.files, load_file(path), expected(case)
    assert ({t.name for t in file.tensors}, {t.name for t in file.decoded}) == (stored.keys(), decoded.keys())
    for found in file.tensors:
        if case == "bnb-nf4-bf16-storage" and found.name == WEIGHT:
            assert (found.dtype, found.nan) == ("BF16", None)
        else:
            assert_statistics(found, as_numpy(stored[found.name]))
    for found in file.decoded:
        x = decoded[found.name].astype(np.float64)
        assert (found.shape, found.nan) == (x.shape, 0)
        assert (found.min, found.max, found.l2) == pytest.approx((x.min(), x.max(), np.linalg.norm(x)), rel=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_diff_gives_the_error_that_was_put_in(case, path, device, tiles):
    decoded = expected(case)
    original = {
        name: x + 0.1 * x.std() * np.random.default_rng(0).standard_normal(x.shape, "f") for name, x in decoded.items()
    }
    arguments = "--max-rel-l2", 0.2, "--device", device, *(f"--include={name}" for name in decoded)
    report = run_json("diff", save(path, original), FIXTURES / case / "model.safetensors", *arguments)
    assert {pair["name"] for pair in report["tensors"]} == decoded.keys()
    for pair in report["tensors"]:
        a, gaps = original[pair["name"]], np.abs(original[pair["name"]] - decoded[pair["name"]].astype(np.float64))
        error = np.linalg.norm(gaps) / np.linalg.norm(a)
        assert (pair["rel_l2"], pair["snr_db"]) == pytest.approx((error, -20 * math.log10(error)), rel=1e-5)
        assert pair["index"] == list(np.unravel_index(gaps.argmax(), a.shape))


def test_bits_per_weight_count_the_siblings(path):
    report = run_json("diff", save(path, expected("ct-mxfp4")), FIXTURES / "ct-mxfp4")
    assert (report["tensors"][0]["dtype_in_b"], report["tensors"][0]["bits_per_weight"]) == ("MXFP4", 4.25)
    assert [(loss["name"], loss["bits_per_weight"]) for loss in report["by_layer"] + report["by_kind"]] == [
        ("model.layers.0", 4.25),
        ("mlp.down_proj", 4.25),
    ]


@pytest.mark.parametrize("case", SCALES)
def test_scales_that_are_lost_zero_nan_or_of_another_shape(edited, case):
    name = f"{LAYER}.{SCALES[case]}"

    def with_nan(tensors):
        scales = tensors[name].view(torch.uint8) if tensors[name].element_size() == 1 else tensors[name]
        scales.view(-1)[-1] = 255 if scales.dtype == torch.uint8 else torch.nan

    assert alarms(edited(case, lambda tensors: tensors.pop(name))) == ["error missing-sibling"]
    assert alarms(edited(case, lambda tensors: tensors[name].view(torch.uint8).zero_())) == ["error bad-scale"]
    findings = tensorcheck.scan(edited(case, with_nan)).findings
    assert ({f.tensor for f in findings}, {f.rule for f in findings} - {"nan"}) == ({name}, {"bad-scale"})
    assert alarms(edited(case, lambda t: t.update({name: torch.cat([t[name], t[name], t[name][:1]])}))) == [
        "error bad-scale"
    ]


@pytest.mark.parametrize(
    ("case", "ending"),
    [
        ("gptq-4bit-g32-asym", "qzeros"),
        ("gptq-4bit-g32-asym", "qweight"),
        ("gptq-4bit-g32-actorder", "g_idx"),
        ("bnb-nf4-double", "weight.nested_absmax"),
        ("bnb-nf4-b64", "weight.quant_state.bitsandbytes__nf4"),
        ("ct-pack-4bit-g32-asym", "weight_zero_point"),
        ("ct-pack-4bit-g32", "weight_packed"),
        ("ct-int8-channel-asym", "weight_zero_point"),
        ("ct-nvfp4", "weight_global_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("mlx-4bit-g32", "biases"),
        ("mlx-4bit-g32", "weight"),
    ],
)
def test_any_other_lost_sibling(edited, case, ending):
    assert alarms(edited(case, lambda tensors: tensors.pop(f"{LAYER}.{ending}"))) == ["error missing-sibling"]


@pytest.mark.parametrize("group", [-1, 1000, 2**31 - 1])
def test_a_group_that_is_out_of_range(edited, path, group):
    folder = edited("gptq-4bit-g32-actorder", lambda tensors: tensors[f"{LAYER}.g_idx"][5:6].fill_(group))
    assert [(f.rule, f.tensor) for f in tensorcheck.scan(folder).findings] == [("bad-scale", f"{LAYER}.g_idx")]
    assert run("diff", save(path, expected("gptq-4bit-g32-actorder")), folder, "--max-rel-l2", 9).returncode == 2


@pytest.mark.parametrize(
    ("case", "ending"), [("ct-nvfp4", "weight_global_scale"), ("modelopt-nvfp4", "weight_scale_2")]
)
def test_a_global_scale_of_zero(edited, case, ending):
    assert rules_of(edited(case, lambda tensors: tensors[f"{LAYER}.{ending}"].zero_())) == [("error", "bad-scale")]


@pytest.mark.parametrize("case", ["gptq-4bit-g32-asym", "awq-4bit-g32"])
def test_the_rules_judge_decoded_values_at_the_weights_own_index(edited, device, case):
    def magnify(tensors):
        tensors[f"{LAYER}.scales"] = tensors[f"{LAYER}.scales"].float()
        tensors[f"{LAYER}.scales"][1, 9] = 9e5

    (finding,) = tensorcheck.scan(edited(case, magnify), device=device).findings
    assert (finding.rule, finding.tensor, finding.index[0], finding.index[1] // 32) == ("huge-value", WEIGHT, 9, 1)


def test_a_nan_code_is_one_finding(edited, device):
    folder = edited("fp8-block", lambda tensors: tensors[WEIGHT].view(torch.uint8)[3, 4:5].fill_(127))
    assert [(f.rule, f.index) for f in tensorcheck.scan(folder, device=device).findings] == [("nan", (3, 4))]
    assert run("show", folder, WEIGHT).returncode == run("show", folder, WEIGHT, "--decoded").returncode == 1


def test_dead_rows_of_a_quantised_embedding(edited):
    def kill(tensors):
        for name in tensors:
            if name.endswith(("scales", "biases")):
                tensors[name][4:7] = 0

    (finding,) = tensorcheck.scan(edited("mlx-embedding", kill)).findings
    assert (finding.rule, finding.problem.endswith("ids 4-6")) == ("dead-rows", True)


def test_fp8_without_any_scale_is_a_plain_dtype(edited):
    folder = edited("fp8-block", lambda tensors: tensors.pop(f"{WEIGHT}_scale_inv"))
    (folder / "config.json").unlink()
    report = tensorcheck.scan(folder)
    assert (report.findings, report.not_checked, report.files[0].decoded) == ((), (), ())


@pytest.mark.parametrize("case", [case for case in SCALES if not case.startswith("mlx")])
def test_the_tensors_alone_tell_the_scheme(edited, case):
    for config in (folder := edited(case)).glob("*.json"):
        config.unlink()
    assert tensorcheck.scan(folder).files[0].decoded == tensorcheck.scan(FIXTURES / case).files[0].decoded


@pytest.mark.parametrize("case", [*NOT_DECODED, "another method"])
def test_what_is_not_decoded_is_scanned_as_stored_and_never_compared(edited, path, case):
    folder = edited(name := case if case in NOT_DECODED else "ct-int8-channel")
    if case != name:
        (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "novel"}}))
    report = tensorcheck.scan(folder, strict=True)
    assert (report.passed, ["not decoded" in gap.reason for gap in report.not_checked]) == (True, [True])
    done = run("diff", save(path, expected(name)), folder, "--max-rel-l2", 1e9)
    assert (done.returncode, done.stdout.split()[0], "equal" in done.stdout) == (2, "INCOMPLETE", False)
    assert run("diff", folder, folder).returncode == 0


def test_two_sides_that_are_stored_alike_keep_their_stored_pairs(edited):
    case = "gptq-4bit-g32-asym"
    report = run_json(
        "diff", FIXTURES / case, edited(case, lambda tensors: tensors[f"{LAYER}.scales"].mul_(2)), status=1
    )
    assert {pair["name"] for pair in report["tensors"]} == load_file(FIXTURES / case / "model.safetensors").keys()
    assert [(pair["name"], pair["rel_l2"]) for pair in report["decoded"]] == [(WEIGHT, pytest.approx(1))]
    assert run_json("diff", FIXTURES / "bnb-nf4-bf16-storage", edited("bnb-nf4-bf16-storage"))["findings"] == []


def test_the_same_tensors_under_another_version_differ(edited, tmp_path):
    folder = edited(case := "gptq-4bit-g32-asym")
    before = tensorcheck.scan(folder, cache=tmp_path / "cache")
    assert tensorcheck.scan(folder, cache=tmp_path / "cache").files[0].cached
    assert tensorcheck.scan(folder, cache=tmp_path / "cache").files[0].decoded == before.files[0].decoded
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace('format": "gptq"', 'format": "gptq_v2"')
    )
    assert tensorcheck.scan(folder, cache=tmp_path / "cache").files[0].decoded != before.files[0].decoded
    assert run("diff", FIXTURES / case, folder).returncode == 1


@pytest.mark.parametrize("case", ["gptq-4bit-g32-actorder", "bnb-nf4-double", "bnb-nf4-bf16-storage", "ct-nvfp4"])
def test_siblings_in_other_shards_in_pytorch_files_and_at_urls(edited, case):
    folder, whole = edited(case), tensorcheck.scan(FIXTURES / case).files[0].decoded
    with Web() as web:
        web.files |= {file.name: file.read_bytes() for file in folder.iterdir()}
        remote = tensorcheck.scan(f"{web.url}/model.safetensors")
        web.shutdown()
    assert (remote.files[0].decoded, essence(remote, web.url)) == (whole, essence(tensorcheck.scan(folder), folder))
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    paths = [folder / f"pytorch_model-{i + 1:05}-of-{len(tensors):05}.bin" for i in range(len(tensors))]
    for path, name in zip(paths, tensors, strict=True):
        torch.save({name: tensors[name]}, path)
    homes = {name: path.name for path, name in zip(paths, tensors, strict=True)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    report = tensorcheck.scan(folder)
    assert (report.findings, tuple(weight for file in report.files for weight in file.decoded)) == ((), whole)
    assert [alarms(path) for path in paths] == [[]] * len(paths)


def test_a_selection_takes_a_weight_by_either_name():
    for glob in "*.weight", "*.qweight":
        report = tensorcheck.scan(FIXTURES / "awq-4bit-g32/model.safetensors", include=glob)
        assert (report.passed, [weight.name for weight in report.files[0].decoded]) == (True, [WEIGHT])


@pytest.mark.parametrize("case", ["awq-4bit-g32", "ct-nvfp4", "bnb-nf4-bf16-storage"])
def test_show_norm_and_kl_give_the_decoded_weight(path, device, case):
    x, folder, options = expected(case)[WEIGHT].astype(np.float64), FIXTURES / case, ("--device", device)
    shown = run_json("show", folder / "model.safetensors", "down_proj.weight", *options)
    assert (shown["tensor"]["max"], sum(shown["histogram"]["counts"])) == (pytest.approx(x.max()), x.size)
    assert WEIGHT in [t["name"] for t in run_json("show", folder, "--decoded")["files"][0]["tensors"]]
    norms = run_json("norm", folder, "--decoded", "--axis", 0, "--include", WEIGHT, *options)["tensors"]
    assert [norm["norm"] for norm in norms] == [pytest.approx(list(np.linalg.norm(x, axis=0)), rel=1e-6)]
    assert run_json("kl", save(path, expected(case)), folder, "--input", "histogram", *options)["total"]["mean"] < 1e-3


def test_the_npu_leaves_them_to_the_cpu():
    report = tensorcheck.scan(FIXTURES / "fp8-block", device="npu")
    assert "quantised weights" in report.npu.left_to_cpu
    assert report.files[0].decoded == tensorcheck.scan(FIXTURES / "fp8-block").files[0].decoded


@pytest.mark.parametrize("case", [*SCALES, "gptq-4bit-g32-actorder", "bnb-nf4-double", "gpt-oss-mxfp4", "mlx-experts"])
def test_siblings_of_random_shapes_and_configs_give_a_verdict(edited, case):
    chance = random.Random(0)

    def reshape(tensors):
        x = tensors[name := chance.choice(sorted(tensors))]
        shapes = [x.shape[::-1], (x.numel(),), (1, *x.shape), (0,), (), (x.numel() // 2, 1), (*x.shape[:-1], 1), (3, 5)]
        shape = chance.choice(shapes)
        tensors[name] = x.flatten().repeat(15)[: math.prod(shape)].reshape(shape).clone()

    for _ in range(25):
        folder = edited(case, reshape)
        if chance.random() < 0.3:
            value = chance.choice([None, "x", [], {}, -1, 0, True, 10**30])
            keys = "bits", "group_size", "num_bits", "weight_block_size", "version", "format", "symmetric"
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"][chance.choice(keys)] = value
            (folder / "config.json").write_text(json.dumps({"quantization_config": config["quantization_config"]}))
        assert tensorcheck.scan(folder).verdict in ("pass", "fail")


@pytest.mark.parametrize("case", ["fp8-block", "ct-int8-channel", "modelopt-nvfp4", "gptq-4bit-g32-asym"])
def test_codes_that_are_lost_or_were_cast(edited, case):
    codes = f"{LAYER}.qweight" if case.startswith("gptq") else WEIGHT
    assert alarms(edited(case, lambda tensors: tensors.pop(codes))) == ["error missing-sibling"]
    assert "error bad-scale" in alarms(edited(case, lambda tensors: tensors.update({codes: tensors[codes].bfloat16()})))


def test_codes_that_are_all_zero(edited):
    assert alarms(edited("awq-4bit-g32", lambda t: t[f"{LAYER}.qweight"].zero_())) == ["warning constant-matrix"]


def test_a_weight_that_is_selected_brings_its_scales(edited):
    folder = edited(case := "gptq-4bit-g32-asym", lambda tensors: tensors[f"{LAYER}.scales"].zero_())
    assert alarms(folder, include="*.weight") == ["error bad-scale"]
    assert run("diff", FIXTURES / case, folder, "--include", "*.weight").returncode == 1


def test_a_bound_holds_for_the_decoded_weight_too(edited):
    folder = edited(case := "gptq-4bit-g32-asym", lambda tensors: tensors[f"{LAYER}.qweight"].bitwise_xor_(0xFFFF))
    report = run_json("diff", FIXTURES / case, folder, "--max-rel-l2", 0.01, status=1)
    assert all(pair["allowed"] for pair in report["tensors"])
    assert [part["name"] for part in run_json("kl", FIXTURES / case, folder, "--input", "histogram")["tensors"]] == [
        WEIGHT
    ]


def test_norm_never_reads_codes_as_floats():
    assert [t["dtype"] for t in run_json("norm", FIXTURES / "bnb-nf4-bf16-storage/model.safetensors")["tensors"]] == [
        "NF4"
    ]


@pytest.mark.parametrize(
    "case", ["gptq-2bit-g32-sym", "gptq-3bit-g32-sym", "gptq-4bit-g128-sym", "gptq-8bit-channel-sym"]
)
def test_symmetric_zero_points_of_the_other_format(edited, case):
    config = edited(case) / "config.json"
    config.write_text(config.read_text().replace('format": "gptq"', 'format": "gptq_v2"'))
    (finding,) = tensorcheck.scan(config.parent).findings
    assert (finding.rule, finding.tensor) == ("bad-scale", f"{LAYER}.qzeros")
    assert finding.problem.endswith("as the format gptq stores them, but the config's format is gptq_v2")


def with_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization" if "quantization" in config else "quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_not_judged(case, folder, path, cause):
    """A scan takes the tensors as they are stored. A comparison neither passes nor accuses."""
    scan, diff = tensorcheck.scan(folder), tensorcheck.diff(save(path, expected(case)), folder, max_rel_l2=9)
    assert (scan.verdict, scan.files[0].decoded, cause in scan.not_checked[0].reason) == ("pass", (), True)
    assert (diff.verdict, diff.findings, cause in gaps(diff)[0]) == ("incomplete", (), True)
    assert tensorcheck.scan(folder, like=path).verdict == "incomplete"


@pytest.mark.parametrize("case", [*SCALES, "bnb-nf4-double", "bnb-int8", "gpt-oss-mxfp4"])
def test_a_setting_that_is_not_understood(edited, path, case):
    assert tensorcheck.scan(with_settings(edited(case), rotation=None, fused=False)).not_checked == ()
    assert_not_judged(case, folder := with_settings(edited(case), rotation="hadamard"), path, "`rotation`")
    assert (
        tensorcheck.diff(
            edited(case).rename(folder.with_name("plain")), with_settings(edited(case), rotation="hadamard")
        ).verdict
        == "incomplete"
    )


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("fp8-block", {"weight_scale_semantics": "logarithmic"}),
        ("ct-mxfp4", {"format": "lut-b"}),
        ("ct-nvfp4", {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}),
    ],
)
def test_a_value_that_is_not_understood(edited, path, case, changes):
    assert_not_judged(case, with_settings(edited(case), **changes), path, f"`{next(iter(changes))}`")


@pytest.mark.parametrize("sibling", ["perm", "weight_order", "input_transform.weight"])
@pytest.mark.parametrize("case", [*SCALES, "bnb-nf4-double"])
def test_a_sibling_that_is_not_understood(edited, path, case, sibling):
    folder = edited(case, lambda tensors: tensors.update({f"{LAYER}.{sibling}": torch.ones(4)}))
    assert WEIGHT not in [weight.name for weight in tensorcheck.scan(folder).files[0].decoded]
    diff = tensorcheck.diff(save(path, expected(case)), folder, max_rel_l2=9)
    assert (diff.verdict, diff.findings, f"`{sibling}`" in gaps(diff)[0]) == ("incomplete", (), True)


def test_scales_without_values(edited):
    folder = edited("fp8-block", lambda tensors: tensors.update({f"{LAYER}.weight_scale_inv": torch.zeros(0, 1, 1)}))
    report = tensorcheck.scan(folder)
    assert ("error bad-scale" in alarms(folder), report.files[0].decoded) == (True, ())


def test_a_stated_block_that_is_far_longer_than_a_row(edited):
    def keep_one_scale(tensors):
        tensors[f"{LAYER}.weight_scale"] = tensors[f"{LAYER}.weight_scale"][:, :1]

    def decoded(size):
        folder = with_settings(edited("ct-mxfp4", keep_one_scale), group_size=size)
        return [(weight.min, weight.max) for weight in tensorcheck.scan(folder).files[0].decoded]

    assert decoded(2**32 + 1) == decoded(2**20) != []


def test_a_setting_that_divides_in_capitals(edited):
    folder = with_settings(edited("fp8-dividing-row"), weight_scale_semantics="Inverse")
    (weight,) = tensorcheck.scan(folder).files[0].decoded
    assert weight.max == pytest.approx(expected("fp8-dividing-row")[WEIGHT].max())


def test_a_zero_scale_that_divides(edited):
    folder = edited("fp8-dividing-row", lambda tensors: tensors[f"{LAYER}.weight_scale_inv"][3:4].zero_())
    assert "error bad-scale" in alarms(folder)


@pytest.mark.parametrize("is_conv_1d", [True, False])
def test_quantisers_transpose_the_layers_of_gpt2(tmp_path, path, is_conv_1d):
    shapes = {"h.0.attn.c_attn": (96, 32), "h.0.attn.c_proj": (32, 32)}
    codes = {name: weights(shape, "I8") for name, shape in shapes.items()}
    stored = {f"{name}.weight": x for name, x in codes.items()}
    stored |= {f"{name}.SCB": np.full(len(x), 127, "f") for name, x in codes.items()}
    original = {f"{name}.weight": (x.T if is_conv_1d else x).astype("f", order="C") for name, x in codes.items()}
    assert tensorcheck.diff(save(path, original), save(tmp_path / "int8.safetensors", stored), rtol=1e-6).passed
