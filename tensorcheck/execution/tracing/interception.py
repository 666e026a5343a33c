"""Sees each call of a traced module, and what else a tracer must know: scaled losses, gradients and graphs.

While any tracer is open, some of torch's functions are replaced, as torch.fx replaces one. Hooks on the modules would
take twice as long, go along into each copy of the model, miss what later hooks change, and turn off fused paths.
"""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame

from tensorcheck.collector import rare_collections

Intercept = Callable[..., Any]  # takes the module's own call, the module, and the tuple and the dict of its arguments


class Observer:
    """Takes over the calls of some modules, by their ids, and keeps those alive. It may heed the other events too."""

    def __init__(self, intercepts: Mapping[int, Intercept]) -> None:
        self.intercepts = intercepts

    def on_scale(self, scaler: Any) -> None:
        """A GradScaler is about to scale a loss."""

    def on_gradients(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        """`torch.autograd.grad` is about to return these, which it does not leave in `.grad`."""

    def on_compiled_graph(self, inputs: Sequence[Any]) -> None:
        """A graph of `torch.compile` is about to run."""

    def on_cuda_graph(self) -> None:
        """A CUDA graph is about to be replayed."""


_observers: tuple[Observer, ...] = ()
_intercepts: dict[int, Intercept] = {}
_replaced, _lock = ExitStack(), threading.Lock()


def begin(observer: Observer) -> None:
    """An observer whose intercepts have changed begins again."""
    with _lock:
        if not _observers:
            _replace(torch.nn.Module, "__call__", _calling)
            _replace(torch.amp.GradScaler, "scale", _scaling)
            _replace(torch.autograd, "_engine_run_backward", _differentiating)
            _replace(torch.cuda.CUDAGraph, "replay", _replaying)
            _replace(eval_frame, "_callback_from_stance", _entering)
        _observe(_observers if observer in _observers else (*_observers, observer))


def end(observer: Observer) -> None:
    with _lock:
        _observe(tuple(other for other in _observers if other is not observer))
        if not _observers:
            _replaced.close()


def uncompiled(module: Any) -> Any:
    """Gives the module for which the wrapper of `torch.compile` stands, and any other as it is."""
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def _observe(observers: tuple[Observer, ...]) -> None:
    """Joins the intercepts of all open tracers, which may share modules."""
    global _observers
    _observers = observers
    _intercepts.clear()
    for observer in observers:
        for key, intercept in observer.intercepts.items():
            _intercepts[key] = partial(_in_turn, intercept, _intercepts[key]) if key in _intercepts else intercept


def _in_turn(outer: Intercept, inner: Intercept, call: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return outer(lambda *_, **__: inner(call, module, args, kwargs), module, args, kwargs)


def _replace(owner: object, name: str, replacing: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(replacing(original)))
    _replaced.callback(setattr, owner, name, original)


def _calling(call: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = torch.compiler.is_compiling

    def traced_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():  # which keeps all of this out of a compiled graph
            intercept = _intercepts.get(id(uncompiled(module)))
            if intercept:
                return intercept(call, module, args, kwargs)
        return call(module, *args, **kwargs)

    return traced_call


def _scaling(scale: Callable[..., Any]) -> Callable[..., Any]:
    def noted_scale(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            for observer in _observers:
                observer.on_scale(scaler)
        return scale(scaler, outputs)

    return noted_scale


def _differentiating(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def noted_backward(*args: Any, **kwargs: Any) -> Any:
        with rare_collections():
            gradients = run_backward(*args, **kwargs)
        if gradients:
            _outputs, _given, _retains_graph, _creates_graph, inputs, *_ = args
            for observer in _observers:
                observer.on_gradients(inputs, gradients)
        return gradients

    return noted_backward  # type: ignore[no-any-return]


def _replaying(replay: Callable[..., Any]) -> Callable[..., Any]:
    def noted_replay(graph: Any) -> Any:
        is_compiled = sys._getframe(1).f_globals.get("__name__", "").startswith("torch._inductor")
        if not is_compiled:  # else it has been noted already, with its inputs
            for observer in _observers:
                observer.on_cuda_graph()
        return replay(graph)

    return noted_replay


def _entering(callback_from_stance: Callable[..., Any]) -> Callable[..., Any]:
    """Notes the graphs of `torch.compile`, also those that were compiled before the tracer was opened.

    torch has no hook for that. But it runs each graph in a wrapper that first asks for its stance, and the code that
    calls the wrapper knows it as `__compiled_fn_` and a number.
    """

    def noted_entry(callback: Any) -> Any:
        compiler = set_eval_frame(None)  # which some versions of torch leave on here, and which would compile all this
        try:
            wrapper = sys._getframe(1)
            names = wrapper.f_back.f_code.co_names if wrapper.f_back else ()
            if callback is None and any(name.startswith("__compiled_fn_") for name in names):
                for observer in _observers:
                    observer.on_compiled_graph(wrapper.f_locals["args"])
            return callback_from_stance(callback)
        finally:
            set_eval_frame(compiler)

    eval_frame.skip_code(noted_entry.__code__)
    return noted_entry
