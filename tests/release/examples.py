"""The files and command lines whose results a release pins.

Earlier releases are checked against these files too, so add new ones and leave the present ones as they are. Each
release keeps its own copy of the command lines and of the policy.
"""

import json
import re
from collections import defaultdict

import numpy as np

from tests.files import frame, planted, run, save, strict_json

# The fields of a group are those of all its outputs together, so that few lists are empty and few fields only null.
GROUPS = {
    "scan": [
        "scan good.safetensors --header-only --format json",
        "scan bad.safetensors broken.safetensors --config lenient.toml --format json",
        "scan absent.safetensors --format json",
    ],
    "scan on the npu": ["scan bad.safetensors --device npu --npu-mode saturate --format json"],
    "scan as jsonl": [
        "scan bad.safetensors broken.safetensors absent.safetensors --config lenient.toml --format jsonl"
    ],
    "scan as csv": ["scan good.safetensors --format csv"],
    "scan as csv with statistics": ["scan bad.safetensors --stats --format csv"],
    "diff": [
        "diff good.safetensors near.safetensors --atol 1 --rtol 1 --max-rel-l2 1 --format json",
        "diff wrapped.safetensors bad.safetensors --device npu --format json",
        "diff good.safetensors absent.safetensors --format json",
    ],
    "kl": [
        "kl good.safetensors near.safetensors --input histogram --format json",
        "kl wrapped.safetensors near.safetensors --tensor *fc.weight --max-mean 0 --device npu --format json",
        "kl good.safetensors absent.safetensors --format json",
    ],
    "timeline": [
        "timeline healthy --format json",
        "timeline diverged --config lenient.toml --device npu --format json",
        "timeline absent --format json",
    ],
    "show": [
        "show good.safetensors --format json",
        "show described.safetensors --format json",
        "show broken.safetensors --format json",
        "show absent.safetensors --format json",
    ],
    "show with a tensor": [
        "show good.safetensors fc.weight --format json",
        "show bad.safetensors fc.weight --device npu --format json",
        "show good.safetensors absent --format json",
    ],
    "norm": [
        "norm good.safetensors --axis 0 --format json",
        "norm bad.safetensors --device npu --format json",
        "norm absent.safetensors --format json",
    ],
    "unscale": [
        "unscale good.safetensors first.safetensors --scale 2 --format json",
        "unscale bad.safetensors second.safetensors --scale 2 --device npu --format json",
        "unscale absent.safetensors third.safetensors --scale 2 --format json",
    ],
    "timeline of a log": ["timeline logged --format json", "timeline absent --last-good"],
    "seal": [
        "seal sealable --format json",
        "seal rotten --format json",
        "seal absent --format json",
    ],
    "scan with checksums": ["scan summed --verify --skip-files *.pt --format json"],
    "repair": [
        "repair bad.safetensors filled.safetensors --fill zero --force --format json",
        "repair bad.safetensors taken.safetensors --from good.safetensors --format json",
        "repair bad.safetensors left.safetensors --format json",
    ],
    "diff with an adapter": ["diff good.safetensors near.safetensors --adapter adapter --format json"],
    "rules": ["rules --format json", "rules absent"],
    "devices": ["devices --format json", "devices --absent"],
}
PINNED_BY_VALUE = "schema", "verdict"
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}

POLICY = """\
version = 1
strict = true
cast = "F16"
like = "reference.safetensors"
required = ["lm_head.weight", "absent.*"]
dtypes = ["F32"]
max-abs = 1000
min-norm = 0.5
max-norm = 100

[rules]
constant-matrix = "error"
nan = "warning"
negative-variance = "off"
dead-rows = { severity = "error", ratio = 0.5 }
huge-value = { warning-above = 1500, error-above = 50000 }
saturated = { min-count = 2 }
zero-hole = { min-bytes = 131072, min-positions = 32 }
blow-up = { factor = 10, near-zero = 0.01 }
outlier = { ratio = 3000 }
loss-diverged = { factor = 3, margin = 1, patience = 100 }

[[tensors]]
match = ["scoped.*", "other.*"]
max-abs = 2
min-norm = 3
max-norm = 5

[[tensors]]
match = "scoped.last"
dtypes = ["bfloat16"]
Max_Abs = inf
rules.wrong-dtype = "warning"

[[tensors]]
match = "*.with_nan"
rules.out-of-bounds = { severity = "note", max-norm = 50 }

[[ignore]]
rule = "constant-matrix"
match = ["*.zero_conv.weight"]
reason = "these layers start at zero"

[[ignore]]
rule = "inf"
reason = "the bounds catch it"
"""
POLICY_SCAN = "scan", "governed.safetensors"
CACHE_SCAN = "scan", "cached.safetensors", "--cast", "F16", "--cache", "cache"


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
        "cached": {
            "embed_tokens.weight": planted(ramp(8, 4), [2, 5], 0),
            "lm_head.weight": planted(ramp(6, 4), [3, 4], 0),
            "not_finite": np.float32([0, 1, np.nan, np.inf, -np.inf, np.nan, 0, 0]),
            "beyond_f16": np.float32([1, 2, -70000, 3, 80000, 90000]),
        },
    }
    for name, tensors in files.items():
        save(folder / f"{name}.safetensors", tensors)
    (folder / "broken.safetensors").write_bytes(b"This is not a checkpoint.")
    header = {"__metadata__": {"format": "pt"}, "x": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}}
    (folder / "described.safetensors").write_bytes(frame(header, ramp(4).tobytes()))
    log = [{"step": 1, "loss": 2.5, "grad_norm": 0.5, "learning_rate": 0.125}]
    (folder / "logged/checkpoint-1/trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": log}))
    (folder / "summed/SHA256SUMS").write_text(f"{'0' * 64}  model.safetensors\n")
    (folder / "adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    (folder / "lenient.toml").write_text('rules.constant-matrix = "off"\n')


def describe_group(command_lines, folder):
    """Runs the commands, and gives their exit statuses with the JSON fields or CSV columns that they print."""
    statuses, columns, types = {}, {}, defaultdict(set)
    for line in command_lines:
        done = run(*line.split(), cwd=folder)
        assert "Traceback" not in done.stderr, done.stderr
        statuses[line] = done.returncode
        if line.endswith("csv"):
            columns = dict(enumerate(done.stdout.partition("\n")[0].split(","), 1))
        elif line.endswith("jsonl"):
            for record in map(strict_json, done.stdout.splitlines()):
                gather_types(record, record["type"], types)
        elif done.stdout:
            gather_types(strict_json(done.stdout), "", types)
    if columns:
        return {"statuses": statuses, "columns": {str(number): name for number, name in columns.items()}}
    return {"statuses": statuses, "fields": {path: promised(types[path]) for path in sorted(types) if path}}


def gather_types(value, path, types):
    """Adds the JSON type of everything in `value` to `types`, under paths such as `files[].bytes`."""
    if path.rpartition(".")[2] in PINNED_BY_VALUE:
        types[path].add(str(value))
    else:
        types[path].add("null" if value is None else JSON_TYPES[type(value)])
    if isinstance(value, dict):
        for key, member in value.items():
            gather_types(member, f"{path}.{key}" if path else key, types)
    elif isinstance(value, list):
        for item in value:
            gather_types(item, f"{path}[]", types)


def promised(types):
    """A field that was only ever null promises to be there, and no more. An integer is a number too."""
    if types == {"null"}:
        return []
    return sorted(types - {"integer"} if "number" in types else types)


def scan_report(arguments, folder):
    done = run(*arguments, "--format", "json", cwd=folder)
    assert done.returncode == 1, done.stderr
    return done.stdout


def in_pyproject(policy):
    """The same policy, as a part of a pyproject.toml."""
    return "[tool.tensorcheck]\n" + re.sub(r"^(\[+)", r"\1tool.tensorcheck.", policy, flags=re.MULTILINE)


def effects_of(report):
    """What a policy decides. The findings are sorted, and their wording is left out."""
    findings = [[f["rule"], f["severity"], f["path"], f["tensor"], f["index"]] for f in report["findings"]]
    suppressed = [[item["rule"], item["reason"], item["count"]] for item in report["suppressed"]]
    return {
        "verdict": report["verdict"],
        "strict": report["strict"],
        "findings": sorted(findings, key=json.dumps),
        "suppressed": sorted(suppressed),
    }
