"""`Guard` on the tensors of a live model, beside torch."""

import math
import sys
from functools import partial

import torch
from harness import Table, race, timed

import tensorcheck

WIDTH, INNER = 4096, 11008  # of a 7B model, each of whose 32 layers has these 9 tensors
LAYER = [(WIDTH, WIDTH)] * 4 + [(INNER, WIDTH)] * 2 + [(WIDTH, INNER)] + [(WIDTH,)] * 2
on_gpu = partial(timed, wait=torch.cuda.synchronize)


def ours(guard: tensorcheck.Guard) -> float:
    result = guard.check()
    return result.norm if result.finite else math.nan


def peer(tensors: list[torch.Tensor]) -> float:
    """As `clip_grad_norm_` has it, with one wait for the host."""
    total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors))).item()
    return total if math.isfinite(total) else math.nan


def random_tensors(shapes: list[tuple[int, ...]]) -> dict[str, torch.Tensor]:
    tensors = (torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02) for shape in shapes)
    return {f"layers.{number}.weight": tensor for number, tensor in enumerate(tensors)}


def compare(table: Table, work: str, named: dict[str, torch.Tensor], most: float) -> None:
    guard, tensors = tensorcheck.Guard(named), list(named.values())
    if not math.isclose(ours(guard), peer(tensors), rel_tol=0.01):
        sys.exit("the norms differ")
    mine, theirs = race(on_gpu(partial(ours, guard)), on_gpu(partial(peer, tensors)), rounds=50)
    rate = sum(tensor.nbytes for tensor in tensors) / mine.seconds / 1e9
    measured = f"{mine.seconds * 1e3:.2f} ms, {rate:,.0f} GB/s; torch {theirs.seconds * 1e3:.2f} ms"
    table.add(work, measured, mine.seconds / theirs.seconds, "x torch's time", most=most)


if __name__ == "__main__":
    results = Table(f"Guard on {torch.cuda.get_device_name()}")
    compare(results, "A 7B model in 288 BF16 tensors", random_tensors(LAYER * 32), 0.8)
    compare(results, "2,000 tensors of 256 x 256", random_tensors([(256, 256)] * 2000), 0.5)
    results.exit()
