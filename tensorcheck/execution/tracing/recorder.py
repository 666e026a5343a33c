"""Notes what crosses between a model's modules, forward and backward.

Whatever is first seen at a module's boundary was made by the code that was running. That holds for tensors, and for the
nodes of autograd's graph. A node whose gradient goes to another call's node gets a hook. A hook on a tensor would not
do: it sees only the sum over all of the tensor's uses.
"""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from tensorcheck.collector import rare_collections
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.tracing import interception
from tensorcheck.execution.tracing.log import Call, Log, Site, Way
from tensorcheck.execution.tracing.readings import Readings, floats_in
from tensorcheck.execution.tracing.sight import Sight

OUTSIDE = Site("", "", None)
LONGEST_LOG = 50_000  # crossings, after which a log is handed over although nobody has asked
OBJECT_DEPTH = 3  # of a module's output, as for a distribution that is made of others
INPUT, OUTPUT, GRADIENT = Way.INPUT, Way.OUTPUT, Way.GRADIENT  # an enum's members are slow to look up


class _Thread(threading.local):
    """The forward pass that a thread is in."""

    call: Call | None = None
    is_repeat: bool = False  # activation checkpointing runs it again within the backward pass
    is_opaque: bool = False  # the call is seen only from outside

    def __init__(self) -> None:
        self.owners: dict[Any, Call] = {}  # of the graph's nodes
        self.outputs: dict[tuple[Any, int], list[Call]] = {}  # the calls that have returned each result of a node


class Recorder(interception.Observer):
    def __init__(
        self, model: Any, readings: Readings, sums_gradients: bool, blocks_only: bool, on_full: Callable[[Log], None]
    ) -> None:
        """With `sums_gradients`, it notes the whole gradient of every module's outputs, and else only the model's."""
        super().__init__({})
        self._model, self.sight = model, Sight()
        self._readings, self._sums_gradients, self._on_full = readings, sums_gradients, on_full
        self._blocks_only = blocks_only
        self._log, self._thread, self._lock = Log(), _Thread(), threading.RLock()
        self._is_in_backward = False
        self.is_open = False

    def _find_modules(self) -> None:
        self._modules = _sites(self._model)
        self._children = self._present_children()
        self._weights = [(Call(site), module._parameters) for module, site in reversed(self._modules)]
        self._tied = _tied_weights(self._each_weight())
        self.intercepts = {id(module): partial(self._run, site) for module, site in self._modules}

    def _present_children(self) -> list[Any]:
        return [child for module, _ in self._modules for child in module._modules.values()]

    def _each_weight(self) -> Iterator[tuple[Call, str, Any]]:
        """Gives those that the modules have now, since FSDP swaps them, from the last layer to the first."""
        return ((call, name, x) for call, named in self._weights for name, x in named.items() if x is not None)

    def open(self) -> None:
        self._find_modules()
        interception.begin(self)
        self.is_open = True

    def close(self) -> None:
        interception.end(self)
        with self._lock:
            self.is_open = False
            self._log.deliveries += self._readings.finish()

    def take_log(self) -> Log:
        with self._lock:
            log, self._log = self._log, Log()
            log.deliveries += self._readings.finish()
            return log

    def on_scale(self, scaler: Any) -> None:
        self._log.scaler = scaler

    def on_gradients(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        by_id = dict(zip(map(id, inputs), gradients, strict=True))
        if any(id(weight) in by_id for _, _, weight in self._each_weight()):
            self._note_weight_gradients(lambda weight: by_id.get(id(weight)))

    def on_compiled_graph(self, inputs: Sequence[Any]) -> None:
        if self._is_outside():
            self.sight.note_compiled_graph(inputs, [weight for _, _, weight in self._each_weight()])

    def on_cuda_graph(self) -> None:
        if self._is_outside():
            self.sight.note_cuda_graph()

    def _is_outside(self) -> bool:
        """Whether the running code is no part of a module's call, or of a backward pass."""
        return self._thread.call is None and not _is_in_backward_pass()

    def _run(self, site: Site, run: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        thread = self._thread
        caller = thread.call
        if caller is None:
            return self._run_pass(site, run, module, args, kwargs)
        if thread.is_opaque:
            return run(module, *args, **kwargs)
        call = Call(site, caller)
        self._cross(INPUT, caller, call, floats_in(kwargs.values(), floats_in(args, [])))
        thread.call = call
        is_compiled = module._compiled_call_impl is not None or interception.uncompiled(module) is not module
        thread.is_opaque = is_compiled or (site.is_block and self._blocks_only)
        try:
            output = run(module, *args, **kwargs)
        finally:
            thread.call, thread.is_opaque = caller, False
        tensors = floats_in((output,), [], OBJECT_DEPTH)
        self._cross(OUTPUT, call, caller, tensors)
        if self._sums_gradients or not caller.caller:
            self._await_gradients(call, tensors)
        return output

    def _run_pass(self, site: Site, run: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        """Runs a module that no traced one has called. The code around it counts as its parent's."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise TensorcheckError("a Tracer cannot be part of a CUDA graph; capture it outside the `with` block")
        thread = self._thread
        thread.is_repeat = _is_in_backward_pass()
        self.sight.note_call()
        if thread.is_repeat:
            self._join_backward()
        else:
            self._is_in_backward = False  # if an error has ended it
            if len(self._log.crossings) > LONGEST_LOG:
                self._on_full(self.take_log())
            if self._present_children() != self._children:  # as when adapters are added
                self.open()
            if site.parent is not OUTSIDE and _is_in_a_forward_of(self.intercepts):
                self.sight.note_direct_forward()
        thread.call = outside = Call(site.parent or OUTSIDE)
        for x, owner in (*((x, outside) for x in floats_in((args, kwargs), [])), *self._tied):
            if x.requires_grad and torch.is_grad_enabled() and not x.is_inference():
                thread.owners[torch.autograd.graph.get_gradient_edge(x).node] = owner
        try:
            with rare_collections():
                return self._run(site, run, module, args, kwargs)
        finally:
            thread.call, thread.owners, thread.outputs = None, {}, {}
            if not thread.is_repeat:
                with self._lock:
                    self._readings.end_pass()

    def _cross(self, way: Way, maker: Call, taker: Call, tensors: Sequence[Any]) -> None:
        thread = self._thread
        for x in tensors:
            node = x.grad_fn
            if node is not None and node not in thread.owners:
                self._claim(node, maker, thread.owners)
        if not thread.is_repeat:
            self._note(way, maker, taker, tensors)

    def _note(self, way: Way, maker: Call, taker: Call, tensors: Sequence[Any]) -> None:
        with self._lock:
            self._log.crossings.append((way, maker, taker, [self._readings.take(x, maker.site.name) for x in tensors]))

    def _claim(self, last: Any, call: Call, owners: dict[Any, Call]) -> None:
        """Gives a call the new nodes that lead to one of its results."""
        owners[last], nodes = call, [last]
        for node in nodes:
            edges, exits = node.next_functions, []
            for place, (earlier, _) in enumerate(edges):
                if earlier is not None:
                    owner = owners.get(earlier)
                    if owner is None:
                        owners[earlier] = call
                        nodes.append(earlier)
                    elif owner is not call:
                        exits.append((place, owner))
            if exits:
                node.register_hook(partial(self._handed_back, call, exits))
            elif not edges:  # a weight's gradient would be copied if it were held, so it is read once it is in place
                del owners[node]

    def _await_gradients(self, call: Call, outputs: Sequence[Any]) -> None:
        for x in outputs:
            if x.grad_fn is not None:
                calls = self._thread.outputs.setdefault((x.grad_fn, x.output_nr), [])
                if not calls:
                    x.grad_fn.register_prehook(partial(self._given, calls, x.output_nr))
                calls.append(call)

    def _given(self, calls: Sequence[Call], place: int, gradients: Sequence[Any]) -> None:
        """Notes the whole gradient of a tensor that some calls have returned, one through the other."""
        if self.is_open and gradients[place] is not None:
            self._join_backward()
            for call in reversed(calls):
                self._note(Way.WHOLE_GRADIENT, call.caller or call, call, [gradients[place]])

    def _handed_back(self, call: Call, exits: Sequence[tuple[int, Call]], gradients: Sequence[Any], _: Any) -> None:
        if not self.is_open:
            return
        self._join_backward()
        for place, taker in exits:
            if gradients[place] is not None:
                self._note(GRADIENT, call, taker, (gradients[place],))

    def _join_backward(self) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._end_backward))  # after those by which DDP and FSDP wait for the other ranks

    def _end_backward(self) -> None:
        self._is_in_backward = False
        self._note_weight_gradients(lambda weight: weight.grad if weight.is_leaf else None)

    def _note_weight_gradients(self, gradient_of: Callable[[Any], Any]) -> None:
        with self._lock:
            for call, name, weight in self._each_weight():
                gradient = gradient_of(weight)
                if gradient is not None:
                    self._note(Way.WEIGHT_GRADIENT, call, Call(Site(name, "", call.site)), (gradient,))
            self._readings.end_pass()


def _is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_in_a_forward_of(modules: Container[int]) -> bool:
    """Whether the `forward` of a module with one of these ids is among the callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and id(frame.f_locals.get(code.co_varnames[0])) in modules:
            return True
    return False


def _tied_weights(weights: Iterator[tuple[Call, str, Any]]) -> list[tuple[Any, Call]]:
    """Gives the weights that several modules have, each as a call. A whole gradient would not tell who spoilt it."""
    owners: dict[Any, list[Call]] = {}
    for call, name, weight in weights:
        owners.setdefault(weight, []).append(Call(Site(name, "", call.site)))
    return [(weight, calls[0]) for weight, calls in owners.items() if len(calls) > 1]


def _sites(model: Any) -> list[tuple[Any, Site]]:
    """Gives each module once, under its first name. The wrappers of `torch.compile` add nothing to a name."""
    sites: dict[int, tuple[Any, Site]] = {}

    def visit(module: Any, name: str, parent: Site, is_block: bool) -> None:
        module = interception.uncompiled(module)
        if id(module) in sites:
            return
        children = [(key, child) for key, child in module._modules.items() if child is not None]
        site = Site(name, type(module).__name__, parent, is_block and bool(children))
        sites[id(module)] = module, site
        never_runs = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
        is_a_list = never_runs or isinstance(module, torch.nn.Sequential)
        kinds = Counter(type(child) for _, child in children)
        for key, child in children:
            visit(
                child,
                f"{name}.{key}" if name else key,
                parent if never_runs else site,
                is_a_list and kinds[type(child)] > 1,
            )

    visit(model, "", OUTSIDE, False)
    return list(sites.values())
