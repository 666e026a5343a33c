"""Compares two models' tokenizers: the id of each token, and how a text is split into them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule, Severity
from tensorcheck.records.documents import WHOLE_PIECES, Change, Documents, Merges, Splitting, Tokenizer
from tensorcheck.rules.differences import Names, are_equal, both_sides, differing_keys
from tensorcheck.words import counted, listed

TITLE = "Two models' tokenizers"

TOKENIZER_DIFFERS = Rule(
    "tokenizer-differs",
    "error",
    "A tokenizer that gives other ids than the first model's. A token has another id or is gone; or "
    "the merges, the scores, the normaliser, the pre-tokeniser or the tokens that are put around a text differ; or "
    "only one side has made an added token of a word that both have; or `model_input_names` differ. The "
    "files' formats may differ. New tokens are a note, and so are the steps that transformers rebuilds when it loads "
    "a tokenizer. Reserved tokens may be renamed, or declared special.",
    "The weights were trained with other ids, so the model will answer worse or write nonsense. Use its own tokenizer.",
)
WERE_ADDED = "There is nothing to do if they were meant to be added, and their rows were trained."
WAS_REBUILT = "transformers builds these steps itself, and saved its own. Only other readers of tokenizer.json notice."
RESERVED = regex(r"(?i)[<\[].*(reserved|unused|placeholder|dummy|extra|control|special|pad)[_ a-z]*[0-9]+.*[>\]]")
MARKER = regex(r"<.*\w.*>|\[.*\w.*\]")  # such as `<pad>` or `[unused1]`, which is no part of ordinary text
MAX_TOKENS = 1000  # that are listed as changes
ADDED_TOKEN, PAIRS = "the added token ", "the ids around a pair of texts"


def compare_tokenizers(a: Documents, b: Documents, names: Names) -> tuple[list[Change], list[Finding]]:
    if not a.tokenizer or not b.tokenizer:
        return [], []
    path = b.tokenizer.path
    changes, findings = _compare_ids(a.tokenizer, b.tokenizer, names)
    if any(change.severity == "error" for change in changes):
        return changes, findings  # it is another tokenizer, of which all else may differ too
    settings = list(_splitting_changes(a.tokenizer, b.tokenizer))
    named = {change.name for change in settings}
    settings += [change for change in _words_kept_whole(a, b) if change.name not in named]
    if a.generates_text:  # and so is never given a pair
        settings = [change for change in settings if change.name != PAIRS]
    errors = [change for change in settings if change.severity == "error"]
    if shown := errors or settings:
        rest = f"; others that differ: {listed([change.name for change in shown[1:]])}" if shown[1:] else ""
        finding = TOKENIZER_DIFFERS.finding(both_sides(shown[0], names) + rest, path)
        findings.append(finding.excused(None if errors else WAS_REBUILT))
    return changes + settings, findings


def _compare_ids(a: Tokenizer, b: Tokenizer, names: Names) -> tuple[list[Change], list[Finding]]:
    old, new = _comparable_ids(a, b)
    if old == new:
        return [], []
    lost = [token for token, number in old.items() if new.get(token) != number and not RESERVED.fullmatch(token)]
    tokens = lost or [token for token in new if token not in old and not RESERVED.fullmatch(token)]
    if not tokens:
        return [], []
    level: Severity = "error" if lost else "note"
    changes = [Change("token", token, old.get(token), new.get(token), level) for token in tokens[:MAX_TOKENS]]
    if not lost:
        problem = f"It adds {counted(len(tokens), 'token')} that {names[0]} lacks: {listed(tokens)}"
        return changes, [TOKENIZER_DIFFERS.finding(problem, b.path).excused(WERE_ADDED)]
    token = lost[0]
    problem = f"{token} has the id {old[token]} in {names[0]}, and {new.get(token, 'none')} in {names[1]}"
    problem += f"; {len(lost):,} of {counted(len(old), 'token')} differ" if lost[1:] else ""
    return changes, [TOKENIZER_DIFFERS.finding(problem, b.path)]


def _comparable_ids(a: Tokenizer, b: Tokenizer) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """Gives the ids that both know. Where only one is exact, its loader's special tokens and shift are left out."""
    old, new = {**a.plain, **a.added}, {**b.plain, **b.added}
    for own, other in (old, new), (new, old):  # Gemma's tokenizer.json respells a byte of its SentencePiece model
        if "<0x09>" in own and "<0x09>" not in other and "\t" not in own:
            own["\t"] = own.pop("<0x09>")
    if bool(a.reserved) != bool(b.reserved):  # llama.cpp's converter puts spaces for the marks in added tokens
        own, other = (old, new) if b.reserved else (new, old)
        for token in [token for token in own if token not in other and token.replace("▁", " ") in other]:
            other[token] = other.pop(token.replace("▁", " "))
    if a.is_exact == b.is_exact and a.plain and b.plain:
        return old, new
    if not a.plain or not b.plain:  # it is in a format that is not read, so that only its added tokens are known
        return a.added, {token: new[token] for token in (*a.added, *b.added) if token in new}
    pieces, exact = (b.plain, old) if a.is_exact else (a.plain, new)
    shifts = Counter(exact[token] - number for token, number in pieces.items() if token in exact)
    shift = max(shifts, key=shifts.__getitem__, default=0)
    shifted = {token: number + shift for token, number in pieces.items()}
    # A loader puts its special tokens before and after the pieces.
    span = range(min(shifted.values()), max(shifted.values()) + 1) if shifted else range(0)
    exact = {token: number for token, number in exact.items() if token in pieces or number in span}
    return (exact, shifted) if a.is_exact else (shifted, exact)


def _splitting_changes(first: Tokenizer, second: Tokenizer) -> Iterator[Change]:
    """Compares all that both sides say of how a text is split."""
    a, b = first.splitting, second.splitting
    # If only one was saved by a class that builds its own steps, loading the other would change it likewise.
    is_one_rebuilt = a.is_rebuilt != b.is_rebuilt and not (a.is_generic or b.is_generic)
    for key in {**a.traits, **b.traits, **a.options}:
        if values := _conflict(key, a, b, is_one_rebuilt):
            yield Change("setting", key, *values, "error")
    if a.has_config and not b.has_config and b.class_name not in (None, a.class_name):
        yield Change("setting", "the class in tokenizer_config.json", a.class_name, None, "error")
    if a.merges and b.merges and a.merges.data != b.merges.data:
        yield from _first_other_merge(a.merges, b.merges)
    if not (a.steps and b.steps) or ("model" in a.steps) != ("model" in b.steps):  # they are in different formats
        return
    if a.scores != b.scores:
        yield from _first_other_score(first, second)
    for key in differing_keys(a.steps, b.steps):
        if key.startswith(ADDED_TOKEN) and (key not in a.steps or second.id_of(key.removeprefix(ADDED_TOKEN)) is None):
            continue  # it is new or was renamed, which the ids show
        is_excused = is_one_rebuilt and (key in b.steps or not key.startswith(ADDED_TOKEN))
        yield Change("setting", key, a.steps.get(key), b.steps.get(key), "note" if is_excused else "error")


def _words_kept_whole(a: Documents, b: Documents) -> Iterator[Change]:
    """Gives the words of both vocabularies that only one side adds, and so cuts out of a text before it is split."""
    old, new = ({*own.tokenizer.added, *own.special_tokens.values()} if own.tokenizer else set() for own in (a, b))
    words = {token for token in old ^ new if not MARKER.fullmatch(token)}
    for own in a.tokenizer, b.tokenizer:
        # GGUF's added tokens are not read, and Wav2Vec2's class adds its own words when it is loaded.
        if not own or own.reserved or "wav2vec2" in str(own.splitting.class_name):
            return
        words = {word for word in words if own.id_of(word) is not None} - {*own.splitting.steps.get(WHOLE_PIECES, ())}
    for word in sorted(words)[:MAX_TOKENS]:
        x, y = ("kept whole" if word in tokens else None for tokens in (old, new))
        yield Change("setting", ADDED_TOKEN + word, x, y, "error")


def _conflict(key: str, a: Splitting, b: Splitting, is_one_rebuilt: bool) -> tuple[Any, Any] | None:
    """Gives the two values of an option or a trait, if they contradict each other."""
    if key in a.options and key in b.options and a.options[key] != b.options[key]:
        return a.options[key], b.options[key]
    if key in a.traits and key in b.traits and not is_one_rebuilt:
        return (a.traits[key], b.traits[key]) if a.traits[key] != b.traits[key] else None
    # A loader or a converter follows either the file or the option. A rebuilt file shows which one it was.
    x, y = (
        [
            stated[key]
            for stated in (own.traits, {} if own.is_rebuilt and key in own.traits else own.options)
            if key in stated
        ]
        for own in (a, b)
    )
    return (x[0], y[0]) if x and y and not any(value in y for value in x) else None


def _first_other_merge(a: Merges, b: Merges) -> Iterator[Change]:
    old, new = a.parse(a.data), b.parse(b.data)
    if old == new:
        return
    # Converters differ in how they order the merges that make one token.
    made_by_old, made_by_new = ([merge.replace(" ", "") for merge in merges] for merges in (old, new))
    if made_by_old != made_by_new or set(old) != set(new):
        place, (x, y) = next((place, pair) for place, pair in enumerate(zip_longest(old, new)) if pair[0] != pair[1])
        yield Change("setting", f"merge {place + 1:,}", x, y, "error")


def _first_other_score(a: Tokenizer, b: Tokenizer) -> Iterator[Change]:
    old, new = a.splitting.scores, b.splitting.scores
    for token, number in a.plain.items():
        if token not in a.added and number < min(len(old), len(new)) and not are_equal(old[number], new[number]):
            yield Change("setting", f"the score of {token}", old[number], new[number], "error")
            return
