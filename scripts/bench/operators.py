"""`tensorcheck.ops` beside torch, on the same tensors and cores."""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
from harness import Table, race, repeat, timed
from torch.linalg import vector_norm
from torch.nn.functional import kl_div

from tensorcheck import ops
from tensorcheck.system import usable_cores

SIDE = 16384  # 256M values
TENSORS = 1000
AXES = {None: "whole", 0: "first axis", -1: "last axis"}


class Contest:
    def __init__(self, table: Table, device: str, dtype: torch.dtype) -> None:
        self.table, self.on_gpu, self.label = table, device == "cuda", "BF16" if dtype is torch.bfloat16 else "F32"
        self.x = torch.randn(SIDE // 16, SIDE, device=device).to(dtype).repeat(16, 1)

    def seconds(self, *entrants: Callable[[], object]) -> list[float]:
        """GPU calls are queued one behind another, as in a training step."""
        calls, wait = (50, torch.cuda.synchronize) if self.on_gpu else (1, lambda: None)
        racers = [timed(partial(repeat, entrant, calls), wait) for entrant in entrants]
        runs = [racer() for racer in racers]
        if self.on_gpu or runs[1].seconds < 1:  # on a CPU torch takes seconds for some, which one round settles
            runs = race(*racers, rounds=5)
        return [run.seconds / calls for run in runs]

    def add(self, work: str, ours: Callable[[], object], peer: Callable[[], object], least: float = 1) -> None:
        ours()  # compiles
        mine, theirs = self.seconds(ours, peer)
        measured = f"{mine * 1e3:.4g} ms; torch {theirs * 1e3:.4g} ms"
        self.table.add(f"{self.label} {work}", measured, theirs / mine, "x as fast", least=least)

    def finiteness(self) -> None:
        x = self.x
        if not ops.all_finite(x):
            sys.exit("all_finite found a fault in clean data")
        if not self.on_gpu:
            self.add("`all_finite`", lambda: ops.all_finite(x), lambda: x.isfinite().all(), 10)
            return
        ours, plain = self.seconds(lambda: ops.all_finite(x), lambda: x.view(torch.float32).sum().item())
        measured = f"{x.nbytes / ours / 1e9:,.0f} GB/s; a plain read {x.nbytes / plain / 1e9:,.0f} GB/s"
        self.table.add(f"{self.label} `all_finite`", measured, 100 * plain / ours, "%", least=85)

    def norms(self) -> None:
        x = self.x
        self.add("`squared_l2_norm`", partial(ops.squared_l2_norm, x), partial(vector_norm, x))
        for p in (0, 1, 2, math.inf, -math.inf):
            for axis, name in AXES.items():
                self.add(
                    f"`p_norm`, p = {p}, {name}", partial(ops.p_norm, x, p, axis), partial(vector_norm, x, p, axis)
                )
        self.add("`p_norm`, p = 3", partial(ops.p_norm, x, 3), partial(vector_norm, x, 3), 2 if self.on_gpu else 4)

    def norm_gradients(self) -> None:
        x = self.x.detach().requires_grad_()
        for p, axis in ((1, None), (2, None), (2, 0), (2, -1), (3, None), (math.inf, None)):
            dout, peer = backward(vector_norm(x, p, axis), x)
            self.add(f"`p_norm_grad`, p = {p}, {AXES[axis]}", partial(ops.p_norm_grad, x, dout, p, axis), peer)
        dout, peer = backward(x.square().sum(), x)
        self.add("`squared_l2_norm_grad`", partial(ops.squared_l2_norm_grad, x, dout), peer)

    def kl(self) -> None:
        x, target = self.x.log_softmax(-1), self.x.flip(-1).softmax(-1)
        peer = partial(kl_div, x, target, reduction="batchmean")
        self.add("`kldiv_loss`", partial(ops.kldiv_loss, x, target, "batchmean"), peer, 3)
        x.requires_grad_()
        dout, peer = backward(peer(), x)
        self.add("`kldiv_loss_grad`", partial(ops.kldiv_loss_grad, x, target, dout, "batchmean"), peer)

    def unscale(self) -> None:
        xs = [part.clone() for part in self.x.view(-1).chunk(TENSORS)]
        inverse = torch.full((1,), 1 / 1024, device=self.x.device)
        # torch's GPU kernel has no BF16, so it is given the same bytes as F16.
        theirs = [x.view(torch.float16) for x in xs] if self.on_gpu and self.label == "BF16" else xs

        def peer() -> tuple[list[torch.Tensor], bool]:
            copies, found = [x.clone() for x in theirs], torch.zeros_like(inverse)
            torch._amp_foreach_non_finite_check_and_unscale_(copies, found, inverse)
            return copies, bool(found)

        self.add("`check_finite_and_unscale`", partial(ops.check_finite_and_unscale, xs, 1024), peer)


def backward(result: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, Callable[[], object]]:
    """A `dout`, and autograd's backward pass alone."""
    dout = torch.ones_like(result)
    return dout, partial(torch.autograd.grad, result, x, dout, retain_graph=True)


def main(device: str, title: str) -> None:
    """Names on the command line choose among the contests."""
    table = Table(f"operators on {title}")
    for dtype in (torch.bfloat16, torch.float32):
        contest = Contest(table, device, dtype)
        for name in sys.argv[1:] or ("finiteness", "norms", "norm_gradients", "kl", "unscale"):
            getattr(contest, name)()
    table.exit()


if __name__ == "__main__":
    torch.set_num_threads(cores := usable_cores())
    main("cpu", f"{cores} cores")
