"""`scan --verify`"""

import hashlib
import json
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

import tensorcheck
from tensorcheck.storage.files import LocalVersion
from tensorcheck.storage.hashing import Hashed
from tests.files import assert_refused, bytes_read, gaps, mismatches, pack, run, save, seal, weights
from tests.saves import flip

NAME, X = "model.safetensors", weights((64, 64))
HASH = hashlib.sha256(pack({"w": X})).hexdigest()
UNCOVERED = "--verify finds no checksum, CRC or seal that covers it"
LISTS = {
    "gnu": ("SHA256SUMS", f"{HASH}  {NAME}\n"),
    "binary": ("SHA256SUMS.txt", f"{HASH} *./{NAME}\n"),
    "bsd": ("checksums.sha256", f"SHA256 ({NAME}) = {HASH}\n"),
    "reversed bsd": ("sha256sum.txt", f"{HASH} {NAME}"),
    "openssl": ("SHA256", f"SHA2-256({NAME})= {HASH}\n"),
    "signed": ("SHA256SUMS", f"-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n# {HASH}\n{HASH}\t{NAME} \n"),
    "bare": (f"{NAME}.sha256", f"{HASH.upper()}\n"),
    "bare, by the stem": ("model.SHA256", HASH),
    "piped": (f"{NAME}.sha256sum", f"{HASH}  -\n"),
    "renamed": (f"{NAME}.sha256", f"{HASH}  out/older.safetensors\n"),
    "made above": ("SHA256SUMS", f"{HASH}  runs/model/{NAME}\n"),
    "absolute": ("SHA256SUMS", f"{HASH}  /nowhere/out/{NAME}\n"),
    "windows": ("SHA256SUMS", f"{HASH} *.\\{NAME}\n"),
    "table": (
        "all.sha256",
        f"\nAlgorithm  Hash  Path\n---------  ----  ----\nSHA256   {HASH.upper()}   C:\\m\\{NAME}\n",
    ),
    "list": ("all.sha256", f"Algorithm : SHA256\nHash      : {HASH.upper()}\nPath      : C:\\my models\\{NAME}\n"),
    "csv": ("all.sha256", f'"Algorithm","Hash","Path"\n"SHA256","{HASH.upper()}","C:\\m\\{NAME}"\n'),
    "certutil": ("all.sha256", f"SHA256 hash of {NAME}:\n{HASH}\nCertUtil: -hashfile command completed.\n"),
}


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model" / NAME, {"w": X})


def assert_is_verified(path, *targets):
    reports = [tensorcheck.scan(target, verify=True) for target in targets]
    assert [(report.findings, report.not_checked) for report in reports] == [((), ())] * len(targets)
    flip(path, -4)
    assert [mismatches(target, verify=True) for target in targets] == [[(path.name, None)]] * len(targets)
    assert tensorcheck.scan(path).passed


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(("name", "text"), LISTS.values(), ids=LISTS)
def test_sums_as_each_system_writes_them(path, name, text, encoding, newline):
    path.with_name(name).write_text(text, encoding, newline=newline)
    assert_is_verified(path, path, path.parent)


@pytest.mark.parametrize("options", [[], ["--tag"], ["--binary"], ["--zero"]])
def test_what_sha256sum_writes_of_odd_names(tmp_path, options):
    odd = " a (b) = *é" if "--zero" in options else "a\\b\n (c) = *é"
    path = save(tmp_path / f"sub/{odd}.safetensors", {"w": X})
    done = subprocess.run(["sha256sum", *options, f"sub/{path.name}"], cwd=tmp_path, capture_output=True, check=True)
    (tmp_path / "SHA256SUMS").write_bytes(done.stdout)
    assert_is_verified(path, tmp_path, path.parent, path)


def test_the_finding_has_both_sums(path):
    path.with_name("SHA256SUMS").write_text(f"{'0' * 64}  {NAME}\n{HASH}  {NAME}\n")
    (finding,) = tensorcheck.scan(path, verify=True).findings
    assert finding.problem == f"Its SHA-256 is {HASH}, and SHA256SUMS has {'0' * 64}"


def test_other_listed_files_are_verified_or_named_as_absent(path):
    (path.parent / "sub").mkdir()
    for name in "empty", "sub/notes":
        (path.parent / name).touch()
    empty = hashlib.sha256().hexdigest()
    lines = f"{HASH}  {NAME}", *(f"{empty}  {name}" for name in ("empty", "sub/notes", "other.gguf", "../above"))
    path.with_name("SHA256SUMS").write_text("\n".join([*lines, f"{HASH[1:]}  cut"]))
    report = tensorcheck.scan(path.parent, verify=True)
    assert report.passed
    assert [gap.reason for gap in report.not_checked] == [
        "listed in SHA256SUMS, and not here",
        "line 6, where no SHA-256 was found",
        "../above, which is not in its folder",
    ]
    (path.parent / "sub/notes").write_text("more")
    assert mismatches(path.parent, verify=True) == [("notes", None)]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it holds no SHA-256"),
        (b"\xff\xfe\0", "it is not text"),
        (HASH.encode(), "a hash without a name, since it is unclear which file it is for"),
        (f"{HASH[:40]}  {NAME}".encode(), "line 1, where no SHA-256 was found"),
        (f"{HASH}  fp16/{NAME}".encode(), "listed in SHA256SUMS, and not here"),
    ],
)
def test_a_list_that_does_not_cover_the_weights_is_no_pass(path, data, reason):
    path.with_name("SHA256SUMS").write_bytes(data)
    report = tensorcheck.scan(path.parent, verify=True)
    assert (report.verdict, [gap.reason for gap in report.not_checked]) == ("incomplete", [UNCOVERED, reason])


def test_a_crc_or_a_seal_covers_a_file(path):
    torch.save({"w": torch.tensor(X)}, zipped := path.with_name("zipped.pt"))
    torch.save({"w": torch.tensor(X)}, path.with_name("old.pt"), _use_new_zipfile_serialization=False)
    np.savez(path.with_name("weights.npz"), w=X)
    report = tensorcheck.scan(path.parent, verify=True)
    assert [os.path.basename(gap.path) for gap in report.not_checked if gap.blocking] == [NAME, "old.pt"]
    assert tensorcheck.scan(zipped, verify=True).passed
    assert_refused(run("scan", path, "--verify"), UNCOVERED)
    assert tensorcheck.scan(seal(path.parent), verify=True).passed


def test_the_cache_never_answers_and_forgets_a_file_that_has_rotted(path, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalVersion, "label", lambda self: (self.path, "a stamp that rot does not change"))
    path.with_name("SHA256SUMS").write_text(f"{HASH}  {NAME}")
    assert tensorcheck.scan(path, cache=tmp_path).passed
    flip(path, -4)
    assert tensorcheck.scan(path, cache=tmp_path).files[0].cached
    assert mismatches(path, cache=tmp_path, verify=True) == [(NAME, None)]
    assert not tensorcheck.scan(path, cache=tmp_path).files[0].cached


def test_it_needs_the_bytes_of_files(path):
    assert_refused(run("scan", path, "--verify", "--header-only"), "--verify needs every byte")
    with pytest.raises(ValueError, match="cast needs the values, so it cannot go with header_only"):
        tensorcheck.scan(path, header_only=True, cast="F16")
    for target, options in (path, {"header_only": True}), ({"w": X}, {}):
        with pytest.raises(ValueError, match="verify needs every byte"):
            tensorcheck.scan(target, verify=True, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two files of several jobs each, whose dtypes do not lie in the order of their names."""
    top, tensors = tmp_path_factory.mktemp("pair"), {"w": weights((2500, 2000)), "x": weights((2000, 2000), "BF16")}
    for name in "a.safetensors", "b.safetensors":
        (top / f"{name}.sha256").write_text(hashlib.sha256(save(top / name, tensors).read_bytes()).hexdigest())
    return top


def test_each_file_is_read_once_and_measured_as_ever(pair, device):
    report = tensorcheck.scan(pair, verify=True, device=device)
    assert (report.passed, report.files) == (True, tensorcheck.scan(pair, device=device).files)
    assert bytes_read(lambda: tensorcheck.scan(pair, verify=True, device=device)) < 1.01 * 2 * 28_000_000
    assert tensorcheck.scan(pair, verify=True, include="x", device=device).passed


def test_files_are_hashed_side_by_side(pair, monkeypatch):
    together, finish = threading.Barrier(2, timeout=60), Hashed.finish
    monkeypatch.setattr(Hashed, "finish", lambda self: [together.wait(), finish(self)][1])
    assert tensorcheck.scan(pair, verify=True, threads=2).passed


@pytest.fixture(scope="module")
def download():
    def fetch(**options):
        return snapshot_download("timm/resnet18.a1_in1k", allow_patterns=[NAME, "config.json"], **options)

    return fetch


def test_the_blobs_of_the_hugging_face_cache(download, tmp_path):
    original = download()
    repository = shutil.copytree(os.path.dirname(os.path.dirname(original)), tmp_path / "models--a--b", symlinks=True)
    snapshot = repository / "snapshots" / os.path.basename(original)
    blob = repository / "blobs" / os.path.basename(os.readlink(snapshot / NAME))
    shutil.copyfile(os.path.join(original, NAME), shared := tmp_path / ("f" * 64))  # as the store that blobs share
    blob.unlink()
    blob.symlink_to(shared)
    assert tensorcheck.scan(repository, verify=True).passed
    flip(shared, -4)
    flip(snapshot / "config.json", 2)
    assert mismatches(repository, verify=True) == [(NAME, None), ("config.json", None)]
    assert mismatches(blob, verify=True) == [(blob.name, None)]


def test_the_metadata_of_a_download_into_a_folder(download, tmp_path):
    download(local_dir=tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    assert tensorcheck.scan(folder, verify=True).checkpoints[0].compared[-1] == "the download's metadata: 2 files"
    flip(folder / NAME, -4)
    assert mismatches(folder / NAME, verify=True) == mismatches(tmp_path, verify=True) == [(NAME, None)]
    (folder / f".cache/huggingface/download/{NAME}.metadata").write_text("")
    assert gaps(tensorcheck.scan(folder, verify=True)) == [UNCOVERED]


def test_a_hugging_face_cache_that_has_copies_and_no_links(tmp_path):
    repository, commit = tmp_path / "models--demo--tiny", "c" * 40
    path = save(repository / "snapshots" / commit / "unet" / NAME, {"w": X})
    assert gaps(tensorcheck.scan(path, verify=True)) == [UNCOVERED]
    (repository / "trees").mkdir()
    files = {f"unet/{NAME}": {"blob_id": "b" * 40, "lfs_sha256": HASH}}
    (repository / f"trees/{commit}.json").write_text(json.dumps({"files": files}))
    assert_is_verified(path, repository)
