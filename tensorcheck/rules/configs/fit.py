"""What the parts of `config-mismatch` share: the config's sections, the weights' stacks, and the findings' form."""

from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.configs.sections import ConfigSection, StatedSize, sections_of
from tensorcheck.rules.contexts import CheckpointContext
from tensorcheck.rules.stacks import stacks_in

CONFIG_MISMATCH = Rule(
    "config-mismatch",
    "error",
    "Weights that do not fit their config. Layers or experts are missing; the embedding is missing, or has another "
    "vocabulary size or width; a projection disagrees with the heads, the widths, its bias or its twins in the other "
    "layers; a size is no whole number; the names are a wrapper's; or only one of the weights and the config is "
    "quantised. In diffusers, a model's channels and cross-attention are held to its config, and to the text encoders "
    "and the VAE of its pipeline. Extra layers are a warning, unless the config explains them, as with multi-token "
    "prediction. Only sizes that the config states are compared. A GGUF file's metadata is its config.",
    "A loader will crash, or fill what is missing with random weights. The config belongs to another model, or the "
    "weights were pruned, resized or only partly saved. Save both again together.",
    is_damage=True,
)
WIDTHS = "hidden_size", "d_model", "n_embd", "dim", "embed_dim", "emb_dim"
OF_LAYERS = regex(r"(?i)(^|[._])(layers?|h|blocks?|blk|resblocks|stages|encoders?|decoders?)\.\Z")
TAKES_TOKENS = regex(r"(ForCausalLM|LMHeadModel|ForMaskedLM)\Z")
MAX_SECTIONS = 40


class Fit:
    """A checkpoint beside its config. `compared` gains a word for each thing that is held to the config."""

    def __init__(self, checkpoint: CheckpointContext) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.documents.config
        self.sections = list(sections_of(self.config, "", 0))[:MAX_SECTIONS]
        self.tensors = checkpoint.weights
        if checkpoint.loras:
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if not roles.is_lora(tensor)}
        self.stacks = stacks_in(self.tensors.items())
        self.has_shapes = not checkpoint.quantised.undecoded and all(tensor.count for tensor in self.tensors.values())
        self.compared: dict[str, None] = {}

    @property
    def takes_tokens(self) -> bool:
        names = self.config.get("architectures")
        is_gguf = "token_embd.weight" in self.tensors or "output_norm.weight" in self.tensors
        return is_gguf or (isinstance(names, list) and any(TAKES_TOKENS.search(str(name)) for name in names))

    def within(self, section: ConfigSection) -> Iterator[tuple[str, Tensor]]:
        """Gives the tensors of each kind of layer that it describes, by their names in the layer."""
        return (item for stack in section.stacks for member in stack.distinct.values() for item in member.items())

    def mismatch(self, size: StatedSize, rest: str, tensor: Tensor | None = None) -> Finding:
        problem = f"{self.checkpoint.documents.config_name} has {size.key} {size.number:,}, but {rest}"
        if tensor:
            return CONFIG_MISMATCH.finding(problem, tensor.path, tensor.name)
        return CONFIG_MISMATCH.finding(problem, self.checkpoint.path)

    def misfit(self, size: StatedSize, tensor: Tensor, wanted: str = "") -> Finding:
        return self.mismatch(
            size, f"its shape is {list(tensor.shape)}{wanted and f', and it should have {wanted}'}", tensor
        )
