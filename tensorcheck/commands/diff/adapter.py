"""A LoRA adapter as PEFT saves it: for each weight that it targets, the two factors of its change."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorcheck.checkpoints.combine import load_model
from tensorcheck.checkpoints.documents.files import read_config
from tensorcheck.checkpoints.names.saves import ADAPTER_CONFIG
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.adapters import Targets
from tensorcheck.words import listed

WRAPPER = "base_model.model."
PART = re.compile(r"(.*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.(?!bias\Z)\w+)?(?:\.weight)?", re.DOTALL)
COPY = re.compile(r"\.(base_layer|modules_to_save(\.\w+)?)(?=\.\w+\Z)")  # of a weight that is saved whole


class LoraFactors(NamedTuple):
    """A weight's change is `scale` times `b` times `a`. DoRA then brings each row's norm to its `magnitudes`."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool
    magnitudes: Tensor | None


class Adapter:
    """What an adapter does to a base. `changes` and `replacements` go by the names in the base."""

    def __init__(self, path: str, base: Mapping[str, Tensor]) -> None:
        self.side, parts, whole = load_model(path), defaultdict[str, dict[str, Tensor]](dict), dict[str, Tensor]()
        self.changes: dict[str, LoraFactors] = {}
        for name, tensor in self.side.tensors.items():
            name = name.removeprefix(WRAPPER)
            if found := PART.fullmatch(name):
                parts[f"{found[1]}.weight"][found[2]] = tensor
            else:
                whole[COPY.sub("", name)] = tensor
        if not self.side.is_sound:
            cause = [finding.problem for finding in self.side.findings]
            cause += [gap.reason for gap in self.side.not_checked if gap.blocking]
            raise TensorcheckError(f"cannot use {self.side.path} as an adapter: {cause[0]}")
        if not parts:
            raise TensorcheckError(f"{self.side.path} has no lora_A or lora_B, so it is not a LoRA adapter of PEFT's")
        targets = Targets(base.values())
        names = {name: weights[0].name for name in (*parts, *whole) if len(weights := targets.of(name)) == 1}
        if lacking := [name for name in parts if name not in names]:
            problem = f"the base has no weight for the adapter's {listed(lacking)}; is it the right base?"
            raise TensorcheckError(f"{problem} Merges into tied heads and fused experts cannot be checked")
        self.config = self._read_config()
        self.replacements = {names[name]: tensor for name, tensor in whole.items() if name in names}
        self.additions = {name: tensor for name, tensor in whole.items() if name not in names}  # such as a new head
        for name, own in parts.items():
            self.changes[names[name]] = self._change(name, own, self.replacements.get(names[name], base[names[name]]))

    def _read_config(self) -> Mapping[str, Any]:
        group = self.side.parts[0][1].group
        assert group
        path = (group.folder / ADAPTER_CONFIG).path
        config = read_config(group.folder / ADAPTER_CONFIG)
        if isinstance(config, NotChecked):
            raise TensorcheckError(f"{path} gives the adapter's scale, and cannot be read: {config.reason}")
        return config

    def _change(self, name: str, parts: Mapping[str, Tensor], weight: Tensor) -> LoraFactors:
        is_embedding = "lora_embedding_A" in parts
        a, b = (parts.get(f"lora_{'embedding_' * is_embedding}{half}") for half in "AB")
        if not a or not b or min(len(a.shape), len(b.shape), len(weight.shape)) < 2 or not a.count:
            raise TensorcheckError(f"the adapter does not have both an A and a B matrix for {name}")
        rank, outputs, inputs = a.shape[0], b.shape[0], a.count // a.shape[0]
        own = weight.shape[0], math.prod(weight.shape[1:])
        if inputs == outputs:  # the shape cannot tell
            is_transposed = is_embedding or self.config.get("fan_in_fan_out") is True
        else:
            is_transposed = is_embedding or own != (outputs, inputs)
        if b.count != outputs * rank or own != ((inputs, outputs) if is_transposed else (outputs, inputs)):
            change = f"the adapter's {list(b.shape)} times {list(a.shape)}"
            raise TensorcheckError(f"{change} does not fit {name}, which is {list(weight.shape)} in the base")
        magnitudes = parts.get("lora_magnitude_vector")
        if magnitudes and (is_transposed or magnitudes.count != outputs):
            raise TensorcheckError(f"cannot check the DoRA merge of {name}, whose rows are not its outputs")
        scale = self._alpha(name.removesuffix(".weight")) / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return LoraFactors(a, b, scale, is_transposed, magnitudes)

    def _alpha(self, module: str) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        try:
            own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(own, self.config["lora_alpha"]))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, re.error):
            raise TensorcheckError(f"{ADAPTER_CONFIG} has no valid lora_alpha or alpha_pattern") from None
