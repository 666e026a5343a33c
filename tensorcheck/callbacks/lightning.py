"""The callback for Lightning, where that is imported as `lightning`."""

from lightning.pytorch import Callback

from tensorcheck.callbacks.lightning_hooks import LightningHooks

__all__ = ["TensorcheckCallback"]


class TensorcheckCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Checks each save and the loss, and raises RunStoppedError with the save to go back to."""
