"""What users stored with an earlier release still works: a policy, a JSON report and a cache.

Mend the code, and leave the stored files as they are. tests/formats/test_seal.py holds a stored seal.
"""

import hashlib
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing

import jsonschema
import pytest

from tests.files import run
from tests.release.examples import HERE, MANUAL, ROOT, write_examples

RULES = " ".join(MANUAL["rules"].values()).split()


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def release(request):
    """The folder of a release's cache, with the file that it measured and the report of that scan."""
    return HERE / request.param


def scan(folder, *arguments):
    """Gives the report without the findings of later rules, which are additions."""
    done = run("scan", *arguments, "--format", "json", cwd=folder)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    return report | {key: [item for item in report[key] if item["rule"] in RULES] for key in ("findings", "suppressed")}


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


@pytest.mark.parametrize("name", ["tensorcheck.toml", "pyproject.toml"])
def test_a_stored_policy_has_the_same_effects(name, tmp_path):
    write_examples(tmp_path)
    policy = (HERE / "policy.toml").read_text()
    if name == "pyproject.toml":
        policy = "[tool.tensorcheck]\n" + re.sub(r"^(\[+)", r"\1tool.tensorcheck.", policy, flags=re.MULTILINE)
    (tmp_path / name).write_text(policy)
    report = scan(tmp_path, "governed.safetensors")
    assert report["policy"] == name
    assert effects_of(report) == json.loads((HERE / "policy-effects.json").read_text())


def test_a_stored_report_fits_the_schema(release):
    schema = json.loads((ROOT / "docs" / "scan.schema.json").read_text())
    jsonschema.validate(json.loads((release / "report.json").read_text()), schema)


def restore_cache(release, checkpoint, cache):
    """Gives the release's entry the name and the digest that the release would have given it for this file."""
    status, name = checkpoint.stat(), os.path.realpath(checkpoint)
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache.mkdir()
    with closing(sqlite3.connect(cache / "measurements-1.sqlite", isolation_level=None)) as database:
        database.executescript((release / "cache.sql").read_text())
        ((record, row_norms),) = database.execute("SELECT record, row_norms FROM files")
        digest = hashlib.sha256(json.dumps([name, stamp, len(record)]).encode() + record + row_norms).digest()
        database.execute("UPDATE files SET name = ?, digest = ?", (os.fsencode(name), digest))


def erase_values(checkpoint):
    content = checkpoint.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    checkpoint.write_bytes(content[:header_end].ljust(len(content), b"\0"))


def figures_in(report):
    """The numbers in each finding's first sentence, which is where the counts of matches and the dead rows show."""
    return {
        f"{finding['rule']} in {finding['tensor']}": re.findall(r"\d+", finding["message"].partition(". ")[0])
        for finding in report["findings"]
    }


@pytest.mark.parametrize("values", ["intact", "erased"])
def test_a_stored_cache_gives_the_same_report(release, values, tmp_path):
    """Once the values are erased, only the cache can supply the statistics, the row norms and the matches."""
    checkpoint = tmp_path / "cached.safetensors"
    shutil.copyfile(release / checkpoint.name, checkpoint)
    if values == "erased":
        erase_values(checkpoint)
    restore_cache(release, checkpoint, tmp_path / "cache")

    before = json.loads((release / "report.json").read_text())
    after = scan(tmp_path, checkpoint.name, "--cast", "F16", "--cache", "cache", "--no-config")
    assert [file["cached"] for file in after["files"]] == [True]
    for old, new in zip(before["files"][0]["tensors"], after["files"][0]["tensors"], strict=True):
        assert {field: new[field] for field in old} == old
    assert effects_of(after) == effects_of(before)
    for finding, figures in figures_in(before).items():
        assert set(figures) <= set(figures_in(after)[finding]), finding
