"""Runs a model a layer at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from tensorcheck import devices
from tensorcheck.commands.probe.lazy import LazyValues
from tensorcheck.execution.run import Reader
from tensorcheck.execution.tracing import interception
from tensorcheck.execution.tracing.modules import ModuleTotals
from tensorcheck.execution.tracing.origin import first_faults
from tensorcheck.execution.tracing.readings import Readings
from tensorcheck.execution.tracing.recorder import Recorder
from tensorcheck.records.tracing import ModuleStatistics, Origin

LISTS = torch.nn.ModuleList, torch.nn.Sequential


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


OnLayer = Callable[[str, Callable[..., Any], Any, Arguments], Any]  # takes a name, the call, a module and its arguments


class WatchedRun(NamedTuple):
    output: Any
    origin: Origin | None
    modules: tuple[ModuleStatistics, ...]
    layers: list[str]  # that ran, in order


@dataclass
class Runnable:
    """A module, and the store of its lazy weights. That of a live module stays empty."""

    module: Any
    store: LazyValues
    dtype: Any = None  # in which it takes floats, unless those are left as they are

    @cached_property
    def blocks(self) -> set[str]:
        """Names the members of lists that have modules of their own, and a plain list's members if none has."""
        modules = dict(self.module.named_modules())
        members = [name for name in modules if name and isinstance(modules[name.rpartition(".")[0]], LISTS)]
        return {name for name in members if modules[name]._modules} or set(members)

    @cached_property
    def candidates(self) -> dict[str, Any]:
        """Gives the modules with weights that hold no block, or are in one. A layer is the outermost to run."""
        found, holds_blocks = {}, {""} | {outer for name in self.blocks for outer in outer_names(name)}
        for name, module in self.module.named_modules():
            is_in_a_block = name in self.blocks or not self.blocks.isdisjoint(outer_names(name))
            has_weights = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
            if has_weights and (is_in_a_block or name not in holds_blocks):
                found[name] = module
        return found or {"": self.module}

    def run(self, arguments: Arguments, on_layer: OnLayer | None = None) -> Any:
        """Runs it from a fixed random state. The weights that a layer has read are dropped when it ends."""
        depth = 0

        def intercept(name: str, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
            nonlocal depth
            if depth:
                return call(module, *args, **kwargs)
            depth += 1
            try:
                if on_layer:
                    return on_layer(name, call, module, Arguments(args, kwargs))
                return call(module, *args, **kwargs)
            finally:
                depth -= 1
                self.store.release()

        intercepts = {id(module): partial(intercept, name) for name, module in self.candidates.items()}
        observer = interception.Observer(intercepts)
        interception.begin(observer)
        try:
            with torch.no_grad(), restoring_random_state(self.store.device):
                torch.default_generator.manual_seed(0)
                if self.store.device.type == "cuda":
                    torch.cuda.manual_seed(0)
                return self.module(*arguments.args, **arguments.kwargs)
        finally:
            interception.end(observer)
            self.store.release()

    def watch(self, arguments: Arguments, reader: Reader) -> WatchedRun:
        """Runs it as a `Tracer` with statistics does."""
        layers: dict[str, None] = {}

        def note(name: str, call: Callable[..., Any], module: Any, given: Arguments) -> Any:
            layers[name] = None
            return call(module, *given.args, **given.kwargs)

        npu = devices.as_npu(reader.device)
        readings = Readings(npu.machine if npu else "auto", reader.threads)
        recorder = Recorder(self.module, readings, sums_gradients=False, blocks_only=False, on_full=lambda _: None)
        recorder.open()
        try:
            output = self.run(arguments, note)
        finally:
            recorder.close()
        log, totals = recorder.take_log(), ModuleTotals()
        totals.add(log)
        return WatchedRun(output, next(first_faults(log, has_ranks=False), None), totals.statistics(), list(layers))


def outer_names(name: str) -> Iterator[str]:
    """Gives the names of the modules that hold a module or a weight, from the innermost, without the model's own."""
    while name := name.rpartition(".")[0]:
        yield name


def restoring_random_state(device: Any) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
