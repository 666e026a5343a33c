"""What the processes of a run tell each other. Every rank must make the same calls in the same order."""

from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Waits for all ranks, and gives the value of each."""
    if not _are_several():
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def on_any(flag: bool, device: Any) -> bool:
    """It costs less than `gather`, so it may be called at every step."""
    if not _are_several():
        return flag
    count = torch.tensor(int(flag), device=device)
    distributed.all_reduce(count)
    return bool(count)


def _are_several() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())
