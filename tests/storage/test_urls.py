"""URLs, against a web server and an S3 server."""

import base64
import hashlib
import io
import json
import os
import re
import threading

import boto3
import numpy as np
import pytest
import s3fs
from huggingface_hub import hf_hub_download

import tensorcheck
from tensorcheck.storage.remote import hub
from tensorcheck.storage.remote.buckets import Buckets
from tensorcheck.storage.remote.objects import HEAD_BYTES, put
from tests.files import (
    assert_refused,
    essence,
    gaps,
    mismatches,
    pack,
    planted,
    run,
    run_process,
    save_shards,
    seal,
    weights,
)
from tests.saves import flip
from tests.servers import GoogleStorage, answers, free_port, process, wait_until
from tests.storage.contents import BROKEN, HEALTHY, SMALL, VALUES, contents

pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture(scope="module")
def s3():
    port = free_port()
    settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    with process("moto.server", "-H", "127.0.0.1", "-p", port), pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        wait_until(lambda: answers(port))
        client = boto3.client("s3")
        client.create_bucket(Bucket="models")
        client.put = lambda key, data: client.put_object(Bucket="models", Key=key, Body=data)
        yield client
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("cast", [None, "fp16"])
def test_the_web_gives_the_local_report(web, store, cast):
    web.files = contents(store)
    names = sorted(name for name in web.files if "-of-" not in name and "config" not in name)
    remote = tensorcheck.scan([f"{web.url}/{name}" for name in names], cast=cast)
    assert essence(remote, web.url) == essence(tensorcheck.scan([store / name for name in names], cast=cast), store)


def test_a_cast_takes_no_more_requests_and_counts_what_would_flush(web):
    small = {f"e.{i}": planted(weights(64, "BF16", i), slice(i % 3), -1e-9) for i in range(300)}
    large = planted(weights(4_500_000), [5, 4_400_000], 1e-9)  # in two tiles
    tensors = small | {"large": large, "empty": weights(0), "half": weights(8, "F16"), "count": weights(8, "I32")}
    web.files["m.safetensors"] = pack(tensors)
    tensorcheck.scan(web.file)
    plain = len(web.replies)
    (note,) = (finding for finding in tensorcheck.scan(web.file, cast="fp16").findings if "cast" in finding.rule)
    flushed = [int(((x != 0) & (x.astype(np.float16) == 0)).sum()) for x in (large, *small.values())]
    assert f"{sum(flushed)} values in {np.count_nonzero(flushed)} tensors would flush" in note.problem
    assert len(web.replies) == 2 * plain


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """A run in each way of storing, of which the last two saves hold a NaN. Fortran order is past the size to copy."""
    top, x = tmp_path_factory.mktemp("saves"), weights((1200, 2000))
    bad = planted(x, (1100, 7), np.nan)
    save_shards(top / "step-1", [{"w": x}, {"b": x[0]}])
    np.savez(top / "step-2.npz", w=x, b=x[0].astype(">f4"))
    np.savez_compressed(top / "step-3.npz", w=bad.round(1), b=x[0])
    np.savez(top / "step-4.npz", w=np.asfortranarray(bad), b=x[0])
    return top


EVERY_COMMAND = [
    "scan {}/step-2.npz {}/step-3.npz {}/step-4.npz",
    "diff {}/step-1/model.safetensors.index.json {}/step-4.npz",
    "kl {}/step-2.npz {}/step-3.npz --tensor w",
    "kl {}/step-2.npz {}/step-1/model.safetensors.index.json --input histogram",
    "norm {}/step-4.npz --axis 0",
    "show {}/step-1/model.safetensors.index.json",
    "show {}/step-3.npz w",
]


def assert_as_local(command, url, top, query=""):
    def run_at(place, query):
        words = (word.format(place) + query if "{}" in word else word for word in command.split())
        return run(*words, "--format", "json")

    remote, local = run_at(url, query), run_at(top, "")
    assert (remote.returncode, remote.stdout.replace(url, str(top))) == (local.returncode, local.stdout)
    assert local.returncode < 2


@pytest.mark.parametrize("command", EVERY_COMMAND)
def test_every_command_reads_the_web_and_keeps_its_secrets(web, saves, command):
    web.files = contents(saves)
    assert_as_local(command, web.url, saves, "?token=SECRET")


def test_folders_in_a_bucket(s3, saves, tmp_path):
    for name, data in contents(saves).items():
        s3.put(f"saves/{name}", data)
    for command in ("timeline {}", "diff {}/step-1 {}/step-2.npz", "show {}", "norm {}/step-1"):
        assert_as_local(command, "s3://models/saves", saves)
    assert_refused(run("timeline", "s3://models/saves/step-2.npz"), "is a file")
    for source, target in (("s3://models/saves/step-1", "remote"), (saves / "step-1", "local")):
        assert run("unscale", source, tmp_path / target, "--scale", 2).returncode == 0
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert_refused(run("unscale", saves / "step-1", "s3://models/out", "--scale", 2), "local path")


@pytest.mark.parametrize("command", ["norm {0}", "diff {0} {0}", "unscale {0} out --scale 2"])
def test_other_commands_fetch_small_tensors_together_too(web, tmp_path, command):
    web.files["m.safetensors"] = pack({f"{i}": weights(9) for i in range(500)})
    assert run(*command.format(web.file).split(), cwd=tmp_path).returncode == 0
    assert len(web.replies) < 15


def test_an_archive_costs_one_request_for_each_header(web):
    np.savez(archive := io.BytesIO(), **{f"{i}": weights(50_000) for i in range(30)})
    web.files["m.npz"] = archive.getvalue()
    assert tensorcheck.scan(f"{web.url}/m.npz").passed
    assert len(web.replies) < 45


def test_a_bucket_gives_the_local_report(s3, store):
    for name, data in (contents(store) | {"": b"", "healthy/": b""}).items():  # with the markers that consoles make
        s3.put(f"store/{name}", data)
    local = essence(tensorcheck.scan(store), store)
    assert essence(tensorcheck.scan("s3://models/store"), "s3://models/store") == local
    assert essence(tensorcheck.scan("S3://models/store/"), "s3://models/store") == local
    assert [f.rule for f in tensorcheck.scan(store / "healthy", like="s3://models/store/hole").findings] == [
        "unlike-reference"
    ] * 2


def test_a_store_of_zarr_in_a_bucket_that_has_lost_its_root(s3):
    s3.put("a.zarr/dense/zarr.json", b'{"zarr_format": 3, "node_type": "group"}')
    array = {"zarr_format": 3, "node_type": "array", "shape": [2], "data_type": "float32", "fill_value": 0}
    array["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": [2]}}
    array["chunk_key_encoding"] = {"name": "default"}
    array["codecs"] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    s3.put("a.zarr/dense/bias/zarr.json", json.dumps(array).encode())
    s3.put("a.zarr/dense/bias/c/0", weights(2).tobytes())
    assert [finding.rule for finding in tensorcheck.scan("s3://models/a.zarr").findings] == ["missing-shard"]
    s3.put("a.zarr/zarr.json", b'{"zarr_format": 3, "node_type": "group"}')
    assert tensorcheck.scan("s3://models/a.zarr").passed


def test_google_storage_gives_the_local_report(store):
    with GoogleStorage() as server:
        server.files = {f"store/{name}": data for name, data in (contents(store) | {"": b"", "dead/": b""}).items()}
        settings = {"STORAGE_EMULATOR_HOST": server.url, "FSSPEC_GCS_TOKEN": "anon"}
        settings |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}  # which needs gRPC
        done = run_process("scan", "gs://models/store", "--format", "json", env=os.environ | settings)
        server.shutdown()
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.replace("gs://models/store", str(store)) == run("scan", store, "--format", "json").stdout


def test_the_hub_gives_the_local_report():
    local = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    remote = tensorcheck.scan(url := "hf://timm/resnet18.a1_in1k")
    assert essence(remote, url) == essence(tensorcheck.scan(local), os.path.dirname(local))
    assert gaps(tensorcheck.scan(f"{url}/none.safetensors")) == ["no such file"]


def test_the_hubs_own_sums_are_verified(monkeypatch):
    url = "hf://timm/resnet18.a1_in1k/config.json"
    report = tensorcheck.scan(os.path.dirname(url), verify=True, skip_files="*.bin")
    assert report.passed
    assert re.fullmatch(r"the Hub: \d files", report.checkpoints[0].compared[-1])
    monkeypatch.setattr(hub, "put", lambda data, out: put(data.replace(b"resnet18", b"resnet19"), out))
    assert ("config.json", None) in mismatches(os.path.dirname(url), verify=True, skip_files=["*.bin", "*.safetensors"])


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    """A sealed folder in which a shard and the config have since lost a bit."""
    top = tmp_path_factory.mktemp("sealed")
    shards = save_shards(top, [{"w": VALUES}, {"b": VALUES[0]}])
    (top / "config.json").write_text('{"seed": 0}')
    seal(top)
    flip(shards[0], -4)
    flip(top / "config.json", -2)
    return top


def test_a_seal_is_verified_on_the_web_in_one_download(web, sealed):
    web.files, url = contents(sealed), f"{web.url}/model.safetensors.index.json"
    assert mismatches(url) == [("model-00001-of-00002.safetensors", "w"), ("config.json", None)]
    assert web.sent() < 1.05 * len(HEALTHY)
    web.files["tensorcheck.seal"] = web.files["tensorcheck.seal"][:-9]
    assert gaps(tensorcheck.scan(url)) == ["the seal is damaged: it is not valid JSON"]


def test_a_seal_is_verified_in_a_bucket(s3, sealed):
    for name, data in contents(sealed).items():
        s3.put(f"sealed/{name}", data)
    assert essence(tensorcheck.scan(url := "s3://models/sealed"), url) == essence(tensorcheck.scan(sealed), sealed)
    assert len(mismatches(url)) == 2


@pytest.mark.parametrize("name", ["SHA256SUMS", "m.safetensors.sha256"])
def test_a_sum_is_verified_on_the_web_in_one_download(web, name):
    web.files[name] = f"{hashlib.sha256(HEALTHY).hexdigest()}  m.safetensors".encode()
    assert tensorcheck.scan(web.file, verify=True).passed
    assert web.sent() < len(HEALTHY) + 10_000
    web.files["m.safetensors"] = pack({"w": -VALUES})
    assert mismatches(web.file, verify=True) == [("m.safetensors", None)]


@pytest.mark.parametrize(("status", "notes"), [(403, 0), (503, 2)])
def test_a_server_that_does_not_say_whether_there_is_a_seal(web, status, notes):
    web.meddle = lambda reply: reply.path.endswith(".seal") and vars(reply).update(status=status)
    report = tensorcheck.scan(web.file, header_only=True)
    assert (report.passed, sum("whether it exists" in gap.reason for gap in report.not_checked)) == (True, notes)


def test_what_a_bucket_lacks_or_hides_is_not_a_pass(s3):
    s3.put("odd/good.safetensors", pack({"w": weights(4)}))
    s3.put("odd//bad.safetensors", SMALL)
    for url in ("s3://models/odd", "s3://models/none", "s3://models/odd/none.safetensors", "s3://no-bucket/x"):
        assert tensorcheck.scan(url).verdict == "incomplete", url


def test_a_bucket_that_fails_is_not_taken_to_lack_a_folder(s3, store, monkeypatch):
    def fails(*_, **__):
        raise OSError("Please reduce your request rate")

    s3.put("busy", b"")
    s3.put("busy/model.safetensors", SMALL)
    monkeypatch.setattr(Buckets("s3").system, "ls", fails)
    report = tensorcheck.scan(["s3://models/busy", store / "healthy"])
    assert (gaps(report), report.findings, len(report.files)) == (["Please reduce your request rate"], (), 1)
    for command in ("timeline {}", "show {}", "diff {0} {0}", "repair {} out"):
        assert_refused(run(*command.format("s3://models/busy").split()), "s3://models/busy: Please reduce")


def test_an_empty_object_beside_a_folder(s3):
    s3.put("marked", b"")
    s3.put("marked/model.safetensors", SMALL)
    assert [f.rule for f in tensorcheck.scan("s3://models/marked").findings] == ["nan"]


def test_a_presigned_url(s3):
    s3.put("signed/a b.safetensors", SMALL)
    url = s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": "signed/a b.safetensors"})
    assert [(f.path, f.index) for f in tensorcheck.scan(url).findings] == [(url.partition("?")[0], (1, 2))]


def test_an_object_that_is_replaced_mid_scan(s3):
    s3.put("changing.safetensors", HEALTHY)
    report = tensorcheck.scan(
        "s3://models/changing.safetensors", progress=lambda *_: s3.put("changing.safetensors", BROKEN)
    )
    assert ["changed" in reason for reason in gaps(report)] == [True]


def test_objects_are_cached_by_their_tag(s3, tmp_path):
    reports = []
    for data in (HEALTHY, HEALTHY, BROKEN):
        s3.put("cached/model.safetensors", data)
        reports.append(tensorcheck.scan("s3://models/cached", cache=tmp_path))
    assert [(r.verdict, r.files[0].cached) for r in reports] == [("pass", False), ("pass", True), ("fail", False)]


def test_each_byte_is_fetched_once_by_requests_side_by_side(web):
    together = threading.Barrier(3, timeout=60)
    web.meddle = lambda reply: len(reply.body) > 1e6 and together.wait()
    assert tensorcheck.scan(web.file).passed
    assert len(HEALTHY) < web.sent() < len(HEALTHY) + 10_000


def test_small_files_are_fetched_side_by_side(web):
    web.files, together = {str(i): SMALL for i in range(8)}, threading.Barrier(8, timeout=60)
    web.meddle = lambda reply: reply.start > 8 and together.wait()
    assert len(tensorcheck.scan([f"{web.url}/{name}" for name in web.files]).findings) == 8


def test_a_redirect_and_a_login_arrive_as_they_were_written(web):
    signed = "/m.safetensors?name=UTF-8%27%27m&policy=a%2Fb"
    web.meddle = lambda reply: reply.path == "/x" and vars(reply).update(status=302, fields={"Location": signed})
    assert tensorcheck.scan(web.url.replace("//", "//me:pa/ss@") + "/x", header_only=True).passed
    assert {reply.path for reply in web.replies} == {"/x", signed, "/x.tensorcheck.seal", "/tensorcheck.seal"}
    assert base64.b64decode(web.replies[0].headers["Authorization"].split()[1]) == b"me:pa/ss"


def test_a_list_with_urls_that_are_quoted_or_unusable(web):
    done = run("scan", "-", input=f'ftp://127.0.0.1/x\n "{web.file}?SECRET"\n')
    assert (done.returncode, done.stdout.startswith(f"PASS  {web.file} "), "SECRET" in done.stderr) == (2, True, False)


def test_header_only_fetches_no_more_than_the_first_reply_holds(web):
    assert tensorcheck.scan(web.file, header_only=True).files[0].bytes == len(HEALTHY)
    assert web.sent() == HEAD_BYTES < len(HEALTHY)


def test_small_tensors_share_a_request(web):
    web.files["m.safetensors"] = pack({f"{i}": weights(3, ["F32", "U8"][i % 2], i) for i in range(500)})
    assert tensorcheck.scan(web.file).passed
    assert len(web.replies) < 10
