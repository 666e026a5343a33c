"""What the files beside a model's weights say of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tensorcheck.records import Severity

TRAINER_STATE = "trainer_state.json"  # the file that Trainer writes last
WHOLE_PIECES = "user_defined_symbols"  # the step of a SentencePiece model that lists the pieces which it never splits
ADDED_TOKEN = "the added token "  # which begins the key of each
TABLE_TRAIT = "the normalizer's table"
CONTROL, USER_DEFINED = "control", "user-defined"  # GGUF's names for added tokens that are special, and that are not

Kind = Literal["config", "tokenizer", "chat template", "preprocessor"]


class Merges(NamedTuple):
    """A BPE's merges as they are stored. They are parsed only if two tokenizers store them differently."""

    data: Any
    parse: Callable[[Any], list[str]]  # gives each as its two tokens, with a space between them


class OlderFile(NamedTuple):
    """A tokenizer's file that some readers take even beside a tokenizer.json. It too is parsed only if need be."""

    data: bytes
    parse: Callable[[bytes], object]  # gives what it says, whatever its layout, or raises ValueError


class GgufNames(NamedTuple):
    """The names of llama.cpp's pre-tokenisers that can be judged against a folder's."""

    known: Collection[str] = ()
    fitting: Sequence[str] = ()  # of those, with the usual one first
    replaced: Collection[str] = ()  # that fitted before transformers saved it, if it was trained on single digits


class Splitting(NamedTuple):
    """How a tokenizer turns a text into tokens.

    The tokenizers library follows the `steps` in tokenizer.json. Most classes of transformers build their own from the
    `options`, and version 5 saves those in place of the file's, which is then `is_rebuilt`.
    """

    steps: Mapping[str, Any] = {}  # by keys such as `normalizer.0.lowercase`
    traits: Mapping[str, Any] = {}  # of those steps, which no class changes unasked; named like the options that ask
    options: Mapping[str, Any] = {}  # of tokenizer_config.json, or of GGUF's metadata
    merges: Merges | None = None
    scores: Sequence[float] = ()  # of the tokens, by their ids
    is_generic: bool = False  # its class follows the steps
    is_rebuilt: bool = False
    class_name: str | None = None  # that transformers would take, if it is a folder's
    has_config: bool = False  # without which transformers guesses the class from the model
    is_usual: bool = False  # its steps are what some version of its class builds from its options
    unjudged: Mapping[str, Any] = {}  # other settings, of which it is not known when they change a text's ids
    older_files: Mapping[str, OlderFile] = {}  # by their names
    token_types: Mapping[str, str] = {}  # of the tokens that are not normal ones, as far as they are known
    gguf_names: GgufNames = GgufNames()

    @property
    def has_json(self) -> bool:
        """Whether its steps are those of a tokenizer.json."""
        return "model" in self.steps


@dataclass(frozen=True)
class Tokenizer:
    """The id of each token. A loader may add to a tokenizer that is not `is_exact`, and shift its ids."""

    path: str
    plain: Mapping[str, int]
    added: Mapping[str, int]
    is_exact: bool = True
    reserved: int = 0  # so many ids exist, even if the last have no token
    splitting: Splitting = field(default_factory=Splitting)
    in_full: "Callable[[], Tokenizer] | None" = None  # reads what only a comparison needs, or raises ReadError

    @cached_property
    def plain_size(self) -> int:
        return max(self.plain.values(), default=-1) + 1

    @cached_property
    def last_id(self) -> int:
        return max(self.plain_size - 1, max(self.added.values(), default=-1))

    @property
    def size(self) -> int:
        return max(self.last_id + 1, self.reserved)

    def id_of(self, token: str) -> int | None:
        return self.added.get(token, self.plain.get(token))


class TokenId(NamedTuple):
    """The id that a config gives a token with a role."""

    path: str
    key: str  # as that file spells it
    role: str  # eos, bos, pad or decoder_start
    number: int


class Template(NamedTuple):
    """A chat template. Two that have equal `tree`s give the same text, however they are laid out."""

    path: str
    text: str
    tree: str | None = None
    fault: str | None = None  # why it cannot be parsed


class Settings(NamedTuple):
    """A config under one spelling for each key and value, without what does not bear on the model."""

    values: Mapping[str, Any] = {}
    library: str = ""  # whose defaults fill the gaps
    version: tuple[int, ...] = ()  # of that library, when it saved them


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Documents:
    """One description of a model, whichever files or format it came from."""

    config: Mapping[str, Any] = field(default_factory=dict)  # that its tensors should fit, under transformers' keys
    config_name: str = "config.json"
    settings: Settings = field(default_factory=Settings)
    graph: Settings = field(default_factory=Settings)  # the layers of a Keras model, which has no other settings
    generates_text: bool = False
    token_ids: Collection[TokenId] = ()
    stops: frozenset[int] | None = None  # the ids at which generation ends, if a config speaks of that
    tokenizer: Tokenizer | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # by their keys, such as `eos_token`
    templates: Mapping[str, Template] = field(default_factory=dict)  # by their names
    unreadable: frozenset[Kind] = frozenset()  # which are there, and could not be used
    components: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the configs of those that feed it
    preprocessor: Mapping[str, Any] = field(default_factory=dict)  # of pictures or sound
    usage: Mapping[str, Any] = field(default_factory=dict)  # what else changes its answers, such as its pooling
    adapter_config: Mapping[str, Any] = field(default_factory=dict)
    is_a_reference_adapter: bool = False  # with which training compares the one in the folder above
    declares_quantisation: bool = False  # in a file of its own

    @property
    def names_a_model(self) -> bool:
        """Whether transformers or diffusers would build a model from its config, and match the names with that."""
        return "model_type" in self.config or "_class_name" in self.config

    @property
    def is_tied(self) -> bool | None:
        """Says whether its head is its embedding, if its config does."""
        stated = self.settings.values.get("tie_word_embeddings")
        return stated if isinstance(stated, bool) else None

    @property
    def kinds(self) -> list[Kind]:
        """Lists what it has that can be used."""
        parts: dict[Kind, object] = {
            "config": self.settings.library or self.graph.library,
            "tokenizer": self.tokenizer,
            "chat template": self.templates,
            "preprocessor": self.preprocessor,
        }
        return [kind for kind, part in parts.items() if part and kind not in self.unreadable]


class Change(NamedTuple):
    """A setting or a token that differs between two models. A token's value is its id, and None stands for absence."""

    kind: Literal["setting", "token"]
    name: str
    a: Any
    b: Any
    severity: Severity
    place: str = ""  # the subfolder, in a pipeline


class Logged(NamedTuple):
    """An entry of a run's log. Its loss is that of the steps since the entry before."""

    step: int
    loss: float
    grad_norm: float | None = None
    learning_rate: float | None = None


class Compared(NamedTuple):
    """Says in a few words what a rule has compared."""

    what: str
