"""Builds checkpoints byte by byte, without the product's help."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorcheck
from tests.in_process import TIMEOUT_SECONDS, run_command

NUMPY = {
    "BOOL": np.bool_,
    **{f"U{bits}": np.dtype(f"uint{bits}").type for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F6_E2M3": ml_dtypes.float6_e2m3fn,
    "F6_E3M2": ml_dtypes.float6_e3m2fn,
    "F4": ml_dtypes.float4_e2m1fn,
    "C64": np.complex64,
}
READ = NUMPY | {"C128": np.complex128}  # with the one that safetensors lacks
NAMES = {np.dtype(kind): name for name, kind in NUMPY.items()}
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
WITH_NAN = [name for name in NUMPY if name[0] in "FC" and name not in PACKED_BITS] + ["BF16"]
COMMAND = [sys.executable, "-m", "tensorcheck"]


def weights(shape, dtype="F32", seed=0):
    """Random finite values that use a good part of the dtype's range."""
    random, kind = np.random.default_rng(seed), READ[dtype]
    if dtype == "BOOL":
        return random.random(shape) < 0.5
    if dtype[0] in "UI":
        return random.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind, endpoint=True)
    x = random.standard_normal(shape)
    if dtype[0] == "C":
        x = x + 1j * random.standard_normal(shape)
    return np.asarray(np.abs(x) + 1e-3 if dtype == "F8_E8M0" else x).astype(kind)


def planted(x, where, value):
    x = x.copy()
    x[where] = value
    return x


def data_of(x):
    bits = PACKED_BITS.get(NAMES[x.dtype])
    if bits is None:
        return x.tobytes()
    each = np.unpackbits(x.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return np.packbits(each, bitorder="little").tobytes()


def frame(header, data=b"", misalign=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    return len(text).to_bytes(8, "little") + text + data


def pack(tensors, misalign=0):
    header, parts, size = {}, [], 0
    for name, x in tensors.items():
        parts.append(data_of(x))
        start, size = size, size + len(parts[-1])
        header[name] = {"dtype": NAMES[x.dtype], "shape": x.shape, "data_offsets": [start, size]}
    return frame(header, b"".join(parts), misalign)


def save(path, tensors, misalign=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack(tensors, misalign))
    return path


def save_shards(folder, shards, stem="model", index="model.safetensors.index.json", first=1):
    """Each of `shards` is one file's tensors. Returns the files' paths."""
    paths = [folder / f"{stem}-{first + i:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    homes = {name: save(path, tensors).name for path, tensors in zip(paths, shards, strict=True) for name in tensors}
    if index:
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return paths


def lengthen(file, size):
    if sys.platform == "win32" and size > 1 << 28:
        pytest.skip("Windows would write all those zeros")
    file.truncate(size)


def save_sparse(path, dtype, count, patches=()):
    """One tensor of zeros that takes no room on the disk, but for the values at some positions."""
    width = np.dtype(NUMPY[dtype]).itemsize
    header = frame({"x": {"dtype": dtype, "shape": [count], "data_offsets": [0, count * width]}})
    with path.open("wb") as file:
        file.write(header)
        lengthen(file, len(header) + count * width)
        for position, value in patches:
            file.seek(len(header) + position * width)
            file.write(np.array(value, NUMPY[dtype]).tobytes())
    return path


def run(*arguments, cwd=None, env=None, input="", encoding="utf-8"):
    """Runs the command in this process. The options and the result are those of `subprocess.run`."""
    arguments = [str(argument) for argument in arguments]
    status, output, errors = run_command(arguments, input.encode(encoding), cwd, env)
    return subprocess.CompletedProcess(arguments, status, output.decode(encoding), errors.decode(encoding))


def run_process(*arguments, **options):
    """Runs the command in a new process, for a test of pipes, limits, imports, or settings that are read only once."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": TIMEOUT_SECONDS} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], **options)


def seal(path, *options):
    done = run("seal", path, *options)
    assert "\nsealed" in f"\n{done.stdout}", done.stdout + done.stderr
    return path


def mismatches(target, **options):
    """The name of the file and of the tensor, for each checksum that fails."""
    findings = tensorcheck.scan(target, **options).findings
    return [(os.path.basename(f.path), f.tensor) for f in findings if f.rule == "checksum-mismatch"]


def bytes_read(work):
    """What this process reads from files during the work, once it has done it before."""

    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs Linux's count of the bytes read")

    def so_far():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    work()
    before = so_far()
    work()
    return so_far() - before


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"bare {word} in JSON")

    return json.loads(text, parse_constant=refuse)


def run_json(*arguments, status=0):
    done = run(*arguments, "--format", "json")
    assert done.returncode == status, done.stderr
    return strict_json(done.stdout)


def assert_refused(done, *words):
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert all(word in done.stderr or word.replace("/", os.sep) in done.stderr for word in words), done.stderr


def on_a_full_disk():
    """For `preexec_fn`: no file can grow past 64 KiB."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))


def alarms(target, **options):
    """The errors and warnings of a scan, as "severity rule"."""
    report = tensorcheck.scan(target, **options)
    assert report.verdict != "incomplete", report.not_checked
    return sorted({f"{f.severity} {f.rule}" for f in report.findings if f.severity != "note"})


def essence(report, top):
    """What must not depend on how the files were reached."""

    def inside(path):
        return path.removeprefix(str(top)).replace(os.sep, "/")

    files = [(inside(file.path), file.bytes, file.tensors) for file in report.files]
    findings = [(inside(f.path), f.rule, f.severity, f.tensor, f.index, f.message) for f in report.findings]
    return report.verdict, files, findings


def gaps(report):
    return [item.reason for item in report.not_checked if item.blocking]


def run_without(module, *arguments, setup="pass"):
    script = f"import sys; sys.modules[{module!r}] = None; {setup}; from tensorcheck.__main__ import main; main()"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, encoding="utf-8")
