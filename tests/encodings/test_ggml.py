"""Each block type of GGUF, with the gguf package as the oracle."""

import os
import platform

import gguf
import ml_dtypes
import numpy as np
import pytest

import tensorcheck
from tensorcheck.checkpoints.pair import load_side
from tensorcheck.encodings.ggml import TYPES
from tensorcheck.execution import summaries
from tensorcheck.execution.values import Values
from tests.files import alarms, run_json, run_process, run_without, save, weights
from tests.gguf_files import SIMPLE_TYPES, random_blocks, write_gguf
from tests.oracle import assert_statistics
from tests.reading import bytes_of

KNOWN = {*gguf.GGMLQuantizationType.__members__, *SIMPLE_TYPES}
NAMES = [blocks.name for blocks in TYPES.values() if blocks.name in KNOWN]


@pytest.mark.skipif("NVFP4" not in NAMES, reason="this package is older than the table")
def test_the_table_has_every_type_that_the_package_decodes():
    theirs = {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.quants._type_traits}
    del theirs[gguf.GGMLQuantizationType.BF16]
    assert {number: (b.name, b.block_values, b.block_bytes) for number, b in TYPES.items()}.items() >= theirs.items()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_random_bytes_decode_to_the_same_values(tmp_path, name):
    blocks, x = random_blocks(name, (40, 768), is_finite=False)
    (tensor,) = load_side(str(write_gguf(tmp_path / "m.gguf", {"w": blocks}))).tensors.values()
    if name == "MXFP4":  # whose scale 255 the package takes for a number
        x[np.repeat(blocks[0][:, ::17] == 255, 32, axis=1)] = np.nan
    with Values() as values:
        for first, count in (0, x.size), (1, 1), (31, 2), (300, 1000), (x.size - 3, 3):
            ours = np.frombuffer(bytes_of(values, tensor, first, count), np.float32)
            np.testing.assert_array_equal(ours, x.ravel()[first : first + count])


@pytest.mark.parametrize("name", NAMES)
def test_statistics_and_diff_on_each_device(tmp_path, path, monkeypatch, device, name):
    monkeypatch.setattr(summaries, "CODE_BYTES", 50_000)
    blocks, x = random_blocks(name, (301, 768))
    model = write_gguf(tmp_path / "m.gguf", {"token_embd.weight": blocks})
    (found,) = tensorcheck.scan(model, device=device).files[0].tensors
    assert found.dtype == name
    assert_statistics(found, x)
    assert (
        run_json("diff", save(path, {"token_embd.weight": x}), model, "--device", device)["tensors"][0]["changed"] == 0
    )


def test_a_warm_scan_does_not_import_the_package(tmp_path):
    model = write_gguf(tmp_path / "m.gguf", {"w": random_blocks("IQ2_XS", (4, 256))[0]})
    assert tensorcheck.scan(model).passed
    assert run_without("gguf", "scan", model).returncode == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86's instructions")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+f16c,+fma"), ("x86-64", "")])
def test_older_processors(tmp_path, path, name, features):
    made = {kind: random_blocks(kind, (4, 512)) for kind in ("Q4_K", "IQ4_XS", "NVFP4")}
    model = write_gguf(tmp_path / "m.gguf", {kind: blocks for kind, (blocks, _) in made.items()})
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = run_process("diff", save(path, {kind: x for kind, (_, x) in made.items()}), model, env=environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("scale", "expected"), [(0.5, []), (0, ["error bad-scale"])])
def test_the_scale_of_a_whole_weight(tmp_path, scale, expected):
    tensors = {"blk.0.attn_q.weight": weights((8, 32)), "blk.0.attn_q.scale": np.full(1, scale, np.float32)}
    assert alarms(write_gguf(tmp_path / "model.gguf", tensors)) == expected


def with_scales(name, shape):
    """Gives a weight with a `.scale` for each matrix, and its values."""
    if name == "FP8":
        codes = (100 * weights(shape)).astype(ml_dtypes.float8_e4m3fn)
        stored, x = (codes.view(np.uint8), 43), codes.astype(np.float32)
    else:
        stored, x = random_blocks(name, shape)
    scales = np.float32([3e-4, 2e-4, 5e-4])[: shape[0] if len(shape) == 3 else 1]
    tensors = {"a.weight": stored, "a.scale": scales, "a.input_scale": scales}
    return tensors, x * (scales[:, None, None] if len(shape) == 3 else scales)


@pytest.mark.parametrize("shape", [(301, 192), (3, 50, 320), (5, 64)])
@pytest.mark.parametrize("name", ["NVFP4", "FP8"])
def test_a_scale_multiplies_its_weight(tmp_path, path, monkeypatch, device, name, shape):
    monkeypatch.setattr(summaries, "CODE_BYTES", 5000)
    tensors, x = with_scales(name, shape)
    model = write_gguf(tmp_path / "m.gguf", tensors)
    (found,) = tensorcheck.scan(model, device=device).files[0].decoded
    assert found.dtype == name
    assert_statistics(found, x)
    assert run_json("diff", save(path, {"a.weight": x}), model, "--device", device)["tensors"][0]["changed"] == 0


@pytest.mark.parametrize("scales", [[0, 1, 1], [1, 1], [1, np.nan, 1]])
@pytest.mark.parametrize("name", ["NVFP4", "FP8"])
def test_scales_that_cannot_be_right(tmp_path, name, scales):
    tensors = with_scales(name, (3, 4, 64))[0] | {"a.scale": np.float32(scales)}
    assert "error bad-scale" in alarms(write_gguf(tmp_path / "m.gguf", tensors))


def test_nan_in_fp8_is_found_with_a_scale_and_without(tmp_path):
    tensors, _ = with_scales("FP8", (4, 64))
    tensors["a.weight"][0][2, 5] = 127
    for own in tensors, {"a.weight": tensors["a.weight"]}:
        (finding,) = tensorcheck.scan(write_gguf(tmp_path / "m.gguf", own)).findings
        assert (finding.rule, finding.index) == ("nan", (2, 5))
