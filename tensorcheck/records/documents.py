"""What the files beside a model's weights say of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Tokens(NamedTuple):
    """The ids that a tokenizer can give."""

    path: str
    plain: int  # all ids of its own vocabulary are below this
    added: Mapping[int, str]


@dataclass
class Documents:
    config: Mapping[str, Any] = field(default_factory=dict)
    config_name: str = "config.json"
    adapter_config: Mapping[str, Any] = field(default_factory=dict)
    tokens: Tokens | None = None
    declares_quantisation: bool = False  # in a file of its own


class Logged(NamedTuple):
    """An entry of a run's log. Its loss is that of the steps since the entry before."""

    step: int
    loss: float
    grad_norm: float | None = None
    learning_rate: float | None = None


class Compared(NamedTuple):
    """Says in a few words what a rule has compared."""

    what: str
