"""Has compressed-tensors, MLX and bitsandbytes quantise with each of their presets, and holds our values to theirs.

pip install compressed-tensors bitsandbytes "mlx[cpu]" mlx-lm
python scripts/sweeps/quantisers.py
"""

import io
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

import tensorcheck

sys.path.append(str(Path(__file__).parents[1] / "fixtures/quantised"))
import bitsandbytes_files
import common
import compressed_tensors_files
import mlx_files

SHAPES = {common.DOWN: (128, 256), common.UP: (256, 128)}
DECODED, NOT_DECODED, NOT_WRITTEN = "the library's own values", "not decoded", "the library did not write it"


def of_compressed_tensors():
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    preset = compressed_tensors_files.preset
    schemes = {name: preset(name) for name, scheme in PRESET_SCHEMES.items() if scheme}
    for name, size in product(("NVFP4A16", "MXFP4A16", "MXFP8A16", "W4A16_ASYM"), (16, 32, 64)):
        schemes[f"{name} in groups of {size}"] = preset(name, group_size=size)
    for name, scheme in schemes.items():
        yield name, partial(compressed_tensors_files.write, name, SHAPES, scheme, tolerance=0.9)


def of_mlx():
    from mlx_lm.convert import QUANT_RECIPES

    cases = {mode: {"mode": mode} for mode in ("affine", "mxfp4", "nvfp4", "mxfp8")}
    for bits, size in product((2, 3, 4, 5, 6, 8), (32, 64, 128)):
        cases[f"{bits} bits in groups of {size}"] = {"bits": bits, "group_size": size}
    for recipe, is_listed in product(QUANT_RECIPES, (True, False)):
        cases[recipe + ("" if is_listed else ", not in the config")] = {"recipe": recipe, "is_listed": is_listed}
    for name, options in cases.items():
        yield name, partial(mlx_files.write_mixed if "recipe" in options else mlx_files.write, name, SHAPES, **options)


def of_bitsandbytes():
    from transformers import BitsAndBytesConfig

    yield "int8", partial(bitsandbytes_files.write, "int8", SHAPES, BitsAndBytesConfig(load_in_8bit=True))
    storages = "uint8", "float16", "bfloat16", "float32"
    for *options, size in product(("nf4", "fp4"), (False, True), storages, (32, 64, 256, 4096)):
        name = " ".join(map(str, (*options, size)))
        yield name, partial(bitsandbytes_files.write, name, SHAPES, bitsandbytes_files.four_bit(*options), size)


def outcome(folder: Path) -> str:
    expected = dict(np.load(folder / "expected.npz"))
    (folder / "expected.npz").unlink()
    save_file(expected, theirs := common.OUT / "expected.safetensors")
    scan, diff = tensorcheck.scan(folder, strict=True), tensorcheck.diff(theirs, folder, max_rel_l2=2e-7)
    if scan.verdict != "pass" or any(finding.severity != "note" for finding in diff.findings):
        return f"WRONG: {(*scan.findings, *diff.findings)[0].problem}"
    return DECODED if diff.verdict == "pass" else NOT_DECODED


def main() -> None:
    is_right = True
    for library, cases in (
        ("compressed-tensors", of_compressed_tensors),
        ("mlx", of_mlx),
        ("bitsandbytes", of_bitsandbytes),
    ):
        names = defaultdict(list)
        for name, write in cases():
            try:
                with redirect_stdout(io.StringIO()), torch.no_grad():
                    write()
            except Exception as error:
                names[NOT_WRITTEN].append(f"{name} ({type(error).__name__})")
            else:
                names[outcome(common.OUT / name)].append(name)
        for result, own in names.items():
            print(f"{library} {version(library)}, {len(own)}: {result}", *(own if result != DECODED else ()), sep="; ")
        is_right &= names.keys() <= {DECODED, NOT_DECODED, NOT_WRITTEN}
    sys.exit(not is_right)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        common.OUT = Path(scratch)
        main()
