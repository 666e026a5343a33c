"""Logits KL on a GPU, with its final merge, beside torch."""

from functools import partial

import torch
from harness import Table, race, repeat, timed
from torch_kl import agree, logits_kl

from tensorcheck import ops

CALLS = 20

if __name__ == "__main__":
    table = Table(f"compare on {torch.cuda.get_device_name()}")
    both = torch.empty(2, 4096, 131072, dtype=torch.bfloat16, device="cuda").normal_(0, 3)
    (x, y), compiled = both, torch.compile(logits_kl, dynamic=False)
    agree(ops.logits_kl(x, y), x, y)
    entrants = partial(ops.logits_kl, x, y), both.view(torch.float32).sum, partial(compiled, x, y)
    ours, plain, peer = race(*(timed(partial(repeat, work, CALLS), torch.cuda.synchronize) for work in entrants))
    rates = [f"{CALLS * both.nbytes / result.seconds / 1e9:,.0f} GB/s" for result in (ours, plain, peer)]
    share = 100 * plain.seconds / ours.seconds
    table.add("KL of 4096 x 131072 BF16 logits", f"{rates[0]}; a plain read {rates[1]}", share, "%", least=85)
    table.add("The same, against torch.compile", rates[2], peer.seconds / ours.seconds, "x as fast", least=2.5)
    table.exit()
