"""Reads the small files beside a model's weights, and keeps what is wrong with them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import ForbiddenError, LimitError, ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.documents import InvalidJsonError, check_present, odd_encoding, parse_json
from tensorcheck.patterns import regex
from tensorcheck.records import Cause, Finding, NotChecked
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.rules.documents import BAD_CONFIG, DEFAULTS_ARE_USED, RESAVE
from tensorcheck.storage.location import Location
from tensorcheck.words import listed

GENERATION_CONFIG, SCHEDULER_CONFIG = "generation_config.json", "scheduler_config.json"
PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
OTHER_JSON = GENERATION_CONFIG, PREPROCESSOR_CONFIG, SCHEDULER_CONFIG, TRAINER_STATE
# These four are of sentence-transformers.
MODULES, TRANSFORMER_CONFIG = "modules.json", "sentence_bert_config.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
FOLDER_OF_A_MODULE = regex(r"(.+_)?\d+_[A-Z]\w+")  # such as 2_Dense, or query_0_Transformer within a Router
MERGES = "merges.txt"
SENTENCEPIECE = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"
COMPLAINTS = "err", "message", "msg", "detail"
OF_AN_ERROR_REPLY = regex(
    r"(?i)err(or)?s?(_?(code|message|msg|description|type))?|message|msg|details?|code|status(_?code)?|success|data"
    r"|request_?id|documentation_url|timestamp|path"
)

Parsed = TypeVar("Parsed")


class ConfigFiles:
    """The documents of one folder. Each is read once, when it is first asked for."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.findings: list[Finding] = []
        self.gaps: list[NotChecked] = []
        self.unusable: set[str] = set()  # the names of those that are there, and could not be read
        self._asked_for: set[str] = set()
        self._parsed: dict[str, dict[str, Any]] = {}
        self._are_there: dict[str, bool] = {}

    def path(self, name: str) -> str:
        return (self.folder / name).path

    def json(self, name: str) -> dict[str, Any]:
        if name not in self._parsed:
            self._parsed[name] = self.read(name, _parse_config) or {}
        return self._parsed[name]

    def has(self, name: str) -> bool:
        return self._are_there[name] if name in self._are_there else (self.folder / name).exists()

    def look_for(self, names: Sequence[str]) -> None:
        """Asks a server about several files at once, so that `has` need not wait for each."""
        if not self.folder.is_local:
            self._are_there |= zip(names, in_order(self.has, names, len(names)), strict=True)

    def read(self, name: str, parse: Callable[[bytes | bytearray], Parsed], most: int = 0) -> Parsed | None:
        """Parses a file of at most `most` bytes. Gives None if it is absent, or is at fault and was reported."""
        self._asked_for.add(name)
        data: bytes | bytearray = b""
        if not self.has(name):
            return None
        try:
            data = (self.folder / name).read(most or limits.MAX_CONFIG_BYTES, "bytes in such a file")
            parsed = parse(data)
        except ReadError as error:
            self.leave_out(name, error)
            return None
        except ValueError as error:
            cause = Cause.CUT_SHORT if not data or isinstance(error, InvalidJsonError) else None
            is_needed = name != GENERATION_CONFIG
            options: dict[str, Any] = {} if is_needed else {"severity": "warning", "advice": DEFAULTS_ARE_USED}
            self.findings.append(BAD_CONFIG.finding(f"{name} {error}", self.path(name), cause=cause, **options))
            self.unusable.add(name)
            return None
        if name.endswith((".json", ".jinja")) and (oddity := odd_encoding(data)):
            effect = "for which transformers refuses it" if name.endswith(".json") else "which transformers misreads"
            problem = f"{name} {oddity}, {effect}"
            self.findings.append(BAD_CONFIG.finding(problem, self.path(name), severity="warning", advice=RESAVE))
        return parsed

    def leave_out(self, name: str, error: ReadError) -> None:
        """Lists a file as not read. A refusal blocks nothing, since object stores refuse absent files too."""
        is_harmless = isinstance(error, ForbiddenError) or (name == TRAINER_STATE and isinstance(error, LimitError))
        self.gaps.append(NotChecked(path=self.path(name), reason=str(error), blocking=not is_harmless))
        if not is_harmless:
            self.unusable.add(name)

    def check_the_rest(self) -> None:
        """Parses the known files that have not been asked for, to find their faults."""
        for name in OTHER_JSON:
            if name not in self._asked_for:
                self.json(name)
        for name in *SENTENCEPIECE, MERGES:
            if name not in self._asked_for:
                self.read(name, _reject_impostors, limits.MAX_TOKENIZER_BYTES)


def read_config(location: Location) -> dict[str, Any] | NotChecked:
    """Gives a JSON file, or why it cannot be used, for a reader that leaves its faults to `bad-config`."""
    files = ConfigFiles(location.parent)
    if (config := files.read(location.name, parse_json)) is not None:
        return config
    causes = [*(gap.reason for gap in files.gaps), *(finding.problem for finding in files.findings), "it is absent"]
    return NotChecked(path=location.path, reason=causes[0], blocking=False)


def _parse_config(data: bytes | bytearray) -> dict[str, Any]:
    config = parse_json(data)
    if any(key.lower().startswith(COMPLAINTS) for key in config) and all(map(OF_AN_ERROR_REPLY.fullmatch, config)):
        raise ValueError(f"is a server's error reply, with only {listed(list(config))}")
    return config


def _reject_impostors(data: bytes | bytearray) -> None:
    """Rejects Git LFS pointers. An empty file is allowed, since a tokenizer of single characters has no merges."""
    if data:
        check_present(data)
