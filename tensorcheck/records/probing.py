"""What `probe` finds by running a model."""

from dataclasses import dataclass

from tensorcheck.records import JobReport
from tensorcheck.records.comparisons import KlSummary


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """One of a model's repeated blocks, or a module with weights outside those. Its errors are relative."""

    name: str
    kind: str  # its class
    peak: float | None = None  # the largest finite magnitude that it or a module in it made
    headroom: float | None = None  # the factor by which that could grow and still fit F16
    added_error: float | None = None  # in what it adds to the reference's input
    weight_error: float | None = None  # of the weight that differs most
    merged: float | None = None  # how much of an adapter's effect it has, which should be 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    """The token that a chat model puts after a finished answer."""

    token: str
    id: int
    stops: bool  # whether its configs stop on that


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeReport(JobReport):
    model: str
    reference: str | None = None
    architecture: str | None = None
    dtype: str | None = None
    inputs: str | None = None  # in words
    loss: float | None = None  # in nats for each token
    guessing: float | None = None  # the loss of a model that knows nothing
    ending: Ending | None = None
    layers: tuple[Layer, ...] = ()  # in the order in which they ran
    kl: KlSummary | None = None
    output_error: float | None = None
