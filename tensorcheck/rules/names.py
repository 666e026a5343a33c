"""Rules that need only the tensors' names."""

from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, Severity
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.rules.documents import text_settings
from tensorcheck.words import containing

TITLE = "Which tensors a checkpoint has"

WRAPPER_PREFIX = Rule(
    "wrapper-prefix",
    "warning",
    "Tensor names that carry a wrapper's prefix. That is `_orig_mod.` in any name, `module.` at the start of all of "
    "them, or the name of FSDP's or activation checkpointing's wrapper in a LoRA's. It is an error beside a config, "
    "whose loader would leave those weights random.",
    "The wrapper of torch.compile or DistributedDataParallel was saved, and a loader may skip every such name. Save "
    "the model inside it, or strip the prefix with `tensorcheck repair`.",
)
OF_TRAINERS = "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."
STRIPPED_BY_REPAIR = "module.", "_orig_mod."
UNWRAP = "A loader will skip these names. Take the model out of its wrapper, and save it again."


@each_checkpoint
def wrapper_prefix(checkpoint: CheckpointContext) -> Iterator[Finding]:
    names = [] if checkpoint.is_of_one_rank else list(checkpoint.tensors)
    has_a_config = checkpoint.documents.names_a_model or "peft_type" in checkpoint.documents.adapter_config
    severity: Severity = "error" if has_a_config else "warning"
    if problem := wrapped_in(names, "_orig_mod."):
        yield checkpoint.finding(WRAPPER_PREFIX, problem, severity=severity)
    elif names and all(name.startswith("module.") for name in names):
        problem = f"Every name starts with `module.`, such as {names[0]}"
        yield checkpoint.finding(WRAPPER_PREFIX, problem, severity=severity)
    elif checkpoint.loras and not checkpoint.documents.names_a_model and (problem := wrapped_in(names, *OF_TRAINERS)):
        yield WRAPPER_PREFIX.finding(problem, checkpoint.path, advice=UNWRAP)


def wrapped_in(names: list[str], *wrappers: str) -> str | None:
    """Says which names hold the first of the wrappers that any holds."""
    for wrapper in wrappers:
        if places := containing(names, wrapper):
            return f"`{wrapper}` is in {len(places):,} of {len(names):,} names, such as {names[places[0]]}"
    return None


MISSING_HEAD = Rule(
    "missing-head",
    "warning",
    "A model that generates text has no output head. It applies if the `config.json` beside the weights names such a "
    "model and has `tie_word_embeddings` false.",
    "A loader will use a random head. Save the whole model and not its backbone, or set `tie_word_embeddings` to true "
    "if the head is the embedding.",
)
_CAUSAL = regex(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)\Z")
_IN_A_LAYER = regex(r"\.\d+\.|visual|vision")


@each_checkpoint
def missing_head(checkpoint: CheckpointContext) -> Iterator[Finding]:
    config, tensors = text_settings(checkpoint.documents.config), checkpoint.weights.values()
    architectures = config.get("architectures")
    if not isinstance(architectures, list):
        return
    causal = list(filter(_CAUSAL.search, map(str, architectures)))
    if not causal or config.get("tie_word_embeddings") is not False or not checkpoint.is_whole:
        return
    # A head under a name of its own is a second table with a row for each token.
    tables = (t.name for t in tensors if len(t.shape) == 2 and config.get("vocab_size") in t.shape)
    outside = (name for name in tables if not _IN_A_LAYER.search(name) and "lora_" not in name)
    owners = {name.rpartition(".")[0] or name for name in outside}
    has_a_head = any(roles.is_head(t) or t.name.endswith("_lm_head.weight") for t in tensors)
    if not has_a_head and len(owners) < 2:
        problem = f"config.json says {causal[0]} with untied embeddings, but no tensor such as lm_head.weight is stored"
        yield checkpoint.finding(MISSING_HEAD, problem)
