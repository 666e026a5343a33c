"""What the host hands a GPU. A queue that copies nothing stands in for the driver, so these need no GPU."""

import hashlib
import random
import zlib
from contextlib import nullcontext
from itertools import accumulate
from types import SimpleNamespace

import pytest

import tensorcheck
from tensorcheck.devices.base import MAX_SEGMENTS, Segment, Task
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.cuda import device as cuda
from tensorcheck.devices.runtime.buffers import address_of, view, zeros
from tensorcheck.dtypes import U8
from tensorcheck.storage.arrays import Memory
from tests.files import save, weights

ON_GPU = 1 << 40


@pytest.mark.parametrize(
    "sizes", [[3], [0, 5, 16, 0, 17], [1] * (MAX_SEGMENTS - 1) + [cuda.STAGING_BYTES - MAX_SEGMENTS + 1]], ids=len
)
def test_each_segment_starts_at_a_whole_vector(monkeypatch, sizes):
    uploaded, seen, pinned = bytearray(), [], zeros("B", cuda.PINNED_BYTES)
    queue = SimpleNamespace(upload=lambda host, size: uploaded.extend(view(host, size)) or ON_GPU)
    monkeypatch.setattr(cuda, "Queue", lambda *_: nullcontext(queue))
    device = cuda.Cuda(0)
    device.gpu, device._idle_stages = None, [cuda.Stage(address_of(pinned), 0)]
    parts = [random.Random(seed).randbytes(size) for seed, size in enumerate(sizes)]
    stored = zeros("B", 0)
    stored.frombytes(b"".join(parts))
    offsets = accumulate(sizes[:-1], initial=address_of(stored))
    segments = [Segment(offset, 0, size, 0) for offset, size in zip(offsets, sizes, strict=True)]
    task = Task(Memory(None, None), U8, segments, [], True, lambda offset, data: seen.append((offset, bytes(data))))

    with device._delivered(task) as (_, addresses, crcs):
        assert all(address % 16 == 0 for address in addresses)
        assert [uploaded[at - ON_GPU : at - ON_GPU + size] for at, size in zip(addresses, sizes, strict=True)] == parts
        assert crcs == [zlib.crc32(part) for part in parts]
    assert len(uploaded) <= len(pinned)
    assert seen == [(segment.offset, part) for segment, part in zip(segments, parts, strict=True)]


def test_a_job_that_must_read_a_whole_file_still_makes_tasks_that_fit(path, monkeypatch):
    save(path, {f"block{i}.embed_tokens.weight": weights((2, 3), "F32", i) for i in range(MAX_SEGMENTS + 100)})
    path.with_name("SHA256SUMS").write_text(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n")
    lengths, summarise = [], Cpu.summarise
    monkeypatch.setattr(Cpu, "summarise", lambda cpu, task: lengths.append(len(task.segments)) or summarise(cpu, task))
    assert tensorcheck.scan(path.parent, verify=True, device="cpu").passed
    assert lengths == [MAX_SEGMENTS, 100]
