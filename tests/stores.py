"""Fixtures for the tests of whole stores, which several folders share."""

import json

import numpy as np
import pytest

from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.execution import reread
from tests.files import pack, planted, save, save_shards, weights


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A fault of each kind that is found in another way: at once, by row norms, by a second look, and by headers."""
    top = tmp_path_factory.mktemp("store")
    matrix, table = weights((300, 200)), weights((4000, 64), "BF16")
    large = planted(planted(weights((5000, 4000), "BF16"), (4999, 7), np.nan), (2600, 1), 1e30)
    save(
        top / "healthy/model.safetensors", {"a.weight": matrix, "ids": weights(9, "I64"), "none": weights(0, "I64")}, 3
    )
    (top / "healthy/config.json").write_text(json.dumps({"model_type": "any"}))
    save(top / "large/model.safetensors", {"a.weight": large, "b.weight": weights((33, 7), "BF16")})
    small = {f"{i}.bias": weights(50, seed=i) for i in range(4)}  # which are read as one
    save(top / "small/model.safetensors", small | {"2.bias": planted(small["2.bias"], 7, np.inf)})
    (top / "small/tokenizer.json").write_text('{"model": {"vocab"')  # beside no config
    save(top / "dead/model.safetensors", {"lm_head.weight": planted(table, slice(100, 140), 0)})
    save(top / "hole/model.safetensors", {"a.weight": planted(matrix.ravel(), slice(950, 30050), 0).reshape(300, 200)})
    save_shards(top / "shards", [{f"{i}.weight": weights((8, 8), seed=i)} for i in range(3)])[1].unlink()
    (top / "cut short.safetensors").write_bytes(pack({"a.weight": matrix, "b.weight": matrix})[:-5])
    (top / "empty.safetensors").touch()
    return top


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors whose values this process reads, once for each time."""
    names, summarise, search = [], Cpu.summarise, reread.search
    monkeypatch.setattr(Cpu, "summarise", lambda self, task: names.extend(task.names) or summarise(self, task))
    monkeypatch.setattr(reread, "search", lambda *job: names.append(job[2].name) or search(*job))
    return names


@pytest.fixture
def waits(monkeypatch):
    """The seconds that this process would have waited before each retry. It starts with no opinion of any server."""
    from tensorcheck.storage.remote import retries

    monkeypatch.setattr(retries, "sleep", (seconds := []).append)
    monkeypatch.setattr(retries, "_is_up", {})
    return seconds
