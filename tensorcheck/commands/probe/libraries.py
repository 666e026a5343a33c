"""Has transformers or diffusers build a model from its config, and load a state dict by its own logic."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights
from transformers.core_model_loading import revert_weight_conversion

from tensorcheck.checkpoints.names.saves import CONFIG
from tensorcheck.errors import TensorcheckError, said_by

FROM_FILES = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def library_at_work(what: str) -> Iterator[None]:
    """Turns whatever a library raises into an error of ours, whose message begins with `what`."""
    try:
        yield
    except TensorcheckError:
        raise
    except Exception as error:
        raise TensorcheckError(f"{what}: {said_by(error)}") from None


class LoaderReport(NamedTuple):
    """What a loader says of a state dict."""

    missing: list[str]
    unused: list[str]
    misshapen: dict[str, str]


class Architecture(ABC):
    """A class of a library's own, with its config."""

    kind: Any

    @abstractmethod
    def expected(self) -> dict[str, Any]:
        """Gives tensors without values, under the names and shapes with which the library saves such a model."""

    @abstractmethod
    def try_loading(self, state: dict[str, Any]) -> LoaderReport:
        """Says what the loader makes of a state dict. It takes no memory for the weights that are missing."""

    @abstractmethod
    def load(self, state: dict[str, Any], dtype: Any) -> Any: ...


def architecture_of(stated: dict[str, Any], folder: str, gguf_file: str | None) -> Architecture:
    """Chooses the library. `stated` is the config as the checkpoint has it, and `folder` holds the copy."""
    if "_class_name" in stated:
        return _OfDiffusers(stated, folder)
    return _OfTransformers(stated, folder, gguf_file)


class _OfTransformers(Architecture):
    def __init__(self, stated: dict[str, Any], folder: str, gguf_file: str | None) -> None:
        model_type, names = stated.get("model_type"), stated.get("architectures") or [None]
        if stated.get("pretrained_cfg") and stated.get("num_classes") and names == [None]:  # as timm writes it
            names = ["TimmWrapperForImageClassification"]
        known = getattr(transformers, str(names[0]), None)
        is_a_model = isinstance(known, type) and issubclass(known, transformers.PreTrainedModel)
        is_unknown = model_type is not None and model_type not in transformers.CONFIG_MAPPING
        if stated.get("auto_map") and (is_unknown or not is_a_model):
            raise TensorcheckError("it needs code of its own, and no code of a checkpoint's is ever run")
        if is_unknown:
            raise TensorcheckError(f"transformers {transformers.__version__} does not know the type `{model_type}`")
        self.config = transformers.AutoConfig.from_pretrained(folder, **FROM_FILES, gguf_file=gguf_file)
        self.kind = known if is_a_model else self._by_its_config(names[0], bool(gguf_file))
        if type(self.config.get_text_config()) is self.kind.config_class:  # a language model, saved out of a larger one
            self.config = self.config.get_text_config()

    def _by_its_config(self, name: str | None, generates: bool) -> Any:
        """Chooses the class if the config names none, or one that has been renamed, such as `T5WithLMHeadModel`."""
        with_heads = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_a_head = generates or re.search("LMHead|CausalLM|Generation", name or "")
        for mapping in with_heads if has_a_head else [transformers.MODEL_MAPPING]:
            if type(self.config) in mapping and (has_a_head or not name or name.endswith("Model")):
                found = mapping[type(self.config)]
                return found[0] if isinstance(found, tuple) else found
        raise TensorcheckError(f"transformers {transformers.__version__} does not know the class `{name}`")

    def expected(self) -> dict[str, Any]:
        with torch.device("meta"):
            model = self.kind(self.config)
        state = {name: x for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
        return dict(revert_weight_conversion(model, state))

    def try_loading(self, state: dict[str, Any]) -> LoaderReport:
        try:
            _, info = self._from_pretrained(state, torch.float32, device_map={"": "meta"})
        except NotImplementedError:  # a few look at a value while they load
            _, info = self._from_pretrained(state, torch.float32)
        misshapen = {name: _shapes(stored, wanted) for name, stored, wanted in sorted(info["mismatched_keys"])}
        return LoaderReport(sorted(info["missing_keys"]), sorted(info["unexpected_keys"]), misshapen)

    def load(self, state: dict[str, Any], dtype: Any) -> Any:
        return self._from_pretrained(state, dtype)[0]

    def _from_pretrained(self, state: dict[str, Any], dtype: Any, **options: Any) -> Any:
        options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "use_kernels": False}
        return self.kind.from_pretrained(None, config=self.config, state_dict=dict(state), dtype=dtype, **options)


class _OfDiffusers(Architecture):
    def __init__(self, stated: dict[str, Any], folder: str) -> None:
        try:
            import diffusers
        except ImportError:
            raise TensorcheckError("it needs diffusers: pip install diffusers") from None
        diffusers.logging.set_verbosity_error()
        self.kind = getattr(diffusers, str(stated["_class_name"]), None)
        if not (isinstance(self.kind, type) and issubclass(self.kind, diffusers.ModelMixin)):
            raise TensorcheckError(f"diffusers {diffusers.__version__} does not know `{stated['_class_name']}`")
        self.config = json.loads(Path(folder, CONFIG).read_text())

    def expected(self) -> dict[str, Any]:
        return dict(self._empty().state_dict())

    def try_loading(self, state: dict[str, Any]) -> LoaderReport:
        model, state = self._empty(), dict(state)
        model._fix_state_dict_keys_on_load(state)
        wanted, ignored = model.state_dict(), model._keys_to_ignore_on_load_unexpected or ()
        return LoaderReport(
            [name for name in wanted if name not in state],
            [name for name in state if name not in wanted and not any(re.search(own, name) for own in ignored)],
            {
                name: _shapes(state[name].shape, x.shape)
                for name, x in wanted.items()
                if name in state and state[name].shape != x.shape
            },
        )

    def load(self, state: dict[str, Any], dtype: Any) -> Any:
        model, state = self._empty(), dict(state)
        model._fix_state_dict_keys_on_load(state)
        for name, x in state.items():
            if x.is_floating_point() and set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):
                state[name] = x.to(dtype)
        model.load_state_dict(state, strict=False, assign=True)
        return model.eval()

    def _empty(self) -> Any:
        with init_empty_weights():
            return self.kind.from_config(self.config)


def _shapes(stored: Any, wanted: Any) -> str:
    return f"its shape is {list(stored)}, and the config calls for {list(wanted)}"
