"""Holds the code to the promises of each release, which pin.py recorded in the folders beside this file.

A failure here means that a user's program or stored file would break. Mend the code, and leave the folders as they are.
"""

import hashlib
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import jsonschema
import pytest

from tests.release import examples
from tests.release.surface import ROOT, SURFACES, losses

RELEASES = sorted(path for path in Path(__file__).parent.glob("[0-9]*") if path.is_dir())


def pinned(release, name):
    return json.loads((release / f"{name}.json").read_text())


def scan_with_the_rules_of(release, arguments, folder):
    """Leaves out the findings of later rules, which are additions."""
    report, rules = json.loads(examples.scan_report(arguments, folder)), pinned(release, "rules")
    return report | {key: [item for item in report[key] if item["rule"] in rules] for key in ("findings", "suppressed")}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    examples.write_examples(tmp_path)
    return tmp_path


def test_the_first_release_is_pinned():
    assert "0.1.0" in [release.name for release in RELEASES]


@pytest.mark.parametrize("surface", SURFACES)
def test_the_surface_has_lost_nothing(release, surface):
    assert list(losses(pinned(release, surface), SURFACES[surface]())) == []


@pytest.mark.parametrize(
    ("release", "group"),
    [
        pytest.param(release, group, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, group in pinned(release, "outputs").items()
    ],
)
def test_commands_keep_their_exit_statuses_and_fields(release, group, folder):
    assert list(losses(group, examples.describe_group(group["statuses"], folder))) == []


@pytest.mark.parametrize("name", ["tensorcheck.toml", "pyproject.toml"])
def test_a_stored_policy_has_the_same_effects(release, name, folder):
    policy = (release / "policy.toml").read_text()
    (folder / name).write_text(examples.in_pyproject(policy) if name == "pyproject.toml" else policy)
    report = scan_with_the_rules_of(release, examples.POLICY_SCAN, folder)
    assert report["policy"] == name
    assert examples.effects_of(report) == pinned(release, "policy-effects")


def test_a_stored_report_fits_the_schema(release):
    jsonschema.validate(pinned(release, "report"), json.loads((ROOT / "docs" / "scan.schema.json").read_text()))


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
def test_a_stored_cache_gives_the_same_report(release, values, folder):
    """Once the values are erased, only the cache can supply the statistics, the row norms and the matches."""
    checkpoint = folder / "cached.safetensors"
    shutil.copyfile(release / checkpoint.name, checkpoint)
    if values == "erased":
        erase_values(checkpoint)
    restore_cache(release, checkpoint, folder / "cache")

    before, after = pinned(release, "report"), scan_with_the_rules_of(release, examples.CACHE_SCAN, folder)
    assert [file["cached"] for file in after["files"]] == [True]
    for old, new in zip(before["files"][0]["tensors"], after["files"][0]["tensors"], strict=True):
        assert {field: new[field] for field in old} == old
    assert examples.effects_of(after) == examples.effects_of(before)
    assert list(losses(figures_in(before), figures_in(after))) == []
