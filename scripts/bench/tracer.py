"""What `Tracer` adds to a training step, beside what people use instead."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
import transformers
from harness import Run, Table, race, repeat, timed
from transformers.debug_utils import DebugUnderflowOverflow

import tensorcheck

STEPS = 3  # that are timed together
Watch = Callable[[], AbstractContextManager[Callable[[], object] | None]]  # gives what is called after each step


def llama(device: str, dtype: torch.dtype, **sizes: int) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
        return transformers.LlamaForCausalLM(config).to(dtype)


def tracing(model: torch.nn.Module, statistics: bool = False, blocks_only: bool = False) -> Watch:
    """Each step's result is read after the optimizer's work has been queued."""
    tracer = tensorcheck.Tracer(model, statistics=statistics, blocks_only=blocks_only)

    def read() -> None:
        result = tracer.check()
        if not result.finite or bool(result.modules) != statistics:
            sys.exit(f"unexpected: {result}")

    @contextmanager
    def watch() -> Iterator[Callable[[], None]]:
        with tracer:
            yield read

    return watch


@contextmanager
def leaf_hooks(model: torch.nn.Module) -> Iterator[Callable[[], object]]:
    """The norm of each leaf's output and of its gradient, read once a step."""
    norms = []

    def note(x: torch.Tensor) -> None:
        norms.append(torch.linalg.vector_norm(x.detach(), dtype=torch.float32))

    def hook(_module: object, _inputs: object, output: object) -> None:
        if torch.is_tensor(output) and output.requires_grad:
            note(output)
            output.register_hook(note)

    def read() -> None:
        torch.stack(norms).tolist()
        norms.clear()

    handles = [module.register_forward_hook(hook) for module in model.modules() if not list(module.children())]
    yield read
    for handle in handles:
        handle.remove()


@contextmanager
def transformers_debugger(model: torch.nn.Module) -> Iterator[None]:
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


def compare(table: Table, work: str, model: torch.nn.Module, shape: tuple[int, int], most: tuple[float, float]) -> None:
    tokens = torch.randint(model.config.vocab_size, shape, device=model.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None

    def step(read: Callable[[], object] | None) -> None:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        if read:
            read()

    def entrant(watch: Watch) -> Run:
        with watch() as read:
            return timed(partial(repeat, partial(step, read), STEPS), wait)()

    def added(*watches: Watch, rounds: int) -> tuple[float, list[float]]:
        plain, *others = race(*(partial(entrant, w) for w in (nullcontext, *watches)), rounds=rounds, shuffled=True)
        return plain.seconds / STEPS, [100 * (other.seconds / plain.seconds - 1) for other in others]

    tracers = tracing(model), tracing(model, blocks_only=True), tracing(model, statistics=True)
    seconds, (watching, blocks, statistics, hooks) = added(*tracers, partial(leaf_hooks, model), rounds=15)
    anomalies = partial(torch.autograd.set_detect_anomaly, True)
    _, (debugger, anomaly) = added(partial(transformers_debugger, model), anomalies, rounds=1)
    peers = f"hooks on leaves {hooks:.1f}%, DebugUnderflowOverflow {debugger:.0f}%, detect_anomaly {anomaly:.0f}%"
    table.add(f"{work}, watching", f"a step of {seconds * 1e3:.1f} ms; {peers}", watching, "%", most=most[0])
    table.add(f"{work}, watching blocks only", "", blocks, "%", most=most[0])
    table.add(f"{work}, with statistics", "", statistics, "%", most=most[1])


if __name__ == "__main__":
    results = Table("Tracer on the CPU")
    small = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "vocab_size": 4096}
    compare(
        results,
        "4 layers of 256, 1,024 tokens",
        llama("cpu", torch.float32, num_hidden_layers=4, **small),
        (4, 256),
        (5, 10),
    )
    results.exit()
