"""What the parts of `config-mismatch` share: the config's sections, the weights' stacks, and the findings' form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.contexts import CheckpointContext
from tensorcheck.rules.stacks import Stack, stacks_in

CONFIG_MISMATCH = Rule(
    "config-mismatch",
    "error",
    "Weights that do not fit their config. Layers, experts or the final norm are missing; the embedding is missing, or "
    "has another vocabulary size or width; the learned positions, the token types or the labels are of another number; "
    "the pictures or their patches are of another size, or have other channels; biases are missing, or switched off; "
    "a projection is flattened, or disagrees with the heads, the widths, its bias or its twins in the other layers; a "
    "size is no whole number; the names are a wrapper's or under a prefix, or a `pytorch_model.bin` has them inside a "
    "trainer's dict; or only one of the weights and the config is quantised. In diffusers, a model's channels and "
    "cross-attention are held to its config, and to the text encoders and the VAE of its pipeline. Extra layers are a "
    "warning, unless the config explains them, as with multi-token prediction. Only sizes that the config states are "
    "compared. A GGUF file's metadata is its config.",
    "A loader will crash, or fill what is missing with random weights. The config belongs to another model, or the "
    "weights were pruned, resized or only partly saved. Save both again together.",
    is_damage=True,
)
WIDTHS = "hidden_size", "d_model", "n_embd", "dim", "embed_dim", "emb_dim"
OF_LAYERS = regex(r"(?i)(^|[._])(layers?|h|blocks?|blk|resblocks|stages|encoders?|decoders?)\.\Z")
TAKES_TOKENS = regex(r"(ForCausalLM|LMHeadModel|ForMaskedLM)\Z")
USUAL_CLASS = regex(r"\['(\w+?)(Text)?(For\w+(LM|Generation|Classification)|(LMHead)?Model)'\]")
MODALITIES = [regex(words) for words in (r"vision|visual|image|vit\b", r"audio|speech")]
MAX_SECTIONS, MAX_DEPTH = 40, 3


class StatedSize(NamedTuple):
    key: str  # with the sections that lead to it
    number: int


@dataclass(eq=False, repr=False)
class ConfigSection:
    """The config, or one that is nested in it. `stacks` gains those that it is found to describe."""

    path: str
    settings: Mapping[str, Any]
    stacks: list[Stack] = field(default_factory=list)

    def size(self, *keys: str) -> StatedSize | None:
        stated = ((key, self.settings.get(key)) for key in keys)
        sizes = (StatedSize(self.path + key, value) for key, value in stated if type(value) is int and value > 0)
        return next(sizes, None)

    def length(self, *keys: str) -> StatedSize | None:
        stated = ((key, self.settings.get(key)) for key in keys)
        lists = ((key, value) for key, value in stated if isinstance(value, list | dict) and value)
        return next((StatedSize(f"{self.path}{key} of length", len(value)) for key, value in lists), None)

    def number(self, *keys: str) -> int:
        size = self.size(*keys)
        return size.number if size else 0

    def numbers_ending(self, *endings: str) -> list[int]:
        return [value for key, value in self.settings.items() if key.endswith(endings) and type(value) is int]

    def may_own(self, name: str) -> bool:
        """Whether a name may be of its part of the model: the language model, or a tower that sees or hears."""
        return not self.path or all(bool(words.search(self.path)) == bool(words.search(name)) for words in MODALITIES)


def _sections(settings: Mapping[str, Any], path: str, depth: int) -> Iterator[ConfigSection]:
    yield ConfigSection(path, settings)
    if depth >= MAX_DEPTH:
        return
    for key, value in settings.items():
        is_a_section = (key.endswith("_config") or key in ("encoder", "decoder")) and "quantization" not in key
        if is_a_section and isinstance(value, dict):
            yield from _sections(value, f"{path}{key}.", depth + 1)


class Fit:
    """A checkpoint beside its config. `compared` gains a word for each thing that is held to the config."""

    def __init__(self, checkpoint: CheckpointContext) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.documents.config
        self.sections = list(_sections(self.config, "", 0))[:MAX_SECTIONS]
        self.tensors = checkpoint.weights
        if checkpoint.loras:
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if not roles.is_lora(tensor)}
        self.stacks = stacks_in(self.tensors.items())
        self.has_shapes = not checkpoint.quantised.undecoded and all(tensor.count for tensor in self.tensors.values())
        self.compared: list[str] = []

    @property
    def takes_tokens(self) -> bool:
        names = self.config.get("architectures")
        is_gguf = "token_embd.weight" in self.tensors or "output_norm.weight" in self.tensors
        return is_gguf or (isinstance(names, list) and any(TAKES_TOKENS.search(str(name)) for name in names))

    @property
    def has_a_usual_class(self) -> bool:
        """Whether its class is named as those of transformers are. One of the user's own may have any weights."""
        kind = str(self.config.get("model_type")).removesuffix("_text").replace("_", "").replace("-", "")
        found = USUAL_CLASS.fullmatch(str(self.config.get("architectures")))
        return bool(found and found[1].lower().replace("_", "") == kind) and not self.brings_its_code

    @property
    def brings_its_code(self) -> bool:
        """Whether its class comes with it, and so may give any meaning to a key."""
        return "auto_map" in self.config

    def within(self, section: ConfigSection) -> Iterator[tuple[str, Tensor]]:
        """Gives the tensors of each kind of layer that it describes, by their names in the layer."""
        return (item for stack in section.stacks for member in stack.distinct.values() for item in member.items())

    def mismatch(self, size: StatedSize, rest: str, tensor: Tensor | None = None) -> Finding:
        problem = f"{self.checkpoint.documents.config_name} has {size.key} {size.number:,}, but {rest}"
        if tensor:
            return CONFIG_MISMATCH.finding(problem, tensor.path, tensor.name)
        return CONFIG_MISMATCH.finding(problem, self.checkpoint.path)

    def misfit(self, size: StatedSize, tensor: Tensor, wanted: str = "") -> Finding:
        instead = f", and it should have {wanted}" if wanted else ""
        return self.mismatch(size, f"its shape is {list(tensor.shape)}{instead}", tensor)
