"""Wrong replies of a web server, and the secrets in URLs."""

import base64
import math
import os
import time
from base64 import b64encode

import pytest

import tensorcheck
from tensorcheck.execution import downloads
from tensorcheck.storage.urls import public
from tests.files import (
    assert_refused,
    gaps,
    on_a_full_disk,
    pack,
    run,
    run_process,
    run_without,
    save,
    weights,
)
from tests.servers import free_port
from tests.storage.contents import BROKEN, HEALTHY, SMALL, VALUES, contents

pytestmark = pytest.mark.usefixtures("waits")


def ignores_ranges(reply):
    reply.status, reply.body = 200, reply.data


def cuts_the_body(reply):
    reply.body = reply.body[:-1]


def breaks_off(reply):
    reply.fields["Content-Length"], reply.body = len(reply.body), reply.body[:1000]


def sends_another_range(reply):
    reply.fields["Content-Range"] = f"bytes 0-{len(reply.body) - 1}/{len(reply.data)}"


def sends_another_version(reply):
    reply.fields["ETag"] = '"other"'


def compresses(reply):
    reply.fields["Content-Encoding"] = "gzip"


def fails(reply):
    reply.status, reply.body = 503, bytes(len(reply.body))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ignores_ranges, "ignores range requests"),
        (cuts_the_body, "fewer bytes"),
        (breaks_off, "broke off"),
        (sends_another_range, "another range"),
        (sends_another_version, "changed"),
        (compresses, "compresses"),
        (fails, "503"),
    ],
)
def test_one_wrong_reply_is_not_a_pass(web, fault, words):
    web.meddle = lambda reply: 1e7 < reply.start < 2e7 and fault(reply)
    report = tensorcheck.scan(web.file)
    assert ([words in reason for reason in gaps(report)], report.files) == ([True], ())


def test_a_server_that_never_sends_ranges(web):
    web.meddle = ignores_ranges
    assert_refused(run("scan", web.file), "ignores range requests")


def test_a_file_that_is_replaced_after_its_last_byte_was_sent(web):
    web.meddle = lambda reply: reply.start > 3e7 and web.files.update({"m.safetensors": BROKEN})
    assert tensorcheck.scan(web.file, threads=1).verdict == "incomplete"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"ETag": 'W/"1"'},
        {"ETag": f'"6592a0b0-{len(HEALTHY):x}"'},
        {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"},
    ],
)
def test_only_a_strong_tag_is_cached(web, tmp_path, fields):
    web.meddle = lambda reply: reply.fields.pop("ETag", None) and reply.fields.update(fields)
    report = tensorcheck.scan(web.file, cache=tmp_path)
    assert (report.passed, len(report.not_checked)) == (True, 0 if fields else 1)
    web.files["m.safetensors"] = BROKEN
    assert tensorcheck.scan(web.file, cache=tmp_path).verdict == "fail"


def test_a_shard_that_is_refused_is_not_called_missing(web, store):
    web.files = contents(store / "shards")
    web.meddle = lambda reply: "00002-of" in reply.path and setattr(reply, "status", 403)
    report = tensorcheck.scan(f"{web.url}/model.safetensors.index.json")
    assert (gaps(report), report.findings) == (["the server answered 403 Forbidden"], ())


def test_urls_that_differ_only_in_their_query_are_two_files(web, tmp_path):
    web.files["m.safetensors"] = SMALL

    def by_query(reply):
        reply.fields["ETag"] = '"same"'
        if reply.path.endswith("good"):
            reply.body = pack({"w": weights((8, 8))})[reply.start :][: len(reply.body)]

    web.meddle = by_query
    report = tensorcheck.scan([f"{web.file}?good", f"{web.file}?bad"], cache=tmp_path)
    assert [checkpoint.verdict for checkpoint in report.checkpoints] == ["pass", "fail"]
    assert tensorcheck.norm([f"{web.file}?bad", f"{web.file}?good"]).verdict == "fail"


@pytest.mark.parametrize("report_format", ["text", "json", "jsonl", "csv", "junit", "sarif", "github", "html"])
def test_secrets_reach_the_server_and_no_report(web, tmp_path, report_format):
    web.files["m.safetensors"], secret = SMALL, "http://me:SECRET@127.0.0.1:{}/{}?a=''&key=SECRET%2F1".format
    web.meddle = lambda reply: "loop" in reply.path and vars(reply).update(status=302, fields={"Location": reply.path})
    port = web.server_port
    urls = secret(port, "m.safetensors"), secret(port, "gone"), secret(port, "loop"), secret(free_port(), "x")
    done = run_process(
        "scan", *urls, secret("x", "x"), "--like", urls[0], "--cache", tmp_path, "--format", report_format
    )
    assert (done.returncode, len(done.stderr.splitlines()), web.file in done.stdout) == (2, 4, True), done.stderr
    assert "SECRET" not in done.stdout + done.stderr + str(contents(tmp_path))
    assert web.replies[0].path == "/m.safetensors?a=''&key=SECRET%2F1"
    assert web.replies[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:SECRET').decode()}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://token@host/a?b=c#d", "https://host/a"),
        ("HTTPS://me:p@ss@host:8/a@b", "https://host:8/a@b"),
        ("https://host:8/a@b?c=d@e", "https://host:8/a@b"),
        ("s3://KEY:ab/c+d@bucket/a#1", "s3://bucket/a#1"),
        ("hf://hf_abc123@org/model", "hf://org/model"),
        ("hf://gpt2@main/model.safetensors", "hf://gpt2@main/model.safetensors"),
        ("folder/me:x@y?z", "folder/me:x@y?z"),
    ],
)
def test_the_public_form_of_a_url(url, shown):
    assert public(url) == shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("scan", "ftp://me:SECRET@127.0.0.1/x"), "must start with one of s3://"),
        (("scan", "s3://KEY:SECRET@bucket/x"), "credentials"),
        (("scan", "http://127.0.0.1:1/models/?SECRET"), "cannot be listed"),
        (("norm", "http://127.0.0.1:1/x?SECRET"), "http://127.0.0.1:1/x: "),
        (("diff", "http://127.0.0.1:1/x?SECRET", "."), "http://127.0.0.1:1/x: "),
        (("timeline", "http://127.0.0.1:1/run/?SECRET"), "cannot be listed"),
    ],
)
def test_urls_that_cannot_be_used(arguments, words, tmp_path):
    save(tmp_path / "model.safetensors", {"w": VALUES[:1]})
    assert_refused(done := run(*arguments, cwd=tmp_path), words)
    assert "SECRET" not in done.stderr


def test_nothing_is_copied_to_disk(web, tmp_path):
    assert run("scan", save(tmp_path / "warm/x.safetensors", {"w": VALUES[:1]})).returncode == 0  # compiles
    assert run_process("scan", web.file, preexec_fn=on_a_full_disk).returncode == 0


@pytest.mark.parametrize(
    ("module", "url"),
    [
        ("fsspec", "http://127.0.0.1:1/x"),
        ("tenacity", "http://127.0.0.1:1/x"),
        ("s3fs", "s3://a/b"),
        ("gcsfs", "gs://a/b"),
    ],
)
def test_the_missing_extra_is_named(module, url):
    assert_refused(run_without(module, "scan", url), "pip install 'tensorcheck-cli[remote]'")


def most_at_once(web, delay, most=math.inf):
    """Delays each reply, and refuses those beyond `most`. Gives a list that gains the count as each request comes."""
    running, counts = set(), []

    def meddle(reply):
        running.add(reply)
        counts.append(count := len(running))
        if count > most:
            reply.status, reply.body = 429, b""
        else:
            time.sleep(delay)
        running.discard(reply)

    web.meddle = meddle
    web.files = {f"{number}.safetensors": pack({"w": weights(8)}) for number in range(300)}
    return counts


def test_the_requests_in_flight_grow_whatever_the_threads(web):
    counts = most_at_once(web, 0.15)
    assert tensorcheck.scan([f"{web.url}/{name}" for name in web.files], threads=1).passed
    assert max(counts[:16]) <= 16 < 32 <= max(counts)


def test_a_server_that_asks_for_fewer_requests_gets_fewer(web):
    counts = most_at_once(web, 0.005, most=3)
    assert tensorcheck.scan([f"{web.url}/{name}" for name in web.files]).passed
    assert max(counts[-200:]) < 10


def test_a_small_file_takes_one_request(web):
    web.files["m.safetensors"] = pack({"w": weights(8)})
    assert tensorcheck.scan(web.file).passed
    assert sum(reply.status == 206 for reply in web.replies) == 1


def test_downloads_wait_for_room(web, monkeypatch):
    monkeypatch.setattr(downloads, "MIN_BYTES", 1)
    monkeypatch.setattr(downloads, "BYTES_PER_WORKER", 1)
    assert tensorcheck.scan(web.file).passed


def test_a_login_from_netrc_and_a_proxy(web, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine models.invalid login me password secret")
    environment = os.environ | {"NETRC": str(netrc), "http_proxy": web.url, "no_proxy": "", "NO_PROXY": ""}
    assert run_process("scan", "http://models.invalid/m.safetensors", env=environment).returncode == 0
    assert {reply.headers["Authorization"] for reply in web.replies} == {f"Basic {b64encode(b'me:secret').decode()}"}
