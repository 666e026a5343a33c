"""Saves of `torch.distributed.checkpoint` by two real ranks."""

import fcntl
import os
import shutil
import subprocess
import sys

import pytest
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorcheck
from tensorcheck.formats import pytorch
from tests.files import alarms, essence, run, run_json, save, seal
from tests.formats.save_ranks import state
from tests.saves import ABOUT_VALUES, assert_commands_agree, assert_holds, damaged, flip, large_values, tensors_of
from tests.servers import Web

ARRAYS = {name: x for name, (x, _) in state().items()}
KINDS = ["native", "inner", "pieces", "by_rank"]


@pytest.fixture(scope="session")
def saves(run_folder, pytestconfig):
    with (run_folder / "ranks.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (folder := run_folder / "ranks").exists():
            folder.mkdir()
            command = [sys.executable, "-m", "tests.formats.save_ranks", folder]
            subprocess.run(
                command, check=True, cwd=pytestconfig.rootpath, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            )
    return folder


@pytest.fixture
def copy_of(saves, tmp_path):
    return lambda kind: shutil.copytree(saves / kind, tmp_path / kind)


def problems(folder):
    return [(f.rule, f.problem) for f in tensorcheck.scan(folder, ignore=["dead-rows"]).findings]


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_join_into_whole_tensors(saves, kind, device):
    report = tensorcheck.scan(saves / kind, device=device)
    assert_holds(report, ARRAYS | ({"norm.weight#__1_0.distcp": ARRAYS["norm.weight"]} if kind == "by_rank" else {}))
    assert [(f.rule, f.problem.endswith("ids 198-203")) for f in report.findings] == [("dead-rows", True)]
    assert sum(file.bytes for file in report.files) == sum(file.stat().st_size for file in (saves / kind).iterdir())
    assert run("scan", "--strict", "--ignore", "dead-rows", saves / kind).returncode == 0


def test_nested_state_and_other_objects(saves):
    found = tensors_of(tensorcheck.scan(saves / "nested"))
    assert found.keys() == {"extra.list.0", *(f"model.{name}" for name in ARRAYS)}


@pytest.mark.parametrize("axis", [0, 1])
def test_every_command_gives_what_it_does_for_safetensors(saves, tmp_path, device, axis):
    twin = save(tmp_path / "twin", {"w": large_values()})
    assert_commands_agree(saves / f"large{axis}", twin, tmp_path / "out.safetensors", device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_diff_with_the_consolidated_export(saves, tmp_path, kind):
    dcp_to_torch_save(saves / "native", export := tmp_path / "model.pt")
    report = run_json("diff", saves / kind, export)
    assert (len(report["tensors"]), report["rel_l2"]) == (len(ARRAYS), 0)


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("native", ".metadata"),
        ("native", "__0_0.distcp"),
        ("native", "__1_0.distcp"),
        ("inner", "__1_0.distcp"),
        ("by_rank", "__0*"),
        ("by_rank", "__1*"),
        ("by_rank", "__1.metadata"),
        ("pieces", "shard-00001-*"),
    ],
)
def test_a_lost_file(copy_of, kind, lost):
    for file in (folder := copy_of(kind)).glob(lost):
        file.unlink()
    assert {rule for rule, _ in problems(folder)} == {"missing-shard"}


def test_a_file_that_the_metadata_does_not_name_is_listed(copy_of):
    folder = copy_of("native")
    shutil.copy(folder / "__1_0.distcp", folder / "__2_0.distcp")
    report = tensorcheck.scan(folder, ignore=["dead-rows"])
    assert (report.verdict, [gap.reason.partition(":")[0] for gap in report.not_checked]) == ("pass", ["__2_0.distcp"])


@pytest.mark.parametrize("other", ["zarr.json", "0.metadata"])
def test_two_formats_that_claim_one_folder_are_both_read(copy_of, other):
    folder = copy_of("native")
    (folder / other).write_bytes(b"damaged")
    report = tensorcheck.scan(folder, ignore=["dead-rows"])
    assert (report.verdict, tensors_of(report).keys()) == ("fail", ARRAYS.keys())


def test_a_lost_last_rank_that_no_file_can_show(copy_of, saves):
    next((folder := copy_of("pieces")).glob("shard-00002-*")).unlink()
    assert any("last rank" in gap.reason for gap in tensorcheck.scan(folder).not_checked)
    assert not tensorcheck.scan(folder, like=saves / "native").passed


@pytest.mark.parametrize(
    ("kind", "file"), [("native", "__1_0.distcp"), ("inner", "__1_0.distcp"), ("native", ".metadata")]
)
def test_a_file_that_was_cut(copy_of, kind, file):
    path = copy_of(kind) / file
    os.truncate(path, path.stat().st_size - 100)
    assert [rule for rule, _ in problems(path.parent)] == ["truncated"]


@pytest.mark.parametrize("name", ["layers.0.weight", "layers.2.weight", "columns.weight"])
def test_a_flipped_bit_names_its_tensor_and_its_file(copy_of, device, name):
    rank = copy_of("native") / "__1_0.distcp"
    flip(rank, rank.read_bytes().index(ARRAYS[name][-1, -3:].tobytes()))
    (finding,) = tensorcheck.scan(rank.parent, device=device, ignore=["dead-rows"]).findings
    assert (finding.rule, finding.tensor, finding.path) == ("checksum-mismatch", name, str(rank))


@pytest.mark.parametrize("kind", KINDS)
def test_a_seal_names_each_damaged_rank_once(copy_of, kind):
    folder = seal(copy_of(kind), "--force")
    assert tensorcheck.scan(folder).checkpoints[0].compared == (f"the seal: {len(os.listdir(folder)) - 1} files",)
    flip(rank := max([*folder.glob("*.distcp"), *folder.glob("*.safetensors")]), rank.stat().st_size // 2)
    found = [finding for finding in tensorcheck.scan(folder).findings if "seal" in finding.problem]
    assert {finding.path for finding in found} == {str(rank)}
    assert len(set(found)) == len(found)
    assert any(finding.tensor for finding in found)


def test_chunks_of_one_shape_are_parsed_once(saves, monkeypatch):
    parsed, read_part = [], pytorch.read_part
    monkeypatch.setattr(pytorch, "read_part", lambda part, name: parsed.append(name) or read_part(part, name))
    tensorcheck.scan(saves / "native")
    assert [name for name in parsed if name.startswith("layers")] == ["layers.0.weight"]


def test_a_chunk_that_is_only_compared_is_judged_as_one_that_is_parsed(copy_of):
    rank = copy_of("native") / "__1_0.distcp"
    whole, values = rank.read_bytes(), ARRAYS["layers.1.weight"][20:].tobytes()
    start, distance = whole.index(values), whole.index(values) - whole.index(ARRAYS["layers.0.weight"][20:].tobytes())
    first = (other := rank.with_name("__0_0.distcp")).read_bytes().index(ARRAYS["layers.0.weight"][:20].tobytes())
    lead = start - whole.rindex(b"PK\3\4", 0, whole.rindex(b"data.pkl", 0, start))
    for place in range(-lead, distance - lead, 7):
        verdicts = []
        for file, offset in (rank, start), (other, first):
            flip(file, offset + place)
            verdicts.append(tensorcheck.scan(rank.parent, ignore=["dead-rows"]).verdict)
            flip(file, offset + place)
        assert verdicts[0] == verdicts[1], place


def test_a_named_rank_stands_for_its_save(saves):
    for name in "__1_0.distcp", ".metadata":
        assert_holds(tensorcheck.scan(saves / "native" / name), ARRAYS)


def test_at_a_url(saves):
    with Web() as web:
        web.files |= {file.name: file.read_bytes() for file in (saves / "native").iterdir()}
        remote = tensorcheck.scan(f"{web.url}/.metadata")
        web.shutdown()
    assert essence(remote, web.url)[1] == essence(tensorcheck.scan(saves / "native"), saves / "native")[1]


def test_the_cache_sees_a_change_in_any_rank(copy_of, tmp_path):
    rank, options = copy_of("native") / "__1_0.distcp", {"cache": tmp_path / "cache", "ignore": ["dead-rows"]}
    assert [tensorcheck.scan(rank.parent, **options).files[0].cached for _ in range(2)] == [False, True]
    flip(rank, rank.read_bytes().index(ARRAYS["layers.1.weight"][-1].tobytes()))
    assert alarms(rank.parent, **options) == ["error checksum-mismatch"]


def test_a_report_does_not_replace_a_file_of_the_save(copy_of):
    for file in (folder := copy_of("native")).iterdir():
        before = file.read_bytes()
        assert (run("scan", folder, "-o", file).returncode, file.read_bytes()) == (2, before)
        assert (run("unscale", folder, file, "--scale", 2).returncode, file.read_bytes()) == (2, before)


def test_metadata_that_passes_after_random_damage_describes_the_same_values(copy_of):
    path, failures = copy_of("native") / ".metadata", 0
    expected = sorted((x.size, float(x.max())) for x in ARRAYS.values())
    for data in damaged(path.read_bytes(), 600):
        path.write_bytes(data)
        report = tensorcheck.scan(path.parent, ignore=[*ABOUT_VALUES, "dead-rows"])
        failures += not report.passed
        if report.passed:
            assert sorted((tensor.count, tensor.max) for tensor in tensors_of(report).values()) == expected
    assert failures > 300


def test_a_finding_names_the_rank_that_holds_its_value(saves):
    findings = tensorcheck.scan(saves / "large1").findings
    assert [(f.index, os.path.basename(f.path)) for f in findings if f.rule == "nan"] == [((7, 1700), "__1_0.distcp")]
    assert sum(file["bytes"] for file in run_json("show", saves / "large1")["files"]) > large_values().nbytes


def test_a_rank_that_is_skipped(saves):
    report = tensorcheck.scan(saves / "native", skip_files=["__1_*"])
    assert [os.path.basename(gap.path) for gap in report.not_checked] == ["__1_0.distcp"]
    assert "lm_head.weight" not in tensors_of(report)
