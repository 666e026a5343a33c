"""Weights in zip archives, tar archives and compressed files."""

import gzip
import hashlib
import io
import json
import os
import random
import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.commands.timeline.arrivals import stamps_of
from tensorcheck.commands.timeline.saves import find_saves
from tensorcheck.formats import archives, limits
from tensorcheck.formats.containers import MAX_MEMBERS
from tensorcheck.storage import inflated
from tests.archives import ENDINGS, files_in, flip, write_archive
from tests.files import alarms, assert_refused, essence, gaps, pack, planted, run, save, save_shards, seal, weights
from tests.oracle import assert_statistics
from tests.servers import Web

W = {"fc.weight": weights((300, 200)), "fc.bias": weights(200), "norm.weight": weights(200, "BF16")}
BAD = W | {"fc.weight": planted(W["fc.weight"], (7, 9), np.nan)}
MODEL = {"model.safetensors": pack(W)}
PICTURES = {f"{number}.jpg": b"\xff\xd8\xff" for number in range(MAX_MEMBERS + 1)}
each_ending = pytest.mark.parametrize("ending", ENDINGS)


def saved(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("ending", ["zip", "deflated.zip", "tar"])
def test_a_store_in_an_archive_gets_the_report_of_its_folder(store, tmp_path, ending):
    files = {name: data for name, data in files_in(store).items() if "large" not in name or "deflated" not in ending}
    path = write_archive(tmp_path / f"all.{ending}", files)
    folder = tensorcheck.scan(store, skip_files=["*large*"] if "deflated" in ending else [])
    assert essence(tensorcheck.scan(path), path) == essence(folder, store)


@each_ending
def test_values_are_read_and_nothing_is_extracted(tmp_path, ending):
    path = write_archive(tmp_path / f"a.{ending}", {"code/run.py": b"pass", "out/model.safetensors": pack(BAD)})
    report = tensorcheck.scan(tmp_path)
    (finding,), (file,) = report.findings, report.files
    assert (finding.rule, finding.index, finding.path) == ("nan", (7, 9), str(path / "out/model.safetensors"))
    for tensor in file.tensors:
        assert_statistics(tensor, BAD[tensor.name])
    assert (os.listdir(tmp_path), inflated._copies) == ([path.name], {})


@each_ending
def test_a_pytorch_file_in_an_archive(tmp_path, ending):
    x = torch.from_numpy(W["fc.weight"])
    path = write_archive(tmp_path / f"a.{ending}", {"model_weights.ckpt": saved({"a": x, "turned": x.T, "row": x[5]})})
    report = tensorcheck.scan(path)
    assert report.passed
    for tensor, expected in zip(report.files[0].tensors, (x, x.T, x[5]), strict=True):
        assert_statistics(tensor, expected.numpy())


def test_an_agent_has_its_optimizer_as_training_state(tmp_path):
    policy = torch.nn.Linear(3, 4)
    members = {"data": b"{}", "policy.pth": saved(policy.state_dict()), "pytorch_variables.pth": saved({})}
    members["policy.optimizer.pth"] = saved(torch.optim.Adam(policy.parameters()).state_dict())
    report = tensorcheck.scan(path := write_archive(tmp_path / "agent.zip", members))
    assert (report.verdict, report.findings, [own.path for own in report.checkpoints]) == ("pass", (), [str(path)])


def test_a_compressed_file_is_its_own_one_member(tmp_path):
    (tmp_path / "model.safetensors.gz").write_bytes(gzip.compress(pack(BAD)))
    assert alarms(tmp_path) == ["error nan"]


@pytest.mark.parametrize("ending", ["zip", "tar.gz"])
def test_documents_and_shards_count(tmp_path, ending):
    save_shards(tmp_path / "m", [{"a.weight": W["fc.weight"]}, {"b.weight": W["fc.weight"]}])
    files = files_in(tmp_path / "m")
    assert alarms(write_archive(tmp_path / f"a.{ending}", files | {"config.json": b"{"})) == ["error bad-config"]
    del files["model-00002-of-00002.safetensors"]
    assert alarms(write_archive(tmp_path / f"b.{ending}", files)) == ["error missing-shard"]


@each_ending
@pytest.mark.parametrize("share", [0.5, 0.999])
def test_one_that_is_cut_short(tmp_path, ending, share):
    path = write_archive(tmp_path / f"model.{ending.removeprefix('deflated.')}", MODEL)
    size = path.stat().st_size if ending != "tar" else len(pack(W)) + 1024  # the rest is padding
    os.truncate(path, int(size * share))
    assert alarms(tmp_path) == alarms(path) == ["error truncated"]


@pytest.mark.parametrize("ending", [ending for ending in ENDINGS if ending not in ("tar", "tar.zst")])
def test_a_flipped_bit_fails_every_command(tmp_path, ending):
    flip(path := write_archive(tmp_path / f"a.{ending}", MODEL), 100_000)
    assert "error checksum-mismatch" in alarms(path)
    for command in ("norm", path), ("diff", path, path):
        done = run(*command)
        assert (done.returncode != 0, "checksum-mismatch" in done.stdout + done.stderr) == (True, True)


def test_a_crc_fails_once_for_a_file_and_covers_its_documents(tmp_path):
    flip(path := write_archive(tmp_path / "a.zip", MODEL), 100_000)
    assert [(finding.rule, finding.tensor) for finding in tensorcheck.scan(path).findings] == [
        ("checksum-mismatch", None)
    ]
    path = write_archive(tmp_path / "b.zip", {"config.json": b'{"eps": 1}'} | MODEL)
    flip(path, path.read_bytes().index(b"1}"))
    assert alarms(path) == ["error checksum-mismatch"]


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    path = write_archive(tmp_path / "a.tar", MODEL | {"second.safetensors": pack(BAD)})
    place = path.read_bytes().index(b"second")
    flip(path, place)
    assert alarms(path) == ["error bad-header"]
    path.write_bytes(path.read_bytes()[:place] + bytes(512) + path.read_bytes()[place + 512 :])
    assert alarms(path) == ["error bad-header"]


@each_ending
def test_weights_after_many_pictures_are_read_if_it_is_named_or_is_named_as_a_model(tmp_path, ending):
    save(tmp_path / "one/model.safetensors", W)
    path = write_archive(tmp_path / f"data.{ending}", PICTURES | {"net.safetensors": pack(BAD)})
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(path)])
    assert alarms(path) == ["error nan"]
    path.rename(tmp_path / f"model.{ending.removeprefix('deflated.')}")
    assert alarms(tmp_path) == ["error nan"]


def test_one_without_weights_that_can_be_read(tmp_path):
    assert_refused(run("scan", write_archive(tmp_path / "a/pictures.zip", PICTURES)), "holds no weights")
    write_archive(tmp_path / "b/lite.tar", {"model.tflite": b"\x1c\0\0\0TFL3" + bytes(99)})
    assert_refused(run("scan", tmp_path / "b"), "a TFLite file")
    save(tmp_path / "b/model.safetensors", W)
    assert tensorcheck.scan(tmp_path / "b").passed


def test_a_pointer_in_the_place_of_a_models_archive(tmp_path):
    (tmp_path / "model.tar.gz").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert alarms(tmp_path) == ["error not-safetensors"]
    other = (tmp_path / "model.tar.gz").rename(save(tmp_path / "model.safetensors", W).with_name("agent.zip"))
    assert [gap.path for gap in tensorcheck.scan(tmp_path).not_checked] == [str(other)]


def test_a_piece_of_an_archive_is_not_called_damaged(tmp_path):
    (tmp_path / "all.tar.part-aa").write_bytes(write_archive(tmp_path / "x.tar", MODEL).read_bytes()[:9000])
    (tmp_path / "x.tar").unlink()
    assert_refused(run("scan", tmp_path), "a piece of an archive")


def test_beside_a_model_it_is_a_copy_which_only_scan_reads(tmp_path):
    own = save(tmp_path / "m/model.safetensors", W)
    write_archive(tmp_path / "m/backup.tar.gz", {"model.safetensors": pack(BAD)})
    assert alarms(own.parent) == ["error nan"]
    assert run("diff", own.parent, own).returncode == 0


@pytest.mark.parametrize("members", [{"../model.safetensors": pack(W)}, {"b.safetensors": "../../model.safetensors"}])
def test_names_and_links_that_lead_out_are_refused(tmp_path, members):
    save(tmp_path / "model.safetensors", W)
    report = tensorcheck.scan(write_archive(tmp_path / "in/side/a.tar", MODEL | members))
    assert (report.verdict, "leads out" in gaps(report)[0], len(report.files)) == ("incomplete", True, 1)


def test_a_link_within_is_followed(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"data.txt": pack(BAD), "m/model.safetensors": "../data.txt"})
    assert [finding.path for finding in tensorcheck.scan(path).findings] == [str(path / "m/model.safetensors")]


def test_a_file_that_was_appended_replaces_a_link(tmp_path):
    path = write_archive(
        tmp_path / "a.tar", MODEL | {"b.safetensors": "model.safetensors", "./b.safetensors": pack(BAD)}
    )
    assert [finding.path for finding in tensorcheck.scan(path).findings] == [str(path / "b.safetensors")]


def test_a_hard_link_keeps_its_bytes_when_its_target_is_replaced(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"a.safetensors": pack(BAD)})
    link = tarfile.TarInfo("b.safetensors")
    link.type, link.linkname = tarfile.LNKTYPE, "a.safetensors"
    with tarfile.open(path, "a") as archive:
        archive.addfile(link)
        archive.add(save(tmp_path / "a.safetensors", W), "a.safetensors")
    assert [finding.path for finding in tensorcheck.scan(path).findings] == [str(path / "b.safetensors")]


def test_a_damaged_member_of_lzma_is_listed(tmp_path):
    save(tmp_path / "model.safetensors", W)
    with zipfile.ZipFile(path := tmp_path / "other.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("a.dat", b"abc")
        archive.writestr("b.dat", b"abc")
    data = bytearray(path.read_bytes())
    data[6] |= archives.SIZE_FOLLOWS  # so that the second member is found through the directory
    data[data.index(b"b.dat") + 9] = 0xFF  # the first of its settings
    path.write_bytes(data)
    assert "show no weights" in tensorcheck.scan(tmp_path).not_checked[0].reason


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names(tmp_path, form):
    name = f"{'é' * 45}/{'b' * 60}.safetensors"
    with tarfile.open(tmp_path / "a.tar", "w", format=form, encoding="utf-8") as archive:
        archive.add(save(tmp_path / "x", W), f"./{name}")
    assert [file.path for file in tensorcheck.scan(tmp_path / "a.tar").files] == [str(tmp_path / "a.tar" / name)]


def test_archives_within_each_other_up_to_the_limit(tmp_path):
    path = write_archive(tmp_path / "model.zip", {"model.safetensors": pack(BAD)})
    for ending in "tar", "deflated.zip":
        path = write_archive(tmp_path / f"model.{ending}", {path.name: path.read_bytes()})
        assert alarms(path) == ["error nan"]
    path = write_archive(tmp_path / "all.tar.gz", {"model.zip": path.read_bytes()})
    assert_refused(run("scan", path), "3 archives within each other")


@pytest.mark.parametrize("ending", ["deflated.zip", "tar.gz", "tar.xz"])
def test_a_bomb_is_refused(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(inflated, "FREE_BYTES", 100_000)
    assert_refused(
        run("scan", write_archive(tmp_path / f"a.{ending}", {"w.safetensors": bytes(5_000_000)})), "inflated bytes"
    )


@pytest.mark.parametrize("ending", ["zip", "tar"])
def test_too_many_members_are_refused(tmp_path, ending):
    count = limits.MAX_FILES // 150
    members = {f"{number}/{'a/' * 180}x.txt": b"" for number in range(count)}
    assert_refused(run("scan", write_archive(tmp_path / f"a.{ending}", members)), "files and folders in an archive")


def test_the_other_commands(tmp_path):
    plain, parts = (
        save(tmp_path / "plain.safetensors", W),
        {"unet/model.safetensors": pack(W), "vae.safetensors": pack(W)},
    )
    a, b = write_archive(tmp_path / "a.tar.gz", parts), write_archive(tmp_path / "b.zip", parts)
    assert run("diff", a, b).returncode == run("diff", a / "vae.safetensors", plain).returncode == 0
    assert run("scan", a, "--like", b).returncode == run("show", b, "unet/fc.bias").returncode == 0
    lacking = write_archive(tmp_path / "c.zip", {"vae.safetensors": pack(W)})
    assert alarms(lacking, like=b) == ["error unlike-reference"]
    assert tensorcheck.norm(a / "unet").total == tensorcheck.norm(plain).total
    assert_refused(run("unscale", a, tmp_path / "out.safetensors", "--scale", 1), "holds several files")
    assert run("unscale", a / "vae.safetensors", tmp_path / "out.safetensors", "--scale", 1).returncode == 0
    assert run("diff", tmp_path / "out.safetensors", plain).returncode == 0
    flip(a, -6)  # in its CRC
    assert_refused(run("scan", a / "vae.safetensors"), "the archive around it is damaged")


def test_a_run_of_archives(tmp_path):
    for step, tensors in (9, W), (10, W), (100, BAD):
        write_archive(tmp_path / f"step-{step}.tar.gz", {"model.safetensors": pack(tensors)})
    done = run("timeline", tmp_path)
    assert (done.returncode, f"last good: {tmp_path / 'step-10.tar.gz'}" in done.stdout) == (1, True)


def test_searching_again_inflates_nothing_and_a_changed_archive_is_seen(tmp_path, monkeypatch):
    for step in range(inflated.MAX_COPIES + 2):
        write_archive(tmp_path / f"step-{step}.tar.gz", {"weights": pack(W)})
    before = list(map(stamps_of, find_saves(str(tmp_path), [])))
    with monkeypatch.context() as patch:
        patch.delattr(inflated, "_inflate")
        assert list(map(stamps_of, find_saves(str(tmp_path), []))) == before
    write_archive(tmp_path / "step-0.tar.gz", {"weights": pack({"other": weights(9)})})
    assert stamps_of(find_saves(str(tmp_path), [])[0]) != before[0]


def test_a_seal_of_an_archive_and_one_within_it(tmp_path):
    path = seal(write_archive(tmp_path / "store/a.tar", MODEL))
    folder = seal(write_archive(tmp_path / "folder/a.tar", MODEL).parent)
    inner = write_archive(tmp_path / "inner.tar", files_in(seal(save(tmp_path / "m/model.safetensors", W).parent)))
    for target, file in (path, path), (folder, folder / "a.tar"), (inner, inner):
        assert alarms(target, verify=True) == []
        flip(file, 100_000)
        assert "error checksum-mismatch" in alarms(target)


def test_verify_needs_a_crc_or_a_sum(tmp_path):
    for ending in "zip", "tar.gz":
        assert alarms(write_archive(tmp_path / f"a.{ending}", MODEL), verify=True) == []
    path = write_archive(tmp_path / "a.tar", MODEL)
    assert tensorcheck.scan(path, verify=True).verdict == "incomplete"
    (tmp_path / "SHA256SUMS").write_text(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  a.tar\n")
    assert alarms(path, verify=True) == alarms(tmp_path, verify=True) == []
    flip(path, 100_000)
    assert "error checksum-mismatch" in alarms(path, verify=True)


def test_repair_leaves_what_is_inside_and_restores_a_sealed_archive(tmp_path):
    bad = write_archive(tmp_path / "bad.tar", {"model.safetensors": pack(BAD)})
    assert run("repair", bad, tmp_path / "copy.tar", "--fill", "zero").returncode == 1
    path = seal(write_archive(tmp_path / "a.tar", MODEL))
    sound = write_archive(tmp_path / "b.tar", MODEL)
    flip(path, 100_000)
    assert run("repair", path, tmp_path / "out.tar", "--from", sound).returncode == 0
    assert (tmp_path / "out.tar").read_bytes() == sound.read_bytes()


def test_the_cache_tells_members_apart(tmp_path):
    path = write_archive(tmp_path / "a.tar", {"a.safetensors": pack(W), "b.safetensors": pack(BAD)})
    first, again = (tensorcheck.scan(path, cache=tmp_path / "cache") for _ in range(2))
    assert ([own.verdict for own in again.checkpoints], essence(again, path)) == (
        ["pass", "fail"],
        essence(first, path),
    )


@pytest.mark.parametrize("ending", ["zip", "deflated.zip", "tar", "tar.gz"])
def test_at_a_url(tmp_path, ending):
    members = {"model.safetensors": pack(BAD), "config.json": json.dumps({"model_type": "any"}).encode()}
    path, web = write_archive(tmp_path / f"a.{ending}", members), Web()
    web.files[path.name], url = path.read_bytes(), f"{web.url}/{path.name}"
    try:
        assert essence(tensorcheck.scan(url), url) == essence(tensorcheck.scan(path), path)
    finally:
        web.shutdown()
        web.server_close()


@pytest.mark.parametrize("ending", ["zip", "deflated.zip", "tar.gz"])
def test_damage_never_passes_with_other_values(tmp_path, ending):
    path, chance = (
        write_archive(tmp_path / f"a.{ending}", {"m.safetensors": pack({"w": weights(40)})}),
        random.Random(0),
    )
    sound, expected = path.read_bytes(), tensorcheck.scan(path).files[0].tensors
    for _ in range(100):
        place = chance.randrange(len(sound))
        path.write_bytes(sound[:place] + chance.randbytes(2) + sound[place + 2 :])
        report = tensorcheck.scan(path)
        assert not report.passed or report.files[0].tensors == expected


def tarred(folder, path, mode="w"):
    with tarfile.open(path, mode) as archive:
        archive.add(folder, folder.name)
    return path


def test_a_tar_archive_whose_later_members_are_zeros(tmp_path):
    for name in "ab":
        save(tmp_path / "models" / name / "model.safetensors", {"fc.weight": weights((99, 99))})
    whole = (path := tarred(tmp_path / "models", tmp_path / "models.tar")).read_bytes()
    with tarfile.open(path) as archive:
        second = archive.getmember("models/b").offset
    path.write_bytes(whole.ljust(1 << 20, b"\0"))  # as with a blocking factor of 2048
    assert tensorcheck.scan(path).passed
    path.write_bytes(whole[:second].ljust(len(whole), b"\0"))
    assert tensorcheck.scan(path).verdict == "fail"


def test_timeline_reads_the_loss_in_archived_saves(tmp_path):
    (tmp_path / "run").mkdir()
    for step in (10, 20):
        folder = save(tmp_path / f"checkpoint-{step}/model.safetensors", {"fc.weight": weights((9, 9))}).parent
        log = [{"step": own, "loss": 1 / own} for own in range(1, step + 1)]
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
        tarred(folder, tmp_path / f"run/checkpoint-{step}.tar.gz", "w:gz")
    assert [step.loss for step in tensorcheck.timeline(tmp_path / "run").steps] == [0.1, 0.05]


def test_repair_takes_values_from_an_archive_and_says_that_it_mends_none_in_one(tmp_path):
    x = weights((99, 99))
    good = save(tmp_path / "good/model.safetensors", {"fc.weight": x})
    bad = save(tmp_path / "bad/model.safetensors", {"fc.weight": planted(x, (1, 1), float("nan"))})
    source = tarred(good.parent, tmp_path / "good.tar.gz", "w:gz")
    assert tensorcheck.repair(bad.parent, tmp_path / "fixed", source=source).passed
    assert (tmp_path / "fixed/model.safetensors").read_bytes() == good.read_bytes()
    report = tensorcheck.repair(tarred(bad.parent, tmp_path / "bad.tar"), tmp_path / "out.tar", fill="zero")
    assert [(left.tensor, left.reason) for left in report.unmended] == [("fc.weight", "it lies in an archive")]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_the_empty_folder_of_a_save_fails_in_an_archive_too(tmp_path, kind):
    save(tmp_path / "run/checkpoint-1/model.safetensors", W)
    (tmp_path / "run/checkpoint-2").mkdir()
    archive = shutil.make_archive(str(tmp_path / "all"), kind, tmp_path / "run")
    assert alarms(archive) == alarms(tmp_path / "run") == ["error missing-weights"]


def hdf5_of(x, **options):
    with h5py.File(buffer := io.BytesIO(), "w", **options) as file:
        file["kernel"] = x
    return buffer.getvalue()


def assert_finds_the_nan(path):
    for target in path, path.parent:
        assert [finding.rule for finding in tensorcheck.scan(target).findings] == ["nan"]


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize(
    "first",
    ["a", "GGUF/a", "PKG-INFO", "PK\x03\x04", "BZh91AY&SY", "RESNET50", "(dp0\n", "cos\nsystem\n", "\x08\x07\x12"],
)
def test_a_tar_is_one_whatever_its_first_name_looks_like(tmp_path, first, form):
    with tarfile.open(path := tmp_path / "run.tar", "w", format=form) as archive:
        for name, data in (first, b""), ("model.safetensors", pack(BAD)):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert_finds_the_nan(path)


@pytest.mark.parametrize("offset", [512, 1024, 2048, 4096])
@pytest.mark.parametrize("ending", ["tar", "zip"])
def test_an_archive_is_not_the_user_block_of_its_hdf5_member(tmp_path, ending, offset):
    members = {"e1.weights.h5": hdf5_of(W["fc.weight"]), "e2.weights.h5": hdf5_of(BAD["fc.weight"])}
    if padding := offset - (512 if ending == "tar" else 30 + len("e1.weights.h5")):
        members = {"a.txt": b" " * (padding - (512 if ending == "tar" else 35))} | members
    path = write_archive(tmp_path / f"run.{ending}", members)
    assert path.read_bytes().index(b"\x89HDF") == offset
    assert_finds_the_nan(path)
    assert not tensorcheck.scan(path.rename(tmp_path / "run.h5")).passed


def test_a_tar_with_a_damaged_first_header_is_no_hdf5_file(tmp_path):
    flip(path := write_archive(tmp_path / "run.tar", {"e1.weights.h5": hdf5_of(W["fc.weight"])}), 3)
    assert alarms(path) == ["error bad-header"]


@pytest.mark.parametrize("size", [512, 1024, 2048])
def test_hdf5_after_a_user_block_is_known_by_its_contents(tmp_path, size):
    data = hdf5_of(BAD["fc.weight"], userblock_size=size)
    (tmp_path / "net.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(128) + data[128:])
    assert_finds_the_nan(tmp_path / "net.mat")


@pytest.mark.parametrize("name", ["a.npy", "metadata.pkl", "run/data.pkl", "archive_format", "run/data/0", "a/version"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_zip_is_an_archive_though_one_member_is_named_as_a_formats_own(tmp_path, name, is_first):
    np.save(array := io.BytesIO(), np.arange(3))
    members = [(name, array.getvalue() if name.endswith(".npy") else b"1"), ("run/model.safetensors", pack(BAD))]
    assert_finds_the_nan(write_archive(tmp_path / "run.zip", dict(members if is_first else members[::-1])))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(("older", "newer", "expected"), [(BAD, W, []), (W, BAD, ["error nan"])])
def test_the_last_member_of_a_name_counts_in_a_zip(tmp_path, older, newer, expected):
    """Zarr's `ZipStore` appends a chunk each time that it is written."""
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for tensors in older, newer:
            archive.writestr("model.safetensors", pack(tensors))
    assert alarms(path) == expected
