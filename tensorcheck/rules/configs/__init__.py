"""The rule that holds the weights to their config. It knows the keys that configs use, and no model by name."""

from collections.abc import Collection, Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.documents import Compared
from tensorcheck.rules.configs import attention, biases, counts, diffusion, mlps, pictures, tables, twins
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH, WIDTHS, Fit
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.loras import PEFT_PREFIX
from tensorcheck.rules.names import OF_TRAINERS, STRIPPED_BY_REPAIR, wrapped_in
from tensorcheck.words import spelled

TITLE = "Weights and their config"

WRAPPERS = PEFT_PREFIX, ".base_layer.", *OF_TRAINERS  # `wrapper-prefix` has those that `repair` strips
UNWRAP = (
    "The loader will not match these names, and will leave those weights random. Merge the adapter or take the model "
    "out of its wrapper, and save it again."
)
UNNEST = "The loader will leave every weight random. Save the state dict alone, without the trainer's dict around it."
SIZES = *WIDTHS, *attention.HEADS, *attention.SHARED_HEADS, "vocab_size", "num_hidden_layers", "intermediate_size"
NUMERAL = regex(r"\s*[0-9][0-9_,.e+]*\s*")
BACKBONES, OF_TRL = ("model", "transformer", "backbone", "bert", "roberta"), "pretrained_model"
PRE_NORM = regex(r"((input|(post_)?attention)_layernorm|ln_1|norm(_1)?|attn_norm|layer\.0\.layer_norm)\.weight")
EMBEDDING = regex(r"(embed_tokens|embed_in|wte|(word_)?embeddings|token_embd)\.weight")
FINAL_NORM = regex(r"(?i)(?!word_embeddings|per_layer)\D*(norm|ln).*(?<!bias)")
QUANTISERS = "gptq", "awq", "bitsandbytes", "fp8", "modelopt", "mxfp4"


@each_checkpoint
def config_mismatch(checkpoint: CheckpointContext) -> Iterator[Finding | Compared | NotChecked]:
    documents = checkpoint.documents
    if not documents.config or checkpoint.is_of_one_rank:
        return
    if documents.names_a_model and (problem := wrapped_in(list(checkpoint.tensors), *WRAPPERS)):
        yield CONFIG_MISMATCH.finding(f"{problem}, but config.json is a plain model's", checkpoint.path, advice=UNWRAP)
        return
    if documents.names_a_model and (problem := _nested(checkpoint)):
        yield CONFIG_MISMATCH.finding(
            f"{problem}, but the loader takes only a flat dict", checkpoint.path, advice=UNNEST
        )
        return
    fit = Fit(checkpoint)
    if problem := _under_a_prefix(fit):
        yield CONFIG_MISMATCH.finding(problem, checkpoint.path, advice=UNWRAP)
        return
    findings = list(counts.layers(fit)) or [*counts.lists_of_layers(fit), *counts.uncounted_layers(fit)][:1]
    counts.assign_the_rest(fit)
    findings += (*_sizes_of_another_type(fit), *counts.experts(fit), *_quantisation(fit), *_mel_bins(fit))
    if fit.has_shapes:
        findings += _shapes(fit)
    findings = findings or [*diffusion.feeders(fit), *_final_norms(fit)]
    if fit.compared:
        yield Compared(f"{documents.config_name}: {', '.join(dict.fromkeys(fit.compared))}")
    else:
        reason = f"whether it fits {documents.config_name}, which has no known setting for the sizes of these weights"
        yield NotChecked(path=checkpoint.path, reason=reason, blocking=False)
    yield from dict.fromkeys(findings)


def _nested(checkpoint: CheckpointContext) -> str | None:
    """Finds a trainer's save that was only renamed. Under other names than the loader's, other code may read it."""
    first = next(iter(checkpoint.tensors.values()), None)
    is_for_the_loader = first and (first.path or "").endswith("pytorch_model.bin")
    return wrapped_in(list(checkpoint.tensors), "state_dict.") if is_for_the_loader else None


def _under_a_prefix(fit: Fit) -> str | None:
    """Finds a model that was saved as an attribute of another. One that has several configs nests its own parts."""
    stack, kind = max(fit.stacks, key=lambda stack: stack.values, default=None), str(fit.config.get("model_type"))
    if not stack or not fit.has_a_usual_class or stack.name.startswith(STRIPPED_BY_REPAIR):
        return None
    first, *rest = stack.name.split(".")
    is_its_own = first in ("model", kind, f"{kind}_model") or (first == "language_model" and kind.endswith("_text"))
    is_under_its_name = first == kind and rest[0] in ("model", kind)  # as in llama.model.layers
    is_under_another = not is_its_own and not {*BACKBONES, kind}.isdisjoint(rest)
    is_nested = len(fit.sections) == 1 and (is_under_its_name or is_under_another)
    problem = f"Its layers are in {stack.name.rstrip('.')}, but {fit.config['architectures'][0]} has no `{first}.`"
    return problem if is_nested or first == OF_TRL else None


def _final_norms(fit: Fit) -> Iterator[Finding]:
    """Finds a language model whose layers normalise their inputs, and that has no norm for the last one's output."""
    for stack in (stack for section in fit.sections for stack in section.stacks if stack.length > 1):
        owner = stack.name.removesuffix(stack.name.split(".")[-2] + ".")
        outside = (name for name in fit.tensors if not name.startswith(stack.name))
        beside = [name.removeprefix(owner) for name in outside if name.startswith(owner)]
        has_tokens = "shared.weight" in fit.tensors or any(map(EMBEDDING.fullmatch, beside))
        needs_one = has_tokens and _normalises_first(fit, stack.members[stack.length - 1])
        if needs_one and (fit.takes_tokens or fit.has_a_usual_class) and not any(map(FINAL_NORM.fullmatch, beside)):
            problem = f"The layers in {stack.name.rstrip('.')} have norms, but the final norm after them is missing"
            yield fit.checkpoint.finding(CONFIG_MISMATCH, problem)


def _normalises_first(fit: Fit, layer: Collection[str]) -> bool:
    """Whether a layer's names show norms before its parts. OPT's have one name in either place, so a key tells."""
    is_stated = fit.config.get("do_layer_norm_before") and not fit.config.get("_remove_final_layer_norm")
    return any(map(PRE_NORM.fullmatch, layer)) or bool(is_stated and "final_layer_norm.weight" in layer)


def _shapes(fit: Fit) -> list[Finding]:
    """Compares the shapes in steps. It stops at the first with a fault, which the later ones would find again."""
    findings = [*tables.vocabularies(fit), *tables.widths(fit), *diffusion.channels(fit)]
    findings = findings or [*tables.rows(fit), *tables.labels(fit), *pictures.pictures(fit)][:1]
    findings = findings or list(twins.odd_matrices(fit))
    return findings or [*attention.attention(fit), *mlps.mlps(fit)] or list(biases.biases(fit))


def _sizes_of_another_type(fit: Fit) -> Iterator[Finding]:
    for section in fit.sections:
        for key in SIZES:
            value = section.settings.get(key)
            if isinstance(value, float) or (isinstance(value, str) and NUMERAL.fullmatch(value)):
                stated = value if isinstance(value, float) else spelled(value)
                problem = f"{fit.checkpoint.documents.config_name} has {section.path}{key} {stated}"
                yield fit.checkpoint.finding(CONFIG_MISMATCH, f"{problem}, where the loader takes only an integer")


def _mel_bins(fit: Fit) -> Iterator[Finding]:
    made, taken = fit.checkpoint.documents.preprocessor.get("feature_size"), fit.config.get("num_mel_bins")
    if fit.config.get("model_type") == "whisper" and made and taken and made != taken:
        problem = f"config.json has num_mel_bins {spelled(taken)}, but the preprocessor makes {spelled(made)}"
        yield fit.checkpoint.finding(CONFIG_MISMATCH, problem)


def _quantisation(fit: Fit) -> Iterator[Finding]:
    documents, quantised = fit.checkpoint.documents, fit.checkpoint.quantised
    owners = (section.settings for section in fit.sections if section.path in ("", "text_config."))
    stated = (settings.get(key) for settings in owners for key in ("quantization_config", "quantization"))
    declared = next((own for own in stated if isinstance(own, dict) and own), None)
    if (declared or documents.declares_quantisation) and (quantised.weights or quantised.undecoded):
        fit.compared.append("quantisation")
    if quantised.weights and not declared and not documents.declares_quantisation and "model_type" in fit.config:
        weight = next(iter(quantised.weights.values()))
        stored = f"{len(quantised.weights):,} weights are {weight.type_name}"
        yield fit.checkpoint.finding(CONFIG_MISMATCH, f"config.json has no quantization_config, but {stored}")
    if declared and not (quantised.weights or quantised.undecoded or quantised.flaws):
        method = declared.get("quant_method", "MLX" if "group_size" in declared else None)
        is_packed = declared.get("format") not in ("dense", "sparse-24-bitmask") and declared.get("config_groups")
        if method in (*QUANTISERS, "MLX") or (declared.get("quantization_status") == "compressed" and is_packed):
            problem = f"config.json declares {method} quantisation, but no weight is quantised"
            yield fit.checkpoint.finding(CONFIG_MISMATCH, problem)
