"""Steps in where a library has no hook: between writing a save, uploading it, and deleting the one before."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

Method = Callable[..., Any]


class Wrapper:
    """Stands for a method, and passes each call to `replacement`, with the original before the arguments."""

    def __init__(self, original: Method, replacement: Method) -> None:
        update_wrapper(self, original, updated=())
        self.original = original
        self.call: Method = partial(replacement, original)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.call(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives the plain method to a copy of its owner, such as the one in a data loader's worker."""
        return partial, (self.original,)


@contextmanager
def wrapped(owner: Any, name: str, replacement: Method) -> Iterator[None]:
    """Wraps a method of one object for a while."""
    wrapper, was_its_own = Wrapper(getattr(owner, name), replacement), name in vars(owner)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if vars(owner).get(name) is not wrapper:  # something else has wrapped it since
            wrapper.call = wrapper.original
        elif was_its_own:
            setattr(owner, name, wrapper.original)
        else:
            delattr(owner, name)
