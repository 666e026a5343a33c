"""Files that Paddle wrote, beside the values that it loaded from them. scripts/fixtures/paddle_files.py makes both."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorcheck
from tests.files import NUMPY, alarms, run_json, save
from tests.oracle import assert_statistics
from tests.saves import ABOUT_VALUES, damaged, tensors_of

FIXTURES = Path(__file__).parent / "fixtures/paddle"
EXPECTED = dict(np.load(FIXTURES / "expected.npz"))
FILES = sorted({key.partition("/")[0] for key in EXPECTED})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "paddle")


@pytest.mark.parametrize("file", FILES)
def test_the_statistics_are_those_of_what_paddle_loads(file, device):
    report = tensorcheck.scan(FIXTURES / file, device=device, strict=True)
    expected = {key.partition("/")[2]: x for key, x in EXPECTED.items() if key.startswith(f"{file}/")}
    assert (report.passed, report.findings, tensors_of(report).keys()) == (True, (), expected.keys())
    for name, found in tensors_of(report).items():
        assert_statistics(found, expected[name].astype(NUMPY[found.dtype]))


@pytest.mark.parametrize("file", FILES)
def test_a_file_that_ends_anywhere_is_an_error(folder, file):
    whole = (path := folder / file).read_bytes()
    for size in *range(30, len(whole), 23), len(whole) - 1:
        path.write_bytes(whole[:size])
        assert alarms(path) == ["error truncated"], size


def test_without_its_program_the_tensors_are_numbered(folder):
    (folder / "inference.json").unlink()
    report = tensorcheck.scan(folder / "inference.pdiparams")
    assert (report.passed, list(tensors_of(report))[:2]) == (True, ["0", "1"])
    assert "the tensors' names" in report.not_checked[0].reason


def test_a_program_with_an_infinite_shape_is_not_used(folder):
    parameter = {"#": "p", "A": [0, 1, 1, "w"], "O": {"TT": {"D": [{}, [float("inf")]]}}}
    (folder / "inference.json").write_text(json.dumps({"program": {"regions": [{"blocks": [{"ops": [parameter]}]}]}}))
    assert "cannot be read as a program" in tensorcheck.scan(folder / "inference.pdiparams").not_checked[0].reason


def test_diff_of_two_protocols():
    assert run_json("diff", FIXTURES / "protocol2.pdparams", FIXTURES / "protocol3.pdparams")["rel_l2"] == 0


@pytest.mark.parametrize("file", ["protocol2.pdparams", "model.pdopt", "legacy.pdiparams", "legacy.pdmodel"])
def test_random_damage_gives_a_verdict(folder, file):
    path, verdicts = folder / file, set()
    scanned = folder / file.replace("pdmodel", "pdiparams")
    for data in damaged(path.read_bytes(), 400):
        path.write_bytes(data)
        verdicts.add(tensorcheck.scan(scanned, ignore=ABOUT_VALUES).verdict)
    assert verdicts >= {"pass", "fail"}


def test_a_nan_in_the_optimizer_fails_the_save(tmp_path):
    shutil.copy(FIXTURES / "model.pdparams", tmp_path)
    pytest.importorskip("numpy._core", reason="NumPy 2 wrote the pickle")
    state = pickle.loads((FIXTURES / "model.pdopt").read_bytes())
    name = next(name for name in state if "moment1" in name)
    state[name] = np.full_like(state[name], np.nan)
    (tmp_path / "model.pdopt").write_bytes(pickle.dumps(state, 4))
    (checkpoint,) = tensorcheck.scan(tmp_path).checkpoints
    assert [(finding.rule, finding.tensor) for finding in checkpoint.findings] == [("nan", name)]


@pytest.fixture
def ranks(tmp_path):
    return shutil.copytree(FIXTURES.with_name("paddle_ranks"), tmp_path / "save")


def test_the_pieces_of_a_distributed_save_are_joined(ranks, path):
    whole = {"weight": np.arange(1, 33, dtype="f").reshape(8, 4) / 32, "bias": np.arange(1, 5, dtype="f")}
    assert tensorcheck.scan(ranks, strict=True).passed
    assert tensorcheck.diff(ranks, save(path, whole)).passed


@pytest.mark.parametrize("file", ["0.metadata", "0_0.distcp", "1_0.distcp"])
def test_a_distributed_save_with_a_file_that_is_lost_or_cut(ranks, file):
    whole = (ranks / file).read_bytes()
    for size in range(0, len(whole), 7):
        (ranks / file).write_bytes(whole[:size])
        assert tensorcheck.scan(ranks).verdict == "fail"
    (ranks / file).unlink()
    assert [finding.rule for finding in tensorcheck.scan(ranks).findings] == ["missing-shard"]


def test_a_distributed_save_whose_metadata_has_a_number_for_a_name(ranks):
    whole = (path := ranks / "0.metadata").read_bytes()
    path.write_bytes(whole.replace(pickle.SHORT_BINUNICODE + b"\x04bias", pickle.BININT1 + b"\x05"))
    assert alarms(ranks) == ["error bad-header"]
