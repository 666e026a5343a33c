"""One model's run, alone or beside its reference, and what is found in it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tensorcheck.checkpoints.live import load_live
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.kl import DEFAULT_MAX_MEAN
from tensorcheck.commands.kl.rows import compare_rows
from tensorcheck.commands.probe import language
from tensorcheck.commands.probe.blocks import Arguments, Runnable, WatchedRun, outer_names
from tensorcheck.commands.probe.comparison import LayerComparison, first_float, floats_of, relative_error
from tensorcheck.commands.probe.inputs import inputs_for
from tensorcheck.commands.probe.libraries import library_at_work
from tensorcheck.errors import TensorcheckError, said_by
from tensorcheck.execution.run import ByteCounter, Reader
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import KlSummary
from tensorcheck.records.probing import Layer, ProbeReport
from tensorcheck.rules import probing
from tensorcheck.rules.running import finding_at, findings_of
from tensorcheck.rules.tokens import BAD_TEMPLATE, EOS_MISMATCH
from tensorcheck.words import counted, listed, nan_last, number

IsKept = Callable[[Finding], bool]  # whether the user does not ignore it; only such a finding may end the work early


@dataclass
class Trial:
    """Gathers a report. `facts` has all of that but the findings and the gaps."""

    model: Runnable
    path: str | None
    reader: Reader
    is_kept: IsKept
    facts: ProbeReport
    findings: list[Finding] = field(default_factory=list)
    gaps: list[NotChecked] = field(default_factory=list)
    arguments: Arguments = field(init=False)  # on which it has run
    watched: WatchedRun = field(init=False)

    def run(self, candidates: Iterable[Arguments]) -> None:
        """Runs it on the first of some arguments that it takes."""
        errors = []
        for arguments in candidates:
            try:
                self.watched = self.model.watch(placed(arguments, self.model), self.reader)
            except TensorcheckError:
                raise
            except Exception as error:
                errors.append(said_by(error))
            else:
                self.arguments = arguments
                self.facts = replace(self.facts, inputs=_described(arguments), layers=tuple(self._layers()))
                return
        cause = errors[0] if errors else "no inputs of its kind are known"
        raise TensorcheckError(f"it does not run ({cause}); from Python, `tensorcheck.probe` takes `inputs=`")

    def run_by_itself(self, tokenizer: Any, text: str | None, most: int) -> None:
        """Runs it on the first sample of text that it knows, or on seeded inputs."""
        module, tried = self.model.module, []
        if text is not None and not tokenizer:
            raise TensorcheckError("it has no tokenizer for --text")
        with library_at_work("its tokenizer cannot be used"):
            samples = list(language.samples_for(tokenizer, module.config, text, most)) if tokenizer else []
        for sample in samples:
            self.run(_named(inputs_for(module, language.with_masks(module, tokenizer, sample.tokens))))
            if "input_ids" not in self.arguments.kwargs:
                return
            length = counted(sample.tokens.numel(), "token")
            self.facts = replace(self.facts, inputs=f"{length} of {sample.name}")
            if sample.is_cut and text is not None:
                self._note_unchecked(f"the text after its first {length}")
            logits = _logits(self.watched.output)
            score = language.score(module, tokenizer, self.arguments.kwargs, sample.tokens, logits)
            if score:
                self.facts = replace(self.facts, loss=score.loss, guessing=score.guessing)
            if not score or self._has_bad_values() or score.loss < probing.GUESSING_SHARE * score.guessing:
                return
            tried.append((sample.name, score))
        if tried:
            name, score = tried[0]
            problem = f"Its loss on {name} is {number(score.loss)}, and guessing gives {number(score.guessing)}"
            others = f". It is no better on {listed([other for other, _ in tried[1:]])}" if tried[1:] else ""
            self.findings.append(probing.GIBBERISH.finding(problem + others, self.path))
            return
        self.run(_named(inputs_for(module, None)))
        if "input_ids" in self.arguments.kwargs:
            cause = "no sample fits its tokenizer; give --text" if tokenizer else "it has no tokenizer"
            self._note_unchecked(f"its loss: {cause}")

    def judge_activations(self) -> None:
        found = findings_of(self.watched.origin, None, self.watched.modules)
        self.findings += (replace(finding, path=self.path) for finding in found)
        ran = {name for module in self.watched.modules for name in (module.name, *outer_names(module.name))}
        idle = [name for name in self.model.candidates if name in self.model.blocks and name not in ran]
        if outermost := [name for name in idle if self.model.blocks.isdisjoint(outer_names(name))]:
            self._note_unchecked(f"{listed(outermost)}, which these inputs do not reach")

    def judge_ending(self, tokenizer: Any, stops: Collection[int] | None) -> None:
        """Asks a sound chat model what follows a finished answer."""
        is_a_decoder = self.facts.loss is not None and "decoder_input_ids" not in self.arguments.kwargs
        if not (is_a_decoder and tokenizer.chat_template) or any(f.severity == "error" for f in self.findings):
            return
        try:
            chat = language.answered(tokenizer)
        except Exception as error:
            problem = f"The template cannot render a question and its answer: {said_by(error)}"
            self.findings.append(BAD_TEMPLATE.finding(problem, self.path))
            return
        with library_at_work("it does not run on a chat"):
            ending = language.ending_of(self.model, tokenizer, chat, stops or ())
        self.facts = replace(self.facts, ending=ending)
        added = tokenizer.added_tokens_decoder.get(ending.id)
        if not ending.stops and added and added.special:
            problem = f"It ends a finished answer with {ending.token} ({ending.id}), on which no config stops"
            self.findings.append(EOS_MISMATCH.finding(problem, self.path))

    def compare(self, comparison: LayerComparison, max_mean: float | None) -> None:
        """Judges the layers and the outputs against the reference's. With `max_mean`, only the mean KL is judged."""
        with library_at_work("the reference does not run on the same inputs"):
            output, weighed = comparison.run(placed(self.arguments, comparison.reference))
        wanted, own = _logits(output), _logits(self.watched.output)
        kl = None if wanted is None or own is None else self._kl(wanted, own)
        if kl is None:
            wanted, own = first_float(output), first_float(self.watched.output)
        if wanted is None or wanted.isnan().any():
            raise TensorcheckError("the reference gives NaN, or no floats at all; probe it by itself")
        pairs = zip(floats_of(self.watched.output), floats_of(output), strict=False)
        of_the_rest = max((relative_error(x, y) for x, y in pairs if y is not wanted), default=0.0, key=nan_last)
        error = max(relative_error(own, wanted), of_the_rest, key=nan_last)
        compared = {own.layer.name: own.layer for own in weighed if own.layer.added_error is not None}
        layers = [
            replace(compared.get(layer.name, layer), peak=layer.peak, headroom=layer.headroom)
            for layer in self.facts.layers
        ]
        self.facts = replace(self.facts, layers=tuple(layers), kl=kl, output_error=error)
        if self._has_bad_values():
            return
        if max_mean is not None and not kl and math.isfinite(max_mean):
            raise TensorcheckError("--max-mean needs logits, which it does not give")
        found = None
        if max_mean is None and _is_rotated(weighed, error):
            self._note_unchecked("its layers one by one: their hidden states are rotated against the reference's")
        elif max_mean is None:
            found = self._first_wrong(weighed)
        if not found and (kl or max_mean is None):
            is_exact = max_mean is None and comparison.model is self.model
            bound = DEFAULT_MAX_MEAN if max_mean is None else max_mean
            mean = kl.mean if kl and (max_mean is not None or of_the_rest <= probing.RUINED) else None
            found = probing.whole_output(list(compared.values()), error, mean, bound, is_exact)
        if found:
            self.findings.append(replace(found, path=self.path))

    def _has_bad_values(self) -> bool:
        """Whether it fails for a NaN or an Inf, which explains all that follows."""
        return self.watched.origin is not None and self.is_kept(finding_at(self.watched.origin))

    def _first_wrong(self, layers: Sequence[probing.ComparedLayer]) -> Finding | None:
        """Finds the first layer at fault that is not ignored, and notes those before it that are."""
        found = probing.first_wrong(layers)
        while found and not self.is_kept(found):
            self.findings.append(replace(found, path=self.path))
            layers = [own for own in layers if own.layer.name != found.tensor]
            found = probing.first_wrong(layers)
        return found

    def _kl(self, wanted: Any, own: Any) -> KlSummary | None:
        if wanted.shape[:-1] != own.shape[:-1] or wanted.ndim > 3 or min(wanted.shape[-1], own.shape[-1]) < 2:
            return None
        width = min(wanted.shape[-1], own.shape[-1])  # one vocabulary may have added tokens
        x, y = (
            load_live({"logits": side[..., :width].contiguous()}, Selection()).tensors["logits"]
            for side in (wanted, own)
        )
        reader = replace(self.reader, counter=ByteCounter(), is_remote=False)
        return compare_rows([(x, y)], "logits", None, reader)[0].total()

    def _layers(self) -> Iterator[Layer]:
        within: dict[str, list[Any]] = {name: [] for name in self.watched.layers}
        for module in self.watched.modules:
            for name in within.keys() & {module.name, *outer_names(module.name)}:
                within[name].append(module)
        for name, modules in within.items():
            peaks = [peak for module in modules for peak in (module.peak, module.inner_peak) if peak is not None]
            headroom = min((module.headroom() for module in modules), default=math.inf)
            kind = type(self.model.candidates[name]).__name__
            yield Layer(name=name, kind=kind, peak=max(peaks, default=None), headroom=headroom if peaks else None)

    def _note_unchecked(self, what: str) -> None:
        self.gaps.append(NotChecked(path=self.path, reason=what, blocking=False))


def placed(arguments: Arguments, model: Runnable) -> Arguments:
    """Gives copies of the arguments on a model's device, with floats in its dtype."""

    def copy(x: Any) -> Any:
        return x.to(model.store.device, model.dtype if x.is_floating_point() else None, copy=True)

    return Arguments(*tree_map_only(torch.Tensor, copy, tuple(arguments)))


def _is_rotated(layers: Sequence[probing.ComparedLayer], error: float) -> bool:
    """Whether a quantiser has rotated all hidden states. Then the first layer differs wholly, but not the output."""
    if not layers or layers[0].is_block:
        return False
    is_first_ruined = probing.RUINED < (layers[0].layer.added_error or 0) < math.inf
    least_moved = min((own.layer.weight_error or 0 for own in layers if own.is_block), default=0)
    return is_first_ruined and least_moved > probing.RUINED and error < probing.RUINED / 2


def _named(candidates: Iterable[dict[str, Any]]) -> Iterator[Arguments]:
    with library_at_work("no inputs can be made for it"):
        yield from (Arguments((), inputs) for inputs in candidates)


def _logits(output: Any) -> Any:
    found = [output.get(name) for name in ("logits", "prediction_logits")] if isinstance(output, Mapping) else []
    return next(filter(torch.is_tensor, found), None)


def _described(arguments: Arguments) -> str:
    named = [*(("", x) for x in arguments.args), *arguments.kwargs.items()]
    return ", ".join(
        f"{name} {list(x.shape)}".strip() for name, x in named if torch.is_tensor(x) and "mask" not in name
    )
