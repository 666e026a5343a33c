"""A saved model, from its files to a torch module whose weights are lazy."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from tensorcheck.checkpoints.align import CONV_1D
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.conversion import HEAD, convert
from tensorcheck.checkpoints.documents import DENOISERS, TEXT_ENCODER, with_documents
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.documents.tokenizers import read_tokenizer
from tensorcheck.checkpoints.match import match
from tensorcheck.checkpoints.names import saves
from tensorcheck.commands.diff.adapter import Adapter, NotUnderstoodError
from tensorcheck.commands.diff.changes import Change
from tensorcheck.commands.probe import documents
from tensorcheck.commands.probe.blocks import Runnable
from tensorcheck.commands.probe.lazy import LazyValues
from tensorcheck.commands.probe.libraries import FROM_FILES, Architecture, architecture_of, library_at_work
from tensorcheck.commands.probe.weights import Weights
from tensorcheck.dtypes import F32
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.errors import TensorcheckError, said_by
from tensorcheck.execution.run import Reader
from tensorcheck.records import Finding
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.probing import LOAD_MISMATCH, load_findings
from tensorcheck.words import listed


class SavedModel:
    """One checkpoint. A reference's config and tokenizer stand in for those that it lacks."""

    def __init__(self, checkpoint: Checkpoint, reader: Reader, device: str, reference: "SavedModel | None") -> None:
        assert checkpoint.group
        self.checkpoint, self.folder, self.path = checkpoint, checkpoint.group.folder, checkpoint.path
        self.reader, self.device, self.reference = reader, device, reference
        self.stated = {} if checkpoint.is_gguf else ConfigFiles(self.folder).json(saves.CONFIG)
        self.documents = with_documents(checkpoint).documents

    @property
    def is_described(self) -> bool:
        """Whether a config says what it is. That of timm has no type."""
        has_its_own = not self.stated.keys().isdisjoint(("model_type", "_class_name", "pretrained_cfg"))
        return has_its_own or self.checkpoint.is_gguf or bool(self.reference and self.reference.is_described)

    @cached_property
    def architecture(self) -> Architecture:
        if self.reference and not self.stated:
            return self.reference.architecture
        with tempfile.TemporaryDirectory() as copies, library_at_work("its config cannot be used"):
            if not self.checkpoint.is_gguf:
                documents.copy_config(self.stated, copies)
                return architecture_of(self.stated, copies, None)
            documents.copy_gguf_header(self.checkpoint.files[0], copies)
            found: Any = architecture_of({}, copies, documents.GGUF_NAME)
            found.config.tie_word_embeddings = HEAD not in self.checkpoint.tensors  # in any of its files
            return found  # type: ignore[no-any-return]

    @cached_property
    def tokenizer(self) -> Any:
        """Loads its tokenizer, or else the reference's. It is None if neither has one."""
        name = self.folder.own_name
        source = self.folder.parent / name.replace(TEXT_ENCODER, "tokenizer") if TEXT_ENCODER in name else self.folder
        is_gguf = self.checkpoint.is_gguf
        has_its_own = self.documents.tokenizer or (not is_gguf and read_tokenizer(ConfigFiles(source)).tokenizer)
        if self.reference and (is_gguf or not has_its_own):
            return self.reference.tokenizer
        if not has_its_own or (name.startswith(DENOISERS) and "_class_name" in self.stated):
            return None
        with tempfile.TemporaryDirectory() as copies, library_at_work("its tokenizer cannot be used"):
            if is_gguf:
                documents.copy_gguf_header(self.checkpoint.files[0], copies)
                return transformers.AutoTokenizer.from_pretrained(copies, gguf_file=documents.GGUF_NAME, **FROM_FILES)
            documents.copy_tokenizer(source if source.exists() else self.folder, copies)
            config = getattr(self.architecture, "config", None)
            return transformers.AutoTokenizer.from_pretrained(copies, config=config, **FROM_FILES)

    def findings(self) -> list[Finding]:
        """Asks the library's loader what is wrong."""
        architecture, state = self.architecture, self._state(LazyValues(self.device), None)
        try:
            return list(load_findings(self.path, *architecture.try_loading(state)))
        except TensorcheckError:
            raise
        except ImportError as error:
            raise TensorcheckError(said_by(error)) from None
        except Exception as error:
            return [LOAD_MISMATCH.finding(f"The loader raises {said_by(error)}", self.path)]

    def runnable(self, dtype: Any, adapter: str | None = None) -> Runnable:
        store = LazyValues(self.device)
        state = self._state(store, adapter)
        with library_at_work("it cannot be loaded"), torch.no_grad():
            module = self.architecture.load(state, dtype)
            store.settle(module)
        return Runnable(module, store, dtype)

    def _state(self, store: LazyValues, adapter: str | None) -> dict[str, Any]:
        weights, quantised = Weights(self.reader, store), self.checkpoint.quantised
        if quantised.undecoded:
            cause = next(filter(None, quantised.undecoded.values()), "a sibling that is at fault")
            raise TensorcheckError(f"{listed(list(quantised.undecoded))} cannot be decoded, because of {cause}")
        tensors = quantised.applied_to(self.checkpoint.tensors)
        spare = self.checkpoint.spare_state(()) | quantised.of_activations
        tensors = {name: tensor for name, tensor in tensors.items() if name not in spare}
        if self.checkpoint.is_gguf and (pairs := self._converted_from(tensors)) is not None:
            if adapter:
                raise TensorcheckError(
                    "an adapter cannot be applied to a GGUF file; give the model that it was made of"
                )
            return weights.unconverted(pairs)
        if not self.documents.config or self.checkpoint.is_gguf:  # no loader takes it as it is, so its wrappers go
            names = {own: wanted for wanted, own in match(list(self._expected), list(tensors)).pairs.items()}
            tensors = {names.get(name, name): tensor for name, tensor in tensors.items()}
        changes: Mapping[str, Sequence[Change]] = {}
        if adapter:
            try:
                applied = Adapter(adapter, tensors, {}, weights.on_the_host)
            except NotUnderstoodError as error:
                raise TensorcheckError(f"the adapter cannot be applied, because of {error}") from None
            tensors, changes = applied.start, applied.changes
        return self._with_conv_1d_turned(weights.plain(tensors, changes), tensors)

    @cached_property
    def _expected(self) -> dict[str, Tensor]:
        with library_at_work("its config cannot be used"):
            return {name: Tensor(name, F32, tuple(x.shape)) for name, x in self.architecture.expected().items()}

    def _converted_from(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]] | None:
        """Pairs the tensors that the library expects with a GGUF file's. None if that has kept their names."""
        config: Any = getattr(self.architecture, "config", {})
        original = Checkpoint(self.path, tensors=self._expected)
        found = convert(
            original, self.checkpoint.but(tensors=tensors), config if isinstance(config, dict) else config.to_dict()
        )
        if not found:
            return None
        if found.unknown:
            raise TensorcheckError(f"{listed(found.unknown)} cannot be placed: {found.cause}")
        pairs = [(found.original.get(name, stored), stored) for name, stored in found.converted.items()]
        return [(part if part.count == stored.count else _renamed(stored, part), stored) for part, stored in pairs]

    def _with_conv_1d_turned(self, state: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Turns back GPT-2's layers if a quantiser transposed them. Shapes decide, as other models share the names."""
        names = [
            name for name, tensor in tensors.items() if isinstance(tensor.encoding, Matrix) and CONV_1D.search(name)
        ]
        pairs = match(names, list(self._expected)).pairs if names else {}
        if all(tensors[name].shape == self._expected[wanted].shape for name, wanted in pairs.items()):
            return state
        return state | {name: state[name].T for name in names}


def _renamed(stored: Tensor, part: Tensor) -> Tensor:
    """Gives a tensor of the wrong size the name of the one that it should be, so that the loader refuses it."""
    return Tensor(part.name, F32, stored.shape)
