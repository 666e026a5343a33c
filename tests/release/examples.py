"""The files on which the pinned commands and the stored policy run. Add new ones, and leave these as they are."""

import json
import tomllib
from pathlib import Path

import numpy as np

from tests.files import planted, save

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MANUAL = tomllib.loads((HERE / "manual.toml").read_text())


def ramp(*shape):
    """Healthy values from 1/8 to 7/8. They are exact, and owe nothing to a stream of random numbers."""
    return ((np.arange(np.prod(shape)) % 7 + 1) / 8).astype(np.float32).reshape(shape)


def write_examples(folder):
    """All tensors are F32, since each further dtype costs a compile."""
    (folder / ".git").mkdir()  # The search for a policy stops here.
    good = {"fc.weight": ramp(4, 8), "fc.bias": ramp(4)}
    near = good | {"fc.weight": planted(ramp(4, 8), (1, 2), 1)}
    flat = np.ones((64, 64), np.float32)
    bad = {"fc.weight": planted(ramp(4, 8), (1, 2), np.inf), "fc.bias": ramp(5), "flat.weight": flat}
    table = planted(ramp(8, 4), [2, 5], 1 / 8)
    lora = {"A": np.eye(1, 8, 2, np.float32), "B": np.eye(4, 1, -1, np.float32) / 2}
    governed = {
        "lm_head.weight": table,
        "flat.weight": flat,
        "up.zero_conv.weight": flat,
        "top.with_nan": planted(ramp(4), 1, np.nan),
        "top.with_inf": planted(ramp(4), 2, np.inf),
        "bn.running_var": -ramp(4),
        "top.large": np.float32([1, 2000]),
        "top.beyond_f16": np.float32([1, 1, 70000]),
        "top.short": np.float32([0.25]),
        "top.long": np.float32([90, 90]),
        "scoped.large": np.float32([2, 3]),
        "scoped.short": np.float32([1, 1]),
        "other.long": np.float32([2] * 9),
        "scoped.last": np.float32([2, 3]),
    }
    files = {
        "good": good,
        "near": near,
        "bad": bad,
        "wrapped": {f"module.{name}": x for name, x in (good | {"extra.bias": ramp(4)}).items()},
        "healthy/step-1": good,
        "healthy/step-2": near,
        "diverged/step-1": good,
        "diverged/step-2": bad,
        "logged/checkpoint-1/model": good,
        "sealable/model": good,
        "rotten/model": bad,
        "summed/model": good,
        "adapter/adapter_model": {f"base_model.model.fc.lora_{half}.weight": x for half, x in lora.items()},
        "governed": governed,
        "reference": governed | {"top.short": ramp(2)},
    }
    for name, tensors in files.items():
        save(folder / f"{name}.safetensors", tensors)
    (folder / "broken.safetensors").write_bytes(b"This is not a checkpoint.")
    log = [{"step": 1, "loss": 2.5, "grad_norm": 0.5, "learning_rate": 0.125}]
    (folder / "logged/checkpoint-1/trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": log}))
    (folder / "summed/SHA256SUMS").write_text(f"{'0' * 64}  model.safetensors\n")
    (folder / "adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    (folder / "lenient.toml").write_text('rules.constant-matrix = "off"\n')
