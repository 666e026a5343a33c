"""Holds every way of reading a folder to a plain scan of it, and runs the other commands on it.

Usage, from the repository's root: python -m scripts.sweeps.ways FOLDER...

The folders that the tests leave behind are a broad corpus of sound and damaged files:

    pytest --basetemp corpus tests/formats tests/checkpoints tests/rules tests/encodings
    python -m scripts.sweeps.ways corpus/*
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tests.archives import files_in
from tests.files import run
from tests.servers import Dask, GoogleStorage

MOST_BYTES, MOST_FILES = 20 << 20, 100
FORMATS = "text", "html", "csv", "junit", "sarif", "github", "jsonl"


def contents(folder: Path) -> dict[str, bytes] | None:
    """Gives the files of a small folder that has no links or devices."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    if folder.is_symlink() or not 0 < len(paths) <= MOST_FILES or any(p.is_symlink() or not p.is_file() for p in paths):
        return None
    if sum(path.stat().st_size for path in paths) > MOST_BYTES:
        return None
    return files_in(folder)


def scanned(*arguments: object) -> dict[str, object]:
    """Gives what must not depend on how the files were read."""
    done = run("scan", *arguments, "--no-config", "--format", "json")
    report = json.loads(done.stdout or "{}")
    return {
        "crash": done.stderr[-300:] if "Traceback" in done.stderr else None,
        "status": done.returncode,
        "findings": sorted(f"{f['severity']} {f['rule']} {f['tensor']}" for f in report.get("findings", ())),
        "tensors": sorted(json.dumps(file["tensors"]) for file in report.get("files", ())),
    }


def differences(folder: Path, files: dict[str, bytes], scratch: Path, dask: Dask, web: GoogleStorage) -> Iterator[str]:
    web.files, web.replies = {f"{folder.name}/{name}": data for name, data in files.items()}, []
    web.files |= {f"{path.relative_to(folder.parent).as_posix()}/": b"" for path in folder.rglob("*") if path.is_dir()}
    shutil.copytree(folder, scratch / "new" / folder.name, copy_function=shutil.copyfile)  # zip takes no early dates
    cached = folder, "--cache", scratch / "cache"
    ways = {
        "one thread": (folder, "--threads", 1),
        "a cluster": (folder, "--scheduler", dask.address),
        "a cold cache": cached,
        "a warm cache": cached,
        "a bucket": (f"gs://models/{folder.name}",),
    }
    for kind in ("tar", "gztar", "zip"):
        ways[kind] = (shutil.make_archive(str(scratch / "archive"), kind, scratch / "new", folder.name),)
    plain = scanned(folder)
    for way, arguments in ways.items():
        found = scanned(*arguments)
        if parts := [part for part in plain if found[part] != plain[part]]:
            yield f"{way}: {parts[0]} {str(found[parts[0]])[:300]}, and not {str(plain[parts[0]])[:300]}"


def crashes(folder: Path, scratch: Path) -> Iterator[str]:
    copy = shutil.copytree(folder, scratch / "copy")
    commands = [
        *(("scan", folder, "--cast", "fp16", "--format", name) for name in FORMATS),
        ("scan", folder, "--like", copy),
        ("scan", folder, "--header-only"),
        *((name, folder, "--format", kind) for name in ("show", "timeline") for kind in ("text", "json", "html")),
        *(("diff", folder, copy, "--format", kind) for kind in ("text", "json", "html")),
        ("kl", folder, copy, "--input", "histogram"),
        ("norm", folder, "--decoded"),
        ("unscale", folder, scratch / "unscaled.safetensors", "--scale", 2),
        ("repair", folder, scratch / "repaired", "--fill", "zero"),
        ("seal", copy, "--force"),
        ("scan", copy, "--verify"),
    ]
    for command in commands:
        errors = run(*command).stderr
        if "Traceback" in errors:
            yield f"{' '.join(map(str, command))}: {errors[-400:]}"


def main() -> int:
    checked = faults = 0
    with ExitStack() as stack:
        dask = Dask(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        dask.add_worker()
        web = stack.enter_context(GoogleStorage())
        stack.callback(web.shutdown)
        os.environ.update(
            STORAGE_EMULATOR_HOST=web.url, FSSPEC_GCS_TOKEN="anon", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
        )
        for folder in (Path(name).absolute() for name in sys.argv[1:]):
            if files := contents(folder):
                with tempfile.TemporaryDirectory() as scratch:
                    found = [*differences(folder, files, Path(scratch), dask, web), *crashes(folder, Path(scratch))]
                if contents(folder) != files:
                    found.append("its files have changed")
                for fault in found:
                    print(f"{folder.name}: {fault}", flush=True)
                checked, faults = checked + 1, faults + len(found)
    print(f"{faults} faults in {checked} folders")
    return int(faults > 0 or not checked)


if __name__ == "__main__":
    sys.exit(main())
