"""Writes a healthy checkpoint and two damaged copies, and scans them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save


def scan(folder: Path, path: str, expected_status: int) -> None:
    print(f"\n$ tensorcheck scan {path}", flush=True)
    status = subprocess.run([sys.executable, "-m", "tensorcheck", "scan", path], cwd=folder).returncode
    print(f"(exit status {status})")
    if status != expected_status:
        sys.exit(f"expected exit status {expected_status}")


def main() -> None:
    random = np.random.default_rng(0)
    weights = {f"layers.{i}.mlp.weight": random.normal(0, 0.02, (1024, 1024)).astype(np.float16) for i in range(8)}
    healthy = save(weights)
    weights["layers.5.mlp.weight"][3, 141] = np.nan
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.mkdir(folder / "damaged")
        (folder / "healthy.safetensors").write_bytes(healthy)
        (folder / "damaged/diverged.safetensors").write_bytes(save(weights))
        (folder / "damaged/interrupted.safetensors").write_bytes(healthy[:-3_000_000])
        scan(folder, "healthy.safetensors", expected_status=0)
        scan(folder, "damaged", expected_status=1)


if __name__ == "__main__":
    main()
