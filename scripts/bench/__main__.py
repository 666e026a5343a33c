"""Runs the benchmarks, each part in a process of its own. Exits 1 if a target is missed.

python scripts/bench [PART...]
"""

import shutil
import subprocess
import sys
from pathlib import Path

CPU_PARTS, GPU_PARTS = (
    [
        "scan",
        "many",
        "neighbours",
        "commands",
        "compare",
        "tokenizer",
        "integrity",
        "numpy_files",
        "other_formats",
        "stores",
        "quantised",
        "repair",
        "operators",
        "tracer",
        "probe",
        "batch",
        "cluster",
        "urls",
        "limits",
        "windows",
    ],
    ["bandwidth_gpu", "scan_gpu", "guard_gpu", "tracer_gpu", "probe_gpu", "compare_gpu", "diff_gpu", "operators_gpu"],
)

parts = sys.argv[1:] or CPU_PARTS + (GPU_PARTS if shutil.which("nvidia-smi") else [])
if unknown := set(parts) - {*CPU_PARTS, *GPU_PARTS}:
    sys.exit(f"no such part: {', '.join(unknown)}; choose from {', '.join(CPU_PARTS + GPU_PARTS)}")
statuses = [subprocess.run([sys.executable, Path(__file__).with_name(f"{part}.py")]).returncode for part in parts]
sys.exit(any(statuses))
