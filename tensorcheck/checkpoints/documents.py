"""Reads the configs and tokenizers that lie beside a model's weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from tensorcheck.checkpoints.names import saves
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.documents import check_present, odd_encoding, parse_json
from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.documents import Tokens
from tensorcheck.rules.documents import BAD_CONFIG, RESAVE
from tensorcheck.storage.base import Storage

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
OTHER_JSON = "generation_config.json", "special_tokens_map.json", "preprocessor_config.json", "scheduler_config.json"
NOT_JSON = "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "merges.txt"
TRAINER_STATE = "trainer_state.json"
# A store that may not be listed says this of a file that is absent, as it does when a URL was signed for another file.
FORBIDDEN = regex(r"the server answered 40[013]\b|Forbidden|Access Denied")

Parsed = TypeVar("Parsed")


class Shelf:
    """The documents of one folder. It keeps what is wrong with those that it is asked for."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage, self.folder = storage, folder
        self.findings: list[Finding] = []
        self.gaps: list[NotChecked] = []

    def json(self, name: str) -> dict[str, Any]:
        return self.read(name, parse_json) or {}

    def has(self, name: str) -> bool:
        return self.storage.exists(os.path.join(self.folder, name))

    def read(self, name: str, parse: Callable[[bytes | bytearray], Parsed], most: int = 0) -> Parsed | None:
        """Gives None if it is absent or cannot be used."""
        path, most = os.path.join(self.folder, name), most or limits.MAX_CONFIG_BYTES
        if not self.has(name):
            return None
        try:
            with self.storage.open(path) as file:
                if file.size > most:
                    raise limits.beyond(most, "bytes in such a file")
                data = file.read(0, file.size)
            parsed = parse(data)
        except ReadError as error:
            is_long_log = name == TRAINER_STATE and "past tensorcheck's limit" in str(error)
            self.gaps.append(
                NotChecked(path=path, reason=str(error), blocking=not (is_long_log or FORBIDDEN.match(str(error))))
            )
            return None
        except ValueError as error:
            self.findings.append(BAD_CONFIG.finding(f"{name} {error}", path))
            return None
        if name.endswith(".json") and (oddity := odd_encoding(data)):
            problem = f"{name} {oddity}, for which transformers refuses it"
            self.findings.append(BAD_CONFIG.finding(problem, path, severity="warning", advice=RESAVE))
        return parsed

    def check_the_rest(self) -> None:
        """Parses those that no rule looks into."""
        for name in *OTHER_JSON, TRAINER_STATE:
            self.json(name)
        for name in NOT_JSON:
            self.read(name, _unless_empty, limits.MAX_TOKENIZER_BYTES)

    def tokens(self) -> Tokens | None:
        """A fast tokenizer takes the tokens that its config adds too."""
        name, plain, added = TOKENIZER, 0, _by_id(self.json(TOKENIZER_CONFIG).get("added_tokens_decoder"))
        if self.has(TOKENIZER):
            from tensorcheck.formats.tokenizers import parse_tokenizer

            plain, own = self.read(TOKENIZER, parse_tokenizer, limits.MAX_TOKENIZER_BYTES) or (0, {})
            added |= own
        else:
            added |= {number: token for token, number in self.json("added_tokens.json").items() if type(number) is int}
            if vocabulary := self.json(name := "vocab.json"):
                plain = _bound(vocabulary.values())
            else:
                plain = self.read(name := "vocab.txt", _lines) or 0
        path = os.path.join(self.folder, name if plain else TOKENIZER_CONFIG)
        return Tokens(path, plain, added) if plain or added else None


def read_config(storage: Storage, path: str) -> dict[str, Any] | NotChecked:
    """For a reader that leaves its faults to `bad-config`."""
    shelf = Shelf(storage, os.path.dirname(path))
    if (config := shelf.read(os.path.basename(path), parse_json)) is not None:
        return config
    causes = [*(gap.reason for gap in shelf.gaps), *(finding.problem for finding in shelf.findings), "it is absent"]
    return NotChecked(path=path, reason=causes[0], blocking=False)


def of_a_pipeline(storage: Storage, folder: str) -> Shelf:
    """Checks a folder of a pipeline that has no weights: its top, a tokenizer or a scheduler."""
    shelf = Shelf(storage, folder)
    shelf.json(saves.PIPELINE_INDEX)
    shelf.tokens()
    shelf.check_the_rest()
    return shelf


def _by_id(tokens: object) -> dict[int, str]:
    found = {}
    for key, token in tokens.items() if isinstance(tokens, Mapping) else ():
        with suppress(ValueError, LookupError, TypeError):
            found[int(key)] = str(token["content"])
    return found


def _bound(ids: Iterable[object]) -> int:
    return max((number for number in ids if type(number) is int), default=-1) + 1


def _lines(data: bytes | bytearray) -> int:
    check_present(data)
    return data.rstrip(b"\r\n").count(b"\n") + 1


def _unless_empty(data: bytes | bytearray) -> None:
    """A tokenizer of single characters has no merges."""
    if data:
        check_present(data)
