"""`scan` on a GPU, beside torch."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import guard_gpu
import torch
from guard_gpu import LAYER, random_tensors
from harness import TENSORCHECK, Run, Table, checkpoint, race, repeat, run, timed
from safetensors.torch import load_file

import tensorcheck

LOAD_SCRIPT = "import sys, safetensors.torch; safetensors.torch.load_file(sys.argv[1], device='cuda')"
on_gpu = partial(timed, wait=torch.cuda.synchronize)


def torch_statistics(x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    sums = x.isnan().sum(), x.isinf().sum(), (x == 0).sum(), x.sum(), x.abs().sum(), x.square().sum()
    return torch.stack([part.double() for part in (*sums, x.min(), x.max())])


def scan(target: object, **options: str) -> None:
    if not tensorcheck.scan(target, **options).passed:
        sys.exit("the scan did not pass")


def scan_and_plain_read(x: torch.Tensor) -> list[Callable[[], Run]]:
    """Each is timed by the host's clock, from the call until its result is on the host."""
    return [on_gpu(lambda: scan({"x": x})), on_gpu(lambda: x.view(torch.float32).sum().item())]


def resident(table: Table, dtype: torch.dtype) -> None:
    x = torch.empty(4_000_000_000 // dtype.itemsize, dtype=dtype, device="cuda").normal_(0, 0.02)
    compiled = torch.compile(torch_statistics, dynamic=False)
    ours, plain, peer = race(*scan_and_plain_read(x), on_gpu(lambda: compiled(x).tolist()), rounds=30)
    rates = [f"{x.nbytes / result.seconds / 1e9:,.0f} GB/s" for result in (ours, plain, peer)]
    work = f"4 GB of {str(dtype).removeprefix('torch.')} on the GPU"
    table.add(work, f"{rates[0]}; a plain read {rates[1]}", 100 * plain.seconds / ours.seconds, "%", least=85)
    table.add("The same, against torch.compile", rates[2], peer.seconds / ours.seconds, "x as fast", least=1)


def by_size(table: Table) -> None:
    """What a call costs however little it reads, and what share that leaves of a larger read."""
    x = torch.empty(8_000_000_000, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
    ours, plain = race(*scan_and_plain_read(x), rounds=30)
    measured = f"{x.nbytes / ours.seconds / 1e9:,.0f} GB/s"
    table.add("16 GB of bfloat16 on the GPU", measured, 100 * plain.seconds / ours.seconds, "%", least=85)
    (fixed,) = race(on_gpu(partial(scan, {"x": x[:8]})), rounds=30)
    table.add("8 values on the GPU", "policy, plan, launch, rules and report", fixed.seconds * 1e3, "ms")


def live_model(table: Table) -> None:
    named = random_tensors(LAYER * 32)
    whole = torch.zeros(sum(tensor.nbytes for tensor in named.values()) // 4, device="cuda")
    ours, plain = race(on_gpu(partial(scan, named)), on_gpu(lambda: whole.sum().item()), rounds=30)
    measured = f"{ours.seconds * 1e3:.2f} ms; a plain read {plain.seconds * 1e3:.2f} ms"
    table.add("A live 7B model in 288 tensors", measured, 100 * plain.seconds / ours.seconds, "%", least=70)


def beside_foreach_norm(table: Table) -> None:
    for work, shapes, most in ("2,000 small tensors", [(256, 256)] * 2000, 1.5), ("A live 7B model", LAYER * 32, 0.9):
        named = random_tensors(shapes)
        ours, peer = race(
            on_gpu(partial(scan, named)), on_gpu(partial(guard_gpu.peer, list(named.values()))), rounds=30
        )
        measured = f"{ours.seconds * 1e3:.2f} ms; `_foreach_norm` {peer.seconds * 1e3:.2f} ms"
        table.add(work, measured, ours.seconds / peer.seconds, "x", most)


def small_norm(table: Table) -> None:
    x, calls = torch.randn(1 << 21, device="cuda"), 200
    norms = tensorcheck.ops.p_norm, torch.linalg.vector_norm
    ours, peer = race(*(on_gpu(partial(repeat, partial(norm, x), calls)) for norm in norms))
    measured = f"{ours.seconds / calls * 1e6:.1f} µs; torch {peer.seconds / calls * 1e6:.1f} µs"
    table.add("`p_norm` of 8 MB, queued", measured, ours.seconds / peer.seconds, "x", 1.5)


def feed(table: Table, path: Path) -> None:
    pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    ours, copy = race(on_gpu(lambda: scan(path, device="cuda")), on_gpu(pinned.cuda), rounds=5)
    rate, bus = path.stat().st_size / ours.seconds / 1e9, pinned.nbytes / copy.seconds / 1e9
    least = round(min(30, 0.8 * bus))
    table.add("A file to its verdict, in a running process", f"a pinned copy {bus:.0f} GB/s", rate, "GB/s", least=least)


def from_file(table: Table, folder: str) -> None:
    path = checkpoint(folder, "BF16")
    feed(table, path)
    in_process = race(on_gpu(lambda: scan(path, device="cuda")), on_gpu(lambda: load_file(path, "cuda")), rounds=5)
    whole_process = race(
        partial(run, [*TENSORCHECK, "scan", "-q", "--device", "cuda", path]),
        partial(run, [sys.executable, "-c", LOAD_SCRIPT, path]),
        rounds=3,
    )
    for label, (ours, peer) in (("in a running process", in_process), ("whole process", whole_process)):
        measured = f"{ours.seconds:.3f} s; `load_file` {peer.seconds:.3f} s"
        table.add(f"4 GB file to verdict, {label}", measured, peer.seconds / ours.seconds, "x as fast", least=4)


if __name__ == "__main__":
    results = Table(f"scan on {torch.cuda.get_device_name()}")
    for kind in (torch.bfloat16, torch.float16, torch.float32):
        resident(results, kind)
    by_size(results)
    live_model(results)
    beside_foreach_norm(results)
    small_norm(results)
    with tempfile.TemporaryDirectory() as scratch:
        from_file(results, scratch)
    results.exit()
