"""How near the GPU's kernels come to a plain read, final merges included: by the GPU's clock, and by the host's."""

from collections.abc import Callable
from functools import partial

import torch
from harness import Table, race, repeat, timed
from torch.profiler import DeviceType, ProfilerActivity, profile

from tensorcheck import devices, ops
from tensorcheck.execution.run import Reader
from tensorcheck.execution.summaries import measure
from tensorcheck.interop.arrays import as_array
from tensorcheck.storage.arrays import Memory

CALLS = 20


def busy_seconds(work: Callable[[], object]) -> float:
    """The time for which the calls' kernels and copies keep the GPU busy."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        repeat(work, CALLS)
        torch.cuda.synchronize()
    return sum(e.time_range.elapsed_us() for e in profiler.events() if e.device_type == DeviceType.CUDA) / 1e6


def statistics(x: torch.Tensor) -> object:
    return list(measure(Reader(devices.select("cuda"), 0), [Memory(0, x).tensor("x", as_array(x))]))


def contests() -> dict[str, tuple[torch.Tensor, Callable[[], object]]]:
    """4.3 GB each."""
    half, single = (
        torch.empty(2, 16384 // dtype.itemsize, 131072, dtype=dtype, device="cuda").normal_(0, 3)
        for dtype in (torch.bfloat16, torch.float32)
    )
    return {
        "BF16 statistics": (half, partial(statistics, half)),
        "F32 statistics": (single, partial(statistics, single)),
        "BF16 L2 norm": (half, partial(ops.p_norm, half, 2)),
        "F32 L2 norm": (single, partial(ops.p_norm, single, 2)),
        "BF16 logits KL": (half, partial(ops.logits_kl, *half)),
        "F32 logits KL": (single, partial(ops.logits_kl, *single)),
    }


if __name__ == "__main__":
    table = Table(f"The bandwidth of {torch.cuda.get_device_name()}")
    entrants = {name: (x.nbytes, work, x.view(torch.float32).sum) for name, (x, work) in contests().items()}

    def add(work: str, size: int, ours: float, plain: float) -> None:
        measured = f"{CALLS * size / ours / 1e9:,.0f} GB/s; a plain read {CALLS * size / plain / 1e9:,.0f} GB/s"
        table.add(work, measured, 100 * plain / ours, "%", least=95)

    for name, (size, *pair) in entrants.items():  # first, since the profiler slows every later launch
        runs = race(*(timed(partial(repeat, work, CALLS), torch.cuda.synchronize) for work in pair))
        add(f"{name}, by the host's clock", size, *(run.seconds for run in runs))
    for name, (size, *pair) in entrants.items():
        add(f"{name}, by the GPU's clock", size, *map(busy_seconds, pair))
    table.exit()
