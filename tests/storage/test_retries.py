"""Web servers that fail now and then, or for good. No wait is real."""

import random
import time
from email.utils import formatdate

import numpy as np
import pytest

import tensorcheck
from tensorcheck.storage.remote import web as client
from tests.files import essence, gaps, pack, planted, run, save_shards, weights
from tests.servers import Web, free_port

pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture
def web():
    with Web() as server:
        server.files["m.safetensors"], server.file = pack({"w": weights((8, 8))}), f"{server.url}/m.safetensors"
        yield server
        server.shutdown()


def answer(status, **fields):
    return lambda reply: vars(reply).update(status=status, fields=fields, body=b"")


def break_off(reply):
    reply.fields["Content-Length"], reply.body = len(reply.body), reply.body[:-1]


def at_first(server, count, fault):
    server.meddle = lambda reply: len(server.replies) < count and fault(reply)


FAULTS = [*map(answer, (408, 429, 500, 502, 503, 504, None)), break_off]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_that_passes_is_waited_out_with_growing_waits(web, waits, fault):
    at_first(web, 5, fault)
    assert tensorcheck.scan(web.file).passed
    assert len(waits) == 5
    assert all(0.1 * 2**i <= wait <= 0.1 * 2**i + 0.1 for i, wait in enumerate(waits))


def test_a_reply_that_never_comes_is_asked_for_again(web, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE", 0.3)
    stalls = [1]
    web.meddle = lambda reply: stalls and time.sleep(stalls.pop())
    assert tensorcheck.scan(web.file).passed


def test_the_report_is_the_local_one_when_15_percent_of_the_replies_fail(web, waits, tmp_path):
    shards = [{f"{i}.weight": planted(weights((8, 4096), seed=i), (i % 8, 1), np.nan)} for i in range(40)]
    save_shards(tmp_path, shards)
    web.files, dice = {path.name: path.read_bytes() for path in tmp_path.iterdir()}, random.Random(0)
    web.meddle = lambda reply: dice.random() < 0.15 and dice.choice(FAULTS)(reply)
    remote, local = (tensorcheck.scan(f"{top}/model.safetensors.index.json") for top in (web.url, tmp_path))
    assert (essence(remote, web.url), remote.not_checked) == (essence(local, tmp_path), ())
    assert len(waits) > 20


@pytest.mark.parametrize("status", [400, 401, 403, 404, 501])
def test_a_refusal_is_not_retried(web, waits, status):
    web.meddle = answer(status)
    assert (tensorcheck.scan(web.file).verdict, waits) == ("incomplete", [])


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [
        (lambda: "30", 30, 31),
        (lambda: formatdate(time.time() + 40, usegmt=True), 30, 41),
        (lambda: formatdate(0, usegmt=True), 0.1, 0.2),
        (lambda: "-5", 0.1, 0.2),
        (lambda: "Mon, 01 Jan 99999999999 00:00:00 GMT", 0.1, 0.2),
    ],
)
def test_retry_after_is_honoured(web, waits, header, least, most):
    at_first(web, 1, answer(429, **{"Retry-After": header()}))
    done = run("scan", web.file)
    assert (done.returncode, "waiting to try again" in done.stderr) == (0, least > 1)
    assert [least <= wait <= most for wait in waits] == [True]


def test_a_wait_past_the_bound_is_refused_at_once(web, waits):
    web.meddle = answer(429, **{"Retry-After": "3600"})
    reason = "the server answered 429 Too Many Requests, and asks for a wait of 3,600 s"
    assert (gaps(tensorcheck.scan(web.file)), waits) == ([reason], [])


@pytest.mark.parametrize("fault", [answer(503), answer(None)])
def test_a_dead_server_is_waited_out_only_once_and_is_forgiven_when_it_answers(web, waits, fault, monkeypatch):
    monkeypatch.setattr("tensorcheck.checkpoints.load.HEADERS_AT_ONCE", 1)
    web.meddle = fault
    assert len(gaps(tensorcheck.scan([f"{web.url}/{i}.safetensors" for i in range(10)], threads=1))) == 10
    assert (20 < sum(waits) < 35, sum(wait > 4 for wait in waits)) == (True, 3)
    web.replies.clear()
    web.meddle = lambda reply: 1 <= len(web.replies) < 8 and fault(reply)
    assert tensorcheck.scan(web.file, threads=1).passed


def test_a_server_that_was_never_there_fails_at_once(waits):
    assert "cannot connect" in gaps(tensorcheck.scan(f"http://127.0.0.1:{free_port()}/m.safetensors"))[0]
    assert sum(waits) < 2


def test_a_server_that_goes_away_is_given_time_to_restart(web, waits):
    assert tensorcheck.scan(web.file).passed
    web.shutdown()
    web.server_close()
    assert tensorcheck.scan(web.file).verdict == "incomplete"
    assert 20 < sum(waits) < 30


def test_a_file_that_is_replaced_between_attempts_is_not_a_pass(web):
    def replace(reply):
        if reply.start > 8 and reply.data == original:
            web.files["m.safetensors"] = pack({"w": weights((8, 4096), seed=1)})
            answer(503)(reply)

    original = web.files["m.safetensors"] = pack({"w": weights((8, 4096))})
    web.meddle = replace
    assert ["changed" in reason for reason in gaps(tensorcheck.scan(web.file))] == [True]
