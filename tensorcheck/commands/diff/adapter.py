"""What an adapter does to a base. Each of its tensors and settings is accounted for, or nothing is compared."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorcheck.checkpoints.combine import load_model
from tensorcheck.checkpoints.documents.files import read_config
from tensorcheck.checkpoints.names.saves import ADAPTER_CONFIG
from tensorcheck.commands.diff.changes import (
    OF_EXPERTS,
    Bias,
    Change,
    LowRank,
    Read,
    TrainedRows,
    changes_to_experts,
)
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import loras, roles
from tensorcheck.rules.loras import PEFT_PREFIX, Lora, Targets
from tensorcheck.words import listed

TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
OF_A_METHOD = re.compile(r"(?i)lora|dora|alpha|hada_|lokr_|oft_|\.diff(_b)?\Z")  # in a name that is no weight's
DIFFUSERS_CONFIG = "lora_adapter_metadata"  # in the file's metadata, with a component in front of each key


class NotUnderstoodError(Exception):
    """The adapter has a setting or a tensor whose effect is unknown. The message names it."""


class Adapter:
    """A LoRA, matched to a base. `start` is the base with what the adapter saves whole, and `changes` are by name."""

    def __init__(self, path: str, base: Mapping[str, Tensor], merged: Mapping[str, Tensor], read: Read) -> None:
        self.side, self.read = load_model(path), read
        if not self.side.is_sound:
            cause = [finding.problem for finding in self.side.findings]
            cause += [gap.reason for gap in self.side.not_checked if gap.blocking]
            raise TensorcheckError(f"cannot use {self.side.path} as an adapter: {cause[0]}")
        self.unclaimed = dict(self.side.tensors)  # those that are not yet accounted for
        self.config = self._read_config()
        if unknown := loras.unknown_setting(self.config):
            raise NotUnderstoodError(unknown)
        self.start = dict(base)
        self.changes: dict[str, list[Change]] = defaultdict(list)
        self.elsewhere: list[str] = []  # targets in a text encoder, if the base is only a denoiser
        self._untie(merged)
        self.targets = Targets(self.start.values())
        self._take_whole_tensors()
        self._take_pairs()
        self._take_trained_tokens()
        if self.unclaimed:
            raise NotUnderstoodError(f"the adapter's tensor {listed(list(self.unclaimed))}")

    def _read_config(self) -> Mapping[str, Any]:
        """Reads the adapter's config, which only PEFT needs. Others keep the scale in the weights' file, or have 1."""
        group, names = self.side.parts[0][1].group, self.side.tensors
        assert group
        file = group.folder / ADAPTER_CONFIG
        config = read_config(file)
        if not isinstance(config, NotChecked):
            return config
        if not roles.loras(names.values()) and not any(map(OF_A_METHOD.search, names)):
            raise TensorcheckError(f"{self.side.path} has no lora_A or lora_B, so it is not a LoRA adapter")
        if file.exists() or any(name.startswith(PEFT_PREFIX) for name in names):
            raise TensorcheckError(f"{file.path} gives the adapter's scale, and cannot be read: {config.reason}")
        return {}

    def _config_for(self, target: str) -> tuple[Mapping[str, Any], str]:
        """Gives the config that applies to a target, and the target's name as that config knows it."""
        component, _, module = target.partition(".")
        try:
            stated = json.loads(self.side.files[0].header.metadata.get(DIFFUSERS_CONFIG, "{}")).items()
        except (ValueError, AttributeError, RecursionError):
            raise NotUnderstoodError(f"the adapter's {DIFFUSERS_CONFIG}") from None
        own = {key.partition(".")[2]: value for key, value in stated if key.startswith(f"{component}.")}
        if unknown := loras.unknown_setting(own):
            raise NotUnderstoodError(unknown)
        return (own, module) if own else (self.config, target)

    def _untie(self, merged: Mapping[str, Tensor]) -> None:
        """Gives a base that has no head its embedding for one, since the merged model may store that twice."""
        tables = roles.token_tables(list(self.start.values()))
        self.tied = None if any(map(roles.is_head, tables)) else roles.embedding_among(tables)
        for head in filter(roles.is_head, roles.token_tables(list(merged.values()))):
            if self.tied:
                self.start[head.name] = replace(self.tied, name=head.name)

    def _weight(self, name: str, found: list[Tensor]) -> Tensor | None:
        """Gives the one weight that was `found` for a name, or the embedding for a head that is tied to it."""
        if len(found) > 1:
            raise NotUnderstoodError(f"the adapter's {name}, which may be for {listed([t.name for t in found])}")
        own = found[0] if found else self.tied if "lm_head" in name and name.endswith("weight") else None
        return own and self.start[own.name]

    def _take_whole_tensors(self) -> None:
        """Takes the tensors that are saved whole. They replace the base's, or are new, as another task's head is."""
        for name in list(self.unclaimed):
            if not OF_A_METHOD.search(name) and not name.endswith(TRAINED_TOKENS):
                weight = self._weight(name, self.targets.of(name))
                plain = re.sub(r"\.modules_to_save(\.\w+(?=\.))?", "", name.removeprefix(PEFT_PREFIX))
                own = weight.name if weight else plain
                self.start[own] = replace(self.unclaimed.pop(name), name=own)

    def _take_pairs(self) -> None:
        pairs, lacking, of_experts = loras.pairs_among(self.unclaimed.values())[0], [], []
        has_encoders = any(loras.encoder_of(name) is not None for name in self.start)
        for lora in pairs:
            del self.unclaimed[lora.a.name], self.unclaimed[lora.b.name]
            weight = self._weight(f"{lora.target}.weight", self.targets.of_a_pair(lora))
            if weight:
                self._take_pair(lora, weight)
            elif OF_EXPERTS.fullmatch(lora.target):
                of_experts.append(lora)
            elif loras.encoder_of(lora.target) is not None and not has_encoders:
                self.elsewhere.append(lora.target)
                self.unclaimed.pop(f"{lora.target}.alpha", None)
            else:
                lacking.append(lora.target)
        if of_experts:
            self._take_experts(of_experts)
        if pairs and not self.changes:
            problem = f"the base has no weight for the adapter's {listed(lacking or self.elsewhere)}"
            raise TensorcheckError(f"{problem}; is it the right base, and are its names of the same scheme?")
        if lacking:
            raise NotUnderstoodError(f"the adapter's {listed(lacking)}, for which the base has no weight of that name")

    def _take_pair(self, lora: Lora, weight: Tensor) -> None:
        inputs, rank, other_rank, outputs = lora.sizes
        stored = weight.shape[:1], math.prod(weight.shape[1:])
        is_transposed = self.targets.is_transposed(lora, weight)
        rows, columns = (inputs, outputs) if is_transposed else (outputs, inputs)
        has_added_tokens = roles.is_token_table(weight) and rows > weight.shape[0]
        if lora.a.name.endswith("lora_a") or not rank or lora.b.count != outputs * rank:
            raise NotUnderstoodError(
                f"the adapter's {lora.a.name}, whose rank is {rank:,} where its partner's is {other_rank:,}"
            )
        if stored[1] != columns or (stored[0] != (rows,) and not has_added_tokens):
            change = f"the adapter's {list(lora.b.shape)} times {list(lora.a.shape)}"
            raise TensorcheckError(f"{change} does not fit {weight.name}, which is {list(weight.shape)} in the base")
        vector = f"{lora.target}.lora_magnitude_vector"
        magnitudes = self.unclaimed.pop(vector, None) or self.unclaimed.pop(f"{vector}.weight", None)
        if magnitudes and (is_transposed or magnitudes.count != outputs):
            raise NotUnderstoodError(f"DoRA on {weight.name}, whose rows are not its outputs")
        scale = self._scale(lora, rank)
        self.changes[weight.name].append(LowRank(lora.a, lora.b, scale, is_transposed, magnitudes))
        bias = self.start.get(weight.name.removesuffix("weight") + "bias")
        own = self.unclaimed.get(lora.b.name.removesuffix("weight") + "bias")
        if bias and own and bias.shape == own.shape:
            self.changes[bias.name].append(Bias(self.unclaimed.pop(own.name), scale))

    def _take_experts(self, pairs: list[Lora]) -> None:
        try:
            changes = list(changes_to_experts(pairs, self.start.values(), self._scale))
        except LookupError as error:
            raise NotUnderstoodError(
                f"the adapter's {error}, whose shapes do not say which weights it is for"
            ) from None
        for weight, change in changes:
            self.changes[weight.name].append(change)

    def _scale(self, lora: Lora, rank: int) -> float:
        config, module = self._config_for(lora.target)
        if own := self.unclaimed.pop(f"{lora.target}.alpha", None):
            alpha = float(self.read(own).item()) if own.count == 1 else None
        else:
            alpha = loras.stated_for(config, "lora_alpha", "alpha_pattern", module) if config else rank
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise TensorcheckError(f"the adapter has no valid lora_alpha or alpha_pattern for {lora.target}")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _take_trained_tokens(self) -> None:
        for name in [name for name in self.unclaimed if name.endswith(TRAINED_TOKENS)]:
            module, values = name.removesuffix(TRAINED_TOKENS), self.unclaimed[name]
            weight = self._weight(f"{module}.weight", self.targets.of(f"{module}.weight"))
            tokens = self.config.get("trainable_token_indices")
            if isinstance(tokens, dict):
                tokens = next((own for key, own in tokens.items() if module.endswith(key)), None)
            are_ids = isinstance(tokens, list) and all(type(token) is int and 0 <= token < 2**31 for token in tokens)
            if weight and tokens and are_ids and values.shape == (len(tokens), *weight.shape[1:]):
                self.changes[weight.name].append(TrainedRows(self.unclaimed.pop(name), tokens))
