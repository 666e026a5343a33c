"""Pins the checked-out release in a new folder, named for its version. Run `python -m tests.release.pin`."""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import tensorcheck
from tests.release import examples
from tests.release.surface import SURFACES

LINE_LENGTH = 120


def json_text(value, indent="", start=0):
    """JSON in which whatever fits on a line takes one line. `start` is the column at which the value begins."""
    text, inner = json.dumps(value), indent + "  "
    if start + len(text) < LINE_LENGTH or not isinstance(value, dict | list):
        return text
    if isinstance(value, dict):
        heads = [f"{inner}{json.dumps(key)}: " for key in value]
        lines = [head + json_text(item, inner, len(head)) for head, item in zip(heads, value.values(), strict=True)]
    else:
        lines = [inner + json_text(item, inner, len(inner)) for item in value]
    return text[0] + "\n" + ",\n".join(lines) + "\n" + indent + text[-1]


def write_json(path, value):
    path.write_text(json_text(value) + "\n")


def cache_dump(path):
    """The cache as SQL, without its entry's name and digest, which are valid only for the file that was scanned."""
    with closing(sqlite3.connect(path)) as database:
        ((table,),) = database.execute("SELECT sql FROM sqlite_master WHERE type = 'table'")
        ((record, row_norms),) = database.execute("SELECT quote(CAST(record AS TEXT)), quote(row_norms) FROM files")
    return f"{table};\nINSERT INTO files (record, row_norms) VALUES (\n  CAST({record} AS BLOB),\n  {row_norms}\n);\n"


def pin(release, scratch):
    for name, describe in SURFACES.items():
        write_json(release / f"{name}.json", describe())

    examples.write_examples(scratch)
    outputs = {name: examples.describe_group(lines, scratch) for name, lines in examples.GROUPS.items()}
    write_json(release / "outputs.json", outputs)

    (release / "report.json").write_text(examples.scan_report(examples.CACHE_SCAN, scratch))
    (release / "cache.sql").write_text(cache_dump(scratch / "cache" / "measurements-1.sqlite"))
    shutil.copy(scratch / "cached.safetensors", release)

    (release / "policy.toml").write_text(examples.POLICY)
    (scratch / "tensorcheck.toml").write_text(examples.POLICY)
    report = json.loads(examples.scan_report(examples.POLICY_SCAN, scratch))
    write_json(release / "policy-effects.json", examples.effects_of(report))


def main():
    folder = Path(__file__).parent / tensorcheck.__version__
    if folder.exists():
        sys.exit(f"Release {folder.name} is pinned already, and what a release promised does not change.")
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as scratch:
        pin(Path(release), Path(scratch))
        folder.mkdir()  # Only now, so that a failure leaves no partial folder.
        for path in Path(release).iterdir():
            shutil.copy(path, folder)


if __name__ == "__main__":
    main()
