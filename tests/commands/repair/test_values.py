"""Values are mended in safetensors and GGUF files, and each format's own library reads the result."""

import os

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.files import NUMPY, assert_refused, pack, planted, run, save, save_shards, weights
from tests.gguf_files import quantised, random_blocks, write_gguf
from tests.repairs import actions, alarms, differing, overwrite, reasons, repair

SHAPE = 96, 512
NOW = {"a.weight": weights(SHAPE, seed=1), "a.bias": weights(96, seed=2), "b.weight": weights(SHAPE, seed=3)}
EARLIER = {name: x + np.float32(0.25) for name, x in NOW.items()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def earlier(tmp_path):
    return save(tmp_path / "earlier/model.safetensors", EARLIER)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E4M3FNUZ", "C64"])
def test_fill_zeroes_the_bad_values_of_each_dtype_and_no_other_byte(path, out, dtype):
    x, where = weights((40, 50), dtype), ([0, 17, 39], [0, 3, 49])
    save(path, {"x": planted(x, where, np.nan)}, misalign=3)
    report = repair(path, out, "--fill", "zero")
    assert out.read_bytes() == pack({"x": planted(x, where, 0)}, misalign=3)
    (change,) = report["changes"]
    assert (change["action"], change["tensor"], change["count"]) == ("zeroed", "x", 3)
    assert change["indices"] == [[0, 0], [17, 3], [39, 49]]
    assert report["opened"] == [str(out)]


def test_bad_values_at_the_edges_of_pieces_are_found(path, out):
    x, where = weights(600_000), [0, (1 << 18) - 1, 1 << 18, 599_999]
    save(path, {"x": planted(x, where, [np.inf, np.nan, -np.inf, np.nan])})
    repair(path, out, "--fill", "zero")
    assert out.read_bytes() == pack({"x": planted(x, where, 0)})


def test_healthy_infinities_and_ignored_tensors_stay(path, out):
    mask = np.triu(np.full((64, 64), -np.inf, np.float32), 1)
    kept = {"best_score": np.array(np.inf, np.float32), "odd.weight": planted(weights(SHAPE), (1, 1), np.nan)}
    save(path, {"attn.mask": planted(mask, ([5, 6], [0, 0]), [np.nan, np.inf]), **kept})
    repair(path, out, "--fill", "zero", "--ignore", "nan:odd.*")
    assert out.read_bytes() == pack({"attn.mask": mask, **kept})


def test_fill_stops_at_one_percent_unless_it_is_forced(path, out):
    x = weights(1000)
    save(path, {"x": planted(x, slice(11), np.nan)})
    assert_refused(run("repair", path, out, "--fill", "zero"), "11 of the 1,000 values of x", "diverged", "--force")
    assert os.listdir(path.parent) == [path.name]
    repair(path, out, "--fill", "zero", "--force")
    assert np.array_equal(load_file(out)["x"], planted(x, slice(11), 0))
    save(path, {"x": planted(x, slice(10), np.nan)})
    repair(path, out.with_name("ten.safetensors"), "--fill", "zero")


def test_a_dtype_without_a_zero_is_left(path, out):
    save(path, {"x": planted(weights(1000, "F8_E8M0"), 5, np.nan)})
    assert "has no zero" in reasons(repair(path, out, "--fill", "zero", status=1))
    assert out.read_bytes() == path.read_bytes()


def test_no_value_changes_without_an_option(path, out):
    save(path, NOW | {"a.bias": planted(NOW["a.bias"], 5, np.nan)})
    report = repair(path, out, status=1)
    assert (actions(report), alarms(report), out.read_bytes()) == ([], ["error nan"], path.read_bytes())


@pytest.mark.parametrize("layout", ["file", "folder", "shards", "index", "bf16", "pytorch", "wrapped", "other name"])
def test_bad_values_come_from_an_earlier_save_however_that_is_stored(tmp_path, path, out, earlier, layout):
    source, given, folder = earlier, EARLIER, tmp_path / "source"
    folder.mkdir()
    if layout in ("shards", "index"):
        save_shards(folder, [{name: x} for name, x in EARLIER.items()])
        source = folder if layout == "shards" else folder / "model.safetensors.index.json"
    elif layout == "bf16":
        given = {name: x.astype(NUMPY["BF16"]) for name, x in EARLIER.items()}
        source = save(folder / "model.safetensors", given)
    elif layout == "pytorch":
        strided = {name: torch.from_numpy(np.asfortranarray(x)) for name, x in EARLIER.items()}
        torch.save(strided, (source := folder) / "pytorch_model.bin")
    elif layout == "wrapped":
        source = save(folder / "model.safetensors", {f"module.{name}": x for name, x in EARLIER.items()})
    elif layout == "other name":
        source = save(folder / "step-100.safetensors", EARLIER).parent
    where = [3, 90], [7, 511]
    save(path, NOW | {"b.weight": planted(NOW["b.weight"], where, [np.nan, -np.inf])})
    report = repair(path, out, "--from", earlier.parent if layout == "folder" else source)
    assert out.read_bytes() == pack(NOW | {"b.weight": planted(NOW["b.weight"], where, given["b.weight"][where])})
    assert [(change["action"], change["count"]) for change in report["changes"]] == [("taken", 2)]


def test_what_the_source_cannot_supply_is_left_or_filled(tmp_path, path, out):
    x = weights(SHAPE, "F16")
    save(path, dict.fromkeys(("both", "absent", "reshaped", "too_large"), planted(x, ([0, 1], [0, 1]), np.inf)))
    wide = planted(x.astype(np.float32), (0, 0), 1e9)
    source = save(tmp_path / "s.safetensors", {"both": planted(x, (0, 0), np.nan), "reshaped": x.T, "too_large": wide})
    report = repair(path, out, "--from", source, status=1)
    for words in ("no finite value there either", "no such tensor", "has the shape [512, 96]"):
        assert words in reasons(report)
    assert all(np.array_equal(load_file(out)[name], planted(x, (0, 0), np.inf)) for name in ("both", "too_large"))
    repair(path, out, "--from", source, "--fill", "zero", "--force")
    assert np.array_equal(load_file(out)["both"], planted(x, (0, 0), 0))
    assert np.array_equal(load_file(out)["absent"], planted(x, ([0, 1], [0, 1]), 0))


def test_each_part_of_a_pipeline_and_each_rank_takes_only_from_its_own(tmp_path):
    names = "unet/model.safetensors", "vae/model.safetensors", "optimizer_rank0.safetensors"
    for number, name in enumerate((*names, "optimizer_rank1.safetensors")):
        save(tmp_path / "in" / name, {"x": planted(weights(500), 7, np.nan)})
        if name in names:
            save(tmp_path / "source" / name, {"x": planted(weights(500), 7, number)})
    report = repair(tmp_path / "in", tmp_path / "out", "--from", tmp_path / "source", status=1)
    assert [load_file(tmp_path / "out" / name)["x"][7] for name in names] == [0, 1, 2]
    assert [left["path"] for left in report["unmended"]] == [str(tmp_path / "out/optimizer_rank1.safetensors")]


def covered(start, stop):
    """What a file should hold once the values that have a byte in this range are those of the earlier save."""
    data, older = bytearray(pack(NOW)), pack(EARLIER)
    first, last = start - start % 4, stop + -stop % 4
    data[first:last] = older[first:last]
    return bytes(data)


@pytest.mark.parametrize("byte", [0, 0xFF, 0x3C])
@pytest.mark.parametrize("start", [10_002, 120_001])  # the second runs through the bias into the next matrix
def test_a_hole_is_filled_from_the_source_to_its_very_edges(path, out, earlier, byte, start):
    overwrite(save(path, NOW), start, bytes([byte]) * 150_000)
    repair(path, out, "--from", earlier)
    assert out.read_bytes() == covered(start, start + 150_000)


def test_two_holes_in_one_tensor_go_and_its_pruned_rows_stay(tmp_path, path, out):
    x = weights((400, 512))
    whole = pack({"x.weight": planted(x, slice(300, 350), 0)})
    path.write_bytes(whole)
    for start in (5000, 200_000):
        overwrite(path, start, bytes(70_000))
    repair(path, out, "--from", save(tmp_path / "dense.safetensors", {"x.weight": x}))
    assert out.read_bytes() == whole


@pytest.mark.parametrize("size", [1002, 200_000, len(pack(NOW)) - 1])
def test_what_is_cut_off_comes_from_the_source(path, out, earlier, size):
    os.truncate(save(path, NOW), size)
    repair(path, out, "--from", earlier)
    assert out.read_bytes() == covered(size, len(pack(NOW)))


def test_a_cut_file_is_not_padded_unless_the_source_has_all_that_is_lost(tmp_path, path, out):
    os.truncate(save(path, NOW), 100_000)
    source = save(tmp_path / "part.safetensors", {name: x for name, x in NOW.items() if name != "a.bias"})
    report = repair(path, out, "--from", source, "--fill", "zero", status=1)
    assert (alarms(report), out.read_bytes()) == (["error truncated"], path.read_bytes())
    assert "a.bias is lost" in reasons(report)


def test_a_nan_in_what_was_left_of_a_cut_tensor_is_mended_too(tmp_path, path, out):
    os.truncate(save(path, NOW | {"b.weight": planted(NOW["b.weight"], (0, 0), np.nan)}), 300_000)
    repair(path, out, "--from", save(tmp_path / "whole.safetensors", NOW))
    assert out.read_bytes() == pack(NOW)


@pytest.mark.parametrize("dtype", ["F4", "F6_E2M3", "I64", "BOOL"])
def test_any_dtype_can_be_cut_off(tmp_path, path, out, dtype):
    whole = save(tmp_path / "whole.safetensors", {"x": weights(4000, dtype)})
    path.write_bytes(whole.read_bytes()[:-1001])
    repair(path, out, "--from", whole)
    assert out.read_bytes() == whole.read_bytes()


def test_the_codes_of_an_fp8_weight_are_mended(path, out):
    x, scale = weights((128, 128), "F8_E4M3"), {"fc.weight_scale": np.array(0.01, np.float32)}
    save(path, {"fc.weight": planted(x, (3, 4), np.nan), **scale})
    repair(path, out, "--fill", "zero")
    assert out.read_bytes() == pack({"fc.weight": planted(x, (3, 4), 0), **scale})


def test_other_formats_are_refused_by_name(tmp_path):
    x = planted(weights(1000), 5, np.nan)
    np.savez(tmp_path / "weights.npz", x=x)
    torch.save({"x": torch.from_numpy(x)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    source = save(tmp_path / "source.safetensors", {"x": weights(1000)})
    for name, kind in (("weights.npz", "npz"), ("old.pt", "before 1.6")):
        for options in (("--fill", "zero"), ("--from", source)):
            assert_refused(run("repair", tmp_path / name, tmp_path / "out", *options), "cannot mend values", name, kind)
    assert not (tmp_path / "out").exists()


def decoded(path):
    return {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def offset_of(path, name):
    return next(tensor.data_offset for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)


@pytest.mark.parametrize(("kind", "scale_at"), [("Q8_0", 0), ("Q6_K", 208)])
def test_a_gguf_block_with_a_bad_scale_is_replaced_whole(tmp_path, kind, scale_at):
    blocks, values = random_blocks(kind, (128, 512))
    count, size = gguf.GGML_QUANT_SIZES[blocks[1]]
    good, bad = (write_gguf(tmp_path / f"{name}.gguf", {"x": blocks}) for name in ("good", "bad"))
    overwrite(bad, offset_of(bad, "x") + 5 * size + scale_at, np.float16(np.nan).tobytes())
    repair(bad, tmp_path / "taken.gguf", "--from", good)
    assert (tmp_path / "taken.gguf").read_bytes() == good.read_bytes()
    report = repair(bad, out := tmp_path / "zeroed.gguf", "--fill", "zero")
    assert np.array_equal(decoded(out)["x"].ravel(), planted(values.ravel(), slice(5 * count, 6 * count), 0))
    assert report["changes"][0]["count"] == count
    assert len(differing(bad, out)) <= size


def test_plain_gguf_values_can_come_from_blocks_and_not_the_reverse(tmp_path):
    x = weights(SHAPE)
    blocks = write_gguf(tmp_path / "blocks.gguf", {"x": quantised(x, "Q8_0")})
    plain = write_gguf(tmp_path / "plain.gguf", {"x": planted(x, (9, 77), np.nan).astype(np.float16)})
    repair(plain, out := tmp_path / "out.gguf", "--from", blocks)
    assert np.array_equal(decoded(out)["x"], planted(x, (9, 77), decoded(blocks)["x"][9, 77]).astype(np.float16))
    overwrite(blocks, offset_of(blocks, "x"), np.float16(np.nan).tobytes())
    assert "is F16" in reasons(repair(blocks, tmp_path / "left.gguf", "--from", out, status=1))


@pytest.mark.parametrize("fault", ["cut", "hole"])
def test_a_gguf_file_with_a_loss_becomes_its_source_again(tmp_path, fault):
    tensors = {"a.weight": quantised(weights((256, 512)), "Q8_0"), "b.weight": weights(SHAPE), "c": weights(3)}
    good, bad = (write_gguf(tmp_path / f"{name}.gguf", tensors) for name in ("good", "bad"))
    os.truncate(bad, 50_001) if fault == "cut" else overwrite(bad, 50_001, bytes(150_000))
    repair(bad, out := tmp_path / "out.gguf", "--from", good)
    assert out.read_bytes() == good.read_bytes()
