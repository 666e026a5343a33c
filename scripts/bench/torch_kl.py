"""The peer of `tensorcheck kl`: python torch_kl.py REFERENCE OTHER"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def load(path: str | Path) -> torch.Tensor:
    return load_file(path)["logits"]


def logits_kl(x: torch.Tensor, y: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    p, q = x.log_softmax(-1, dtype=dtype), y.log_softmax(-1, dtype=dtype)
    return (p.exp() * (p - q)).sum(-1)


def in_batches(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.cat(list(map(logits_kl, x.split(16), y.split(16))))


def agree(result: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    torch.testing.assert_close(result[-16:], logits_kl(x[-16:], y[-16:], torch.float64), rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    print(in_batches(*map(load, sys.argv[1:])).mean().item())
