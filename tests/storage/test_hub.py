"""The Hub's refusals and failures, through the real library and a local server."""

import random

import numpy as np
import pytest
import urllib3
from huggingface_hub import HfFileSystem

import tensorcheck
from tensorcheck.storage.remote.hub import Hub
from tests.files import assert_refused, gaps, pack, planted, run, weights
from tests.servers import ModelHub, free_port

URL = "hf://org/model"
COMMANDS = ["scan {}", "show {}", "diff {0} {0}", "norm {}", "timeline {}", "repair {} out"]


def point_at(address, monkeypatch):
    monkeypatch.setattr(Hub, "system", HfFileSystem(endpoint=address, token=False, skip_instance_cache=True))


@pytest.fixture
def hub(monkeypatch, waits):
    with ModelHub() as server:
        server.files["model.safetensors"] = pack({"w": planted(weights((8, 8)), (1, 2), np.nan)})
        point_at(server.url, monkeypatch)
        yield server
        server.shutdown()


def refuse(reply, status, fields=()):
    reply.status, reply.fields, reply.body = status, dict(fields), b""


@pytest.mark.parametrize("status", [429, 503, None])
def test_the_requests_that_the_library_does_not_retry(hub, waits, status):
    def meddle(reply):
        if len(hub.replies) < 3 or (reply.command == "HEAD" and dice.random() < 0.3):
            refuse(reply, status)

    hub.meddle, dice = meddle, random.Random(1)
    report = tensorcheck.scan(URL)
    assert (report.verdict, [finding.index for finding in report.findings]) == ("fail", [(1, 2)])
    assert len(waits) > 3


@pytest.mark.parametrize("fields", [{"Retry-After": "55"}, {"RateLimit": '"api";r=0;t=55'}])
def test_a_rate_limit_is_waited_out(hub, waits, fields):
    hub.meddle = lambda reply: reply.command == "HEAD" and not waits and refuse(reply, 429, fields)
    assert (tensorcheck.scan(URL, threads=1).verdict, [int(wait) for wait in waits]) == ("fail", [55])


def test_a_hub_that_cannot_be_reached(monkeypatch, waits):
    point_at(f"http://127.0.0.1:{free_port()}", monkeypatch)
    assert_refused(run("scan", URL), f"{URL}: cannot reach the Hub")
    assert sum(waits) < 1


def test_a_signed_address_that_cannot_be_reached_is_not_shown(hub, monkeypatch):
    def download(*_, **__):  # as the versions that use requests fail, after the Hub has redirected them
        urllib3.request("GET", f"http://127.0.0.1:{free_port()}/blob?Signature=SECRET", retries=urllib3.Retry(0))

    monkeypatch.setattr(HfFileSystem, "cat_file", download)
    (reason,) = gaps(tensorcheck.scan(f"{URL}/model.safetensors"))
    assert "/blob" in reason
    assert "SECRET" not in reason


@pytest.mark.parametrize("command", COMMANDS)
def test_a_private_repository(hub, command, tmp_path):
    hub.meddle = lambda reply: refuse(reply, 401, {"X-Error-Code": "RepoNotFound"})
    done = run(*command.format(URL).split(), cwd=tmp_path)
    assert_refused(done, f"{URL}: no such repository", "private", "hf auth login", "HF_TOKEN")


def test_a_gated_repository(hub):
    hub.meddle = lambda reply: reply.command == "HEAD" and refuse(reply, 401, {"X-Error-Code": "GatedRepo"})
    assert_refused(run("scan", URL), "is gated", "hf auth login")


def test_what_a_repository_lacks(hub):
    assert gaps(tensorcheck.scan(f"{URL}/none.safetensors")) == ["no such file"]
    assert gaps(tensorcheck.scan(f"{URL}@v9")) == ["the repository has no such branch, tag or commit"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bare_id_gets_a_hint(command, tmp_path):
    assert_refused(run(*command.format("Qwen/Qwen2.5-0.5B").split(), cwd=tmp_path), "write hf://Qwen/Qwen2.5-0.5B")


@pytest.mark.parametrize("path", ["runs/step-1", "lost/model.safetensors", "a/b/c", "/lost/model", "model"])
def test_a_missing_path_that_is_no_id_gets_none(path, tmp_path):
    (tmp_path / "runs").mkdir()
    assert run("scan", path, cwd=tmp_path).stderr.endswith(f"{path}: no such file or directory\n")
