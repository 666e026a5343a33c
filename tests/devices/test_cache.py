import os
import shutil
import subprocess
import sys

import pytest

from tensorcheck.devices.runtime import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORCHECK_CACHE_DIR", str(tmp_path / "cache"))
    assert cache.fetch("kernel", lambda: b"first") == b"first"
    return tmp_path / "cache"


def fetch_again(identity="kernel"):
    return cache.fetch(identity, lambda: b"rebuilt")


def test_an_entry_is_reused_and_private(folder):
    assert (fetch_again(), fetch_again("other")) == (b"first", b"rebuilt")
    assert sys.platform == "win32" or {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"first", b"fir5t")),
        pytest.param(lambda entry: entry.chmod(0o666), marks=pytest.mark.unix),
    ],
    ids=["empty", "cut", "changed", "writable by others"],
)
def test_a_doubtful_entry_is_a_miss_and_is_replaced(folder, damage):
    damage(*folder.iterdir())
    assert fetch_again() == b"rebuilt"
    assert cache.fetch("kernel", lambda: b"third") == b"rebuilt"


@pytest.mark.unix
def test_another_users_entry_is_a_miss(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert fetch_again() == b"rebuilt"


def test_an_entry_under_anothers_name_is_a_miss(folder):
    (first,) = folder.iterdir()
    cache.fetch("other", lambda: b"second")
    (second,) = set(folder.iterdir()) - {first}
    second.replace(first)
    assert fetch_again() == b"rebuilt"


def test_without_a_writable_folder_the_code_is_still_built(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORCHECK_CACHE_DIR", str(tmp_path / "file/cache"))
    assert fetch_again() == b"rebuilt"
    assert "set TENSORCHECK_CACHE_DIR" in caplog.text


def test_an_edit_or_a_numba_setting_is_a_miss(tmp_path, folder):
    shutil.copytree(cache.PACKAGE, tmp_path / "tensorcheck")

    def fetched(**environment):
        script = (
            "from tensorcheck.devices.runtime import cache; print(cache.fetch('kernel', lambda: b'rebuilt').decode())"
        )
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True).strip()

    assert (fetched(), fetched(NUMBA_CPU_NAME="haswell")) == ("first", "rebuilt")
    with (tmp_path / "tensorcheck/formulas/statistics.py").open("a") as source:
        source.write("\n")
    assert fetched() == "rebuilt"
