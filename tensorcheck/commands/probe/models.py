"""Probes one model, which is saved or live, against another if there is one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from tensorcheck.commands.probe import language
from tensorcheck.commands.probe.blocks import Arguments, Runnable
from tensorcheck.commands.probe.comparison import LayerComparison
from tensorcheck.commands.probe.lazy import LazyValues
from tensorcheck.commands.probe.options import ProbeOptions
from tensorcheck.commands.probe.saved import SavedModel
from tensorcheck.commands.probe.trial import IsKept, Trial
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.run import Reader
from tensorcheck.execution.tracing.readings import FLOATS, TORCH
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.probing import ProbeReport
from tensorcheck.rules.tokenizers import TOKENIZER_DIFFERS


def probe_one(model: Any, reference: Any, options: ProbeOptions, reader: Reader, is_kept: IsKept) -> ProbeReport:
    """Probes a `SavedModel` or a module. What stops the work is listed, and makes the report incomplete."""
    path = model.path if isinstance(model, SavedModel) else None
    findings: list[Finding] = []
    gaps: list[NotChecked] = []
    facts, trial = ProbeReport(model=path or type(model).__name__, findings=(), not_checked=()), None
    try:
        with ExitStack() as modes:
            findings += model.findings() if isinstance(model, SavedModel) else ()
            errors = [finding for finding in findings if finding.severity == "error"]
            if errors and not any(map(is_kept, errors)):
                raise TensorcheckError("it was not run, since it does not load")
            if not errors:
                runnable = modes.enter_context(_runnable(model, TORCH.torch_dtypes[options.dtype]))
                trial = Trial(runnable, path, reader, is_kept, _described(facts, runnable, options))
                _run(trial, model, reference, options)
                if reference is not None:
                    comparison = modes.enter_context(_comparison(runnable, model, reference, options))
                    trial.compare(comparison, options.max_mean)
    except TensorcheckError as error:
        gaps.append(NotChecked(path=path, reason=str(error), blocking=True))
    if trial:
        facts, findings, gaps = trial.facts, findings + trial.findings, gaps + trial.gaps
    return replace(facts, findings=tuple(findings), not_checked=tuple(gaps))


def _described(facts: ProbeReport, model: Runnable, options: ProbeOptions) -> ProbeReport:
    """Adds its class, and the dtype in which it runs."""
    of_weights = (FLOATS[x.dtype] for x in model.module.parameters() if x.dtype in FLOATS)
    dtype = options.dtype if model.dtype else next(of_weights, options.dtype)
    return replace(facts, architecture=type(model.module).__name__, dtype=dtype.name)


def _run(trial: Trial, model: Any, reference: Any, options: ProbeOptions) -> None:
    module, is_saved = trial.model.module, isinstance(model, SavedModel)
    if options.inputs is not None:
        trial.run([_arguments_of(options.inputs)])
        trial.judge_activations()
        return
    if not is_saved and not hasattr(module, "config"):
        raise TypeError("a module that is not of transformers or diffusers needs `inputs=`")
    tokenizer = next((side.tokenizer for side in (model, reference) if isinstance(side, SavedModel)), None)
    trial.run_by_itself(tokenizer, options.text, language.SHORT if reference is None else language.LONG)
    trial.judge_activations()
    if is_saved and tokenizer:
        trial.judge_ending(tokenizer, model.documents.stops or (model.reference and model.reference.documents.stops))
    if is_saved and isinstance(reference, SavedModel) and tokenizer and reference.tokenizer not in (None, tokenizer):
        own, wanted = (language.all_ids(side, options.text) for side in (tokenizer, reference.tokenizer))
        if own != wanted:
            problem = "The two tokenizers give other ids for the same text"
            trial.findings.append(TOKENIZER_DIFFERS.finding(problem, trial.path))


@contextmanager
def _runnable(model: Any, dtype: Any, adapter: str | None = None) -> Iterator[Runnable]:
    """Readies a model to run. A live module stays where it lies and in its own dtypes, and gets its modes back."""
    if isinstance(model, SavedModel):
        yield model.runnable(dtype, adapter)
        return
    if adapter:
        raise TensorcheckError("an adapter can be applied only to a reference that is saved")
    store = LazyValues(next((x.device for x in chain(model.parameters(), model.buffers())), "cpu"))
    store.rounding = {name: torch.finfo(x.dtype).eps / 4 for name, x in model.named_parameters() if x.dtype in FLOATS}
    modes = {module: module.training for module in model.modules()}
    try:
        yield Runnable(model.eval(), store)
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _comparison(runnable: Runnable, model: Any, reference: Any, options: ProbeOptions) -> Iterator[LayerComparison]:
    """Readies both sides to be compared. That is done in F32, so that `--dtype` shows only in the outputs."""
    if isinstance(reference, SavedModel):
        for finding in reference.findings():
            if finding.severity == "error":
                raise TensorcheckError(f"the reference, {reference.path}, does not load. {finding.problem}")
    if runnable.dtype not in (None, torch.float32):
        runnable = model.runnable(torch.float32)
    with _runnable(reference, torch.float32, options.adapter) as wanted:
        yield LayerComparison(runnable, wanted, reference.runnable(torch.float32) if options.adapter else None)


def _arguments_of(inputs: Any) -> Arguments:
    if isinstance(inputs, Mapping):
        return Arguments((), dict(inputs))
    return Arguments(inputs if isinstance(inputs, tuple) else (inputs,), {})
