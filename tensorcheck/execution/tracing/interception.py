"""Sees each call of a traced module, and each loss that is scaled.

While any tracer is open, two methods of torch's classes are replaced, as torch.fx replaces one. Hooks on the modules
would take twice as long, go along into each copy of the model, miss what later hooks change, and turn off fused paths.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch

Intercept = Callable[..., Any]  # takes the module's own call, the module, and the tuple and the dict of its arguments

_intercepts: dict[int, Intercept] = {}  # by a module's id
_open: dict[object, tuple[Mapping[int, Intercept], Callable[[Any], None]]] = {}
_replaced, _lock = ExitStack(), threading.Lock()


def begin(owner: object, intercepts: Mapping[int, Intercept], on_scale: Callable[[Any], None]) -> None:
    """The owner keeps the modules alive until it ends."""
    with _lock:
        if not _open:
            _replace(torch.nn.Module, "__call__", _calling)
            _replace(torch.amp.GradScaler, "scale", _scaling)
        _open[owner] = intercepts, on_scale
        _gather()


def end(owner: object) -> None:
    with _lock:
        del _open[owner]
        _gather()
        if not _open:
            _replaced.close()


def _gather() -> None:
    """Joins the intercepts of all open tracers, which may share modules."""
    _intercepts.clear()
    for intercepts, _ in _open.values():
        for key, intercept in intercepts.items():
            _intercepts[key] = partial(_in_turn, intercept, _intercepts[key]) if key in _intercepts else intercept


def _in_turn(outer: Intercept, inner: Intercept, call: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return outer(lambda *_, **__: inner(call, module, args, kwargs), module, args, kwargs)


def _replace(kind: type, name: str, replacing: Callable[[Any], Any]) -> None:
    original = getattr(kind, name)
    setattr(kind, name, wraps(original)(replacing(original)))
    _replaced.callback(setattr, kind, name, original)


def _calling(call: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = torch.compiler.is_compiling

    def traced_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():  # which keeps all of this out of a compiled graph
            # What `torch.compile` returns stands for its module.
            intercept = _intercepts.get(id(module.__dict__["_modules"].get("_orig_mod", module)))
            if intercept:
                return intercept(call, module, args, kwargs)
        return call(module, *args, **kwargs)

    return traced_call


def _scaling(scale: Callable[..., Any]) -> Callable[..., Any]:
    def noted_scale(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            for _, on_scale in list(_open.values()):
                on_scale(scaler)
        return scale(scaler, outputs)

    return noted_scale
