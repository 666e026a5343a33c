"""What the tests of `repair` share."""

import numpy as np

from tests.files import run_json


def repair(given, out, *options, status=0):
    """Runs it, and checks that the input is as it was and that no draft is left."""
    before = snapshot(given)
    report = run_json("repair", given, out, *options, status=status)
    assert snapshot(given) == before
    assert not list(out.parent.glob(".tensorcheck-*"))
    return report


def snapshot(path):
    """The bytes of a file, or of each file below a folder."""
    if not path.is_dir():
        return path.read_bytes() if path.exists() else None
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def actions(report):
    return [change["action"] for change in report["changes"]]


def alarms(report):
    return sorted({f"{f['severity']} {f['rule']}" for f in report["findings"] if f["severity"] != "note"})


def reasons(report):
    return " | ".join(left["reason"] for left in report["unmended"])


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


def differing(a, b):
    """The offsets at which two files of one size differ."""
    return np.flatnonzero(np.fromfile(a, np.uint8) != np.fromfile(b, np.uint8))
