"""What the processes of a run tell each other. Every rank must make the same calls in the same order."""

import sys
from typing import Any, TypeVar

T = TypeVar("T")


def is_first() -> bool:
    distributed = _distributed()
    return not distributed or distributed.get_rank() == 0


def are_several() -> bool:
    distributed = _distributed()
    return bool(distributed and distributed.get_world_size() > 1)


def gather(value: T) -> list[T]:
    """Waits for all ranks, and gives the value of each."""
    distributed = _distributed()
    if not distributed:
        return [value]
    values = [value] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def on_any(flag: bool, device: Any) -> bool:
    """Whether any rank has the flag set. It costs less than `gather`. The device defaults to the back end's own."""
    distributed = _distributed()
    if not distributed:
        return flag
    count = sys.modules["torch"].tensor(int(flag), device=device or distributed.get_backend_config().partition(":")[0])
    distributed.all_reduce(count)
    return bool(count)


def _distributed() -> Any:
    """Gives torch.distributed if the run has ranks, and never imports it."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
