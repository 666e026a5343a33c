"""Finds the files that a folder lacks, although its other files show that the loader needs them."""

from collections.abc import Collection, Iterator

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents.families import ALIASES, FAMILIES
from tensorcheck.checkpoints.documents.files import GENERATION_CONFIG, TRANSFORMER_CONFIG, ConfigFiles
from tensorcheck.checkpoints.documents.tokenizers import TOKENIZER_CONFIG, lacks_its_vocabulary
from tensorcheck.checkpoints.names.saves import ADAPTER_CONFIG, CONFIG
from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.loras import PEFT_PREFIX

OF_TRANSFORMERS = regex(r"(pytorch_model.*\.bin|model.*\.safetensors)")
VOCABULARY = regex(r"(.*(vocab|tokenizer|tekken)(?!_config).*\.(json|txt)|.*\.(model(\.v\w+)?|tiktoken))")
GENERIC_TOKENIZERS = "PreTrainedTokenizerFast", "TokenizersBackend"
STRAY_CONFIG = "Fetch the adapter's weights, or delete its config if the adapter was merged."


def absent_files(checkpoint: Checkpoint, files: ConfigFiles, names: Collection[str]) -> Iterator[Finding]:
    """Checks the folder of a model or an adapter, whose files have these names."""
    assert checkpoint.group
    if checkpoint.group.stem == "adapter_model":
        if ADAPTER_CONFIG not in names and any(name.startswith(PEFT_PREFIX) for name in checkpoint.tensors):
            yield BAD_CONFIG.finding(f"It has no {ADAPTER_CONFIG}, which PEFT needs", checkpoint.path)
    elif OF_TRANSFORMERS.fullmatch(checkpoint.group.first.name):
        companions = [name for name in (GENERATION_CONFIG, TRANSFORMER_CONFIG) if name in names]
        if companions and CONFIG not in names:
            yield BAD_CONFIG.finding(f"It has a {companions[0]}, and no {CONFIG}", checkpoint.path)
        has_an_adapter = any(name.startswith("adapter_model") for name in names)
        if ADAPTER_CONFIG in names and not has_an_adapter and "peft_type" in files.json(ADAPTER_CONFIG):
            problem = f"{ADAPTER_CONFIG} makes transformers load an adapter, whose weights are not here"
            yield BAD_CONFIG.finding(problem, files.path(ADAPTER_CONFIG), advice=STRAY_CONFIG)
    yield from absent_vocabulary(files, names)


def absent_vocabulary(files: ConfigFiles, names: Collection[str]) -> Iterator[Finding]:
    """Finds a tokenizer that has only its configs. One of an unknown class may keep its tokens in any file."""
    kind = str(files.json(TOKENIZER_CONFIG).get("tokenizer_class"))
    family = kind.partition("Tokenizer")[0].lower()
    is_known = kind in GENERIC_TOKENIZERS or family in FAMILIES or family in ALIASES
    if lacks_its_vocabulary(files, list(filter(VOCABULARY.fullmatch, names)) if is_known else names):
        yield BAD_CONFIG.finding("The tokenizer has a config, and no vocabulary", files.folder.path)
