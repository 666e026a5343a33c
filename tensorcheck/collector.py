"""Keeps Python's garbage collector out of a job's way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEW_OBJECTS = 200_000  # between two collections


@contextmanager
def rare_collections() -> Iterator[None]:
    """Makes collections rare. Records hold no cycles, and with torch loaded the search doubles a scan's time."""
    before = gc.get_threshold()
    is_raised = 0 < before[0] < NEW_OBJECTS  # not if the collector is off, or if another thread's job has raised it
    if is_raised:
        gc.set_threshold(NEW_OBJECTS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*before)
