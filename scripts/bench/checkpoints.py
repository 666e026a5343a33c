"""Writes a benchmark's input: python checkpoints.py KIND PATH SEED

KIND is a dtype, `nan`, `logits`, `tiny`, `small`, `many`, `experts`, `one` of 2^32 values, or `shard`, which is
half a model whose seed says which half.
"""

import json
import math
import os
import sys

import ml_dtypes
import numpy as np

FILE_BYTES = float(os.environ.get("FILE_GB", "4")) * 1e9
DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F8_E4M3": ml_dtypes.float8_e4m3fn}


def shapes(kind: str, width: int, seed: str = "0") -> dict[str, tuple[int, ...]]:
    if kind == "tiny":
        return {"fc.weight": (64, 64)}
    if kind == "small":
        return {
            f"layers.{i}.{name}": shape for i in range(2) for name, shape in (("weight", (64, 64)), ("bias", (64,)))
        }
    if kind == "one":
        return {"fc.weight": (1 << 16, round(FILE_BYTES / 4e9 * (1 << 16)))}
    if kind == "logits":
        return {"logits": (1024, 131072)}
    if kind == "many":
        return {f"layers.{i // 100}.experts.{i % 100}.weight": (16, 16) for i in range(100_000)}
    if kind == "experts":
        return {f"layers.{i // 100}.experts.{i % 100}.weight": (32, 32) for i in range(10_000)}
    if kind == "shard":
        count = round(FILE_BYTES / 2 / width / 4096**2)
        return {f"model.layers.{int(seed) * count + i}.proj.weight": (4096, 4096) for i in range(count)}
    # As a language model has them: an embedding, whose rows are measured too, then matrices and norms.
    model: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (32000, 4096)}
    for i in range(round((FILE_BYTES / width - 32000 * 4096) / 4096**2)):
        model |= {f"model.layers.{i}.proj.weight": (4096, 4096), f"model.layers.{i}.norm.weight": (4096,)}
    return model


def write(kind: str, path: str, seed: str) -> None:
    dtype = kind if kind in DTYPES else "F16" if kind == "many" else "BF16"  # NumPy, its peer, has no BF16
    spread = {"nan": math.nan, "F8_E4M3": 50, "logits": 3}.get(kind, 0.02)
    values = (np.random.default_rng(int(seed)).standard_normal(4096**2, np.float32) * spread).astype(DTYPES[dtype])
    header, size = {}, 0
    for name, shape in shapes(kind, values.itemsize, seed).items():
        start, size = size, size + math.prod(shape) * values.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    text, data = json.dumps(header).encode(), values.tobytes()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size, len(data)):
            file.write(data[: size - done])
        file.flush()
        os.fsync(file.fileno())  # or the writing would go on during the timing


if __name__ == "__main__":
    write(*sys.argv[1:])
