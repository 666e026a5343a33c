"""Compares two models' tokenizers: the id of each token, and how a text is split into them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

from tensorcheck.errors import ReadError
from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked, Rule, Severity
from tensorcheck.records.documents import (
    ADDED_TOKEN,
    CONTROL,
    USER_DEFINED,
    WHOLE_PIECES,
    Change,
    Documents,
    Merges,
    OlderFile,
    Splitting,
    Tokenizer,
)
from tensorcheck.rules.differences import Names, are_equal, both_sides, differing_keys
from tensorcheck.words import counted, listed, spelled

TITLE = "Two models' tokenizers"

TOKENIZER_DIFFERS = Rule(
    "tokenizer-differs",
    "error",
    "A tokenizer that gives other ids than the first model's. A token has another id or is gone; or "
    "the merges, the scores, the normaliser, the pre-tokeniser or the tokens that are put around a text differ; or "
    "only one side has made an added token of a word that both have; or GGUF gives a token another type, or names "
    "another pre-tokeniser; or `model_input_names` differ. The files' formats may differ. New tokens are a note, and "
    "so are the steps that transformers rebuilds when it loads a tokenizer. Reserved tokens may be renamed, or "
    "declared special. A difference that may change the ids, and that cannot be judged, makes the job incomplete.",
    "The weights were trained with other ids, so the model will answer worse or write nonsense. Use its own tokenizer.",
)
WERE_ADDED = "There is nothing to do if they were meant to be added, and their rows were trained."
WAS_REBUILT = "transformers builds these steps itself, and saved its own. Only other readers of tokenizer.json notice."
SET_THE_NAME = "Convert the model again, or set the name with `gguf-new-metadata --pre-tokenizer`."
WAS_REPLACED = "The vocabulary fits the name in GGUF. transformers seems to have replaced the folder's pre-tokeniser."
RESERVED = regex(r"(?i)[<\[].*(reserved|unused|placeholder|dummy|extra|control|special|pad)[_ a-z]*[0-9]+.*[>\]]")
MARKER = regex(r"<.*\w.*>|\[.*\w.*\]")  # such as `<pad>` or `[unused1]`, which is no part of ordinary text
# llama.cpp's converter makes control tokens of these, even if they are not declared special.
LOOKS_SPECIAL = regex(r"<[|\uff5c].*[|\uff5c]>|<(pad|mask|2mass|unused.*)>|\[@BOS@\]")
SEVERAL_DIGITS = regex(r"[0-9]{2,}")
MAX_TOKENS = 1000  # that are listed as changes
PRE_TOKENIZER = "tokenizer.ggml.pre"
PAIRS, MERGE_ORDER = "the ids around a pair of texts", "the order of the merges"


def compare_tokenizers(a: Documents, b: Documents, names: Names) -> tuple[list[Change], list[Finding | NotChecked]]:
    try:
        a, b = _in_full(a), _in_full(b)
    except ReadError as error:
        return [], [_undecided(None, str(error))]
    if not a.tokenizer or not b.tokenizer:
        return [], []
    path = b.tokenizer.path
    changes, findings = _compare_ids(a.tokenizer, b.tokenizer, names)
    if any(change.severity == "error" for change in changes):
        return changes, [*findings]  # it is another tokenizer, of which all else may differ too
    renamed, of_the_name = _compare_pre_tokenizers(a.tokenizer, b.tokenizer, names)
    changes += renamed
    settings = [*_splitting_changes(a.tokenizer, b.tokenizer), *_type_changes(a, b)]
    named = {change.name for change in settings}
    settings += [change for change in _words_kept_whole(a, b) if change.name not in named]
    if a.generates_text:  # and so is never given a pair
        settings = [change for change in settings if change.name != PAIRS]
    errors = [change for change in settings if change.severity == "error"]
    if not errors and (doubt := next(_doubts(a.tokenizer, b.tokenizer, settings, names), None)):
        advice = f"If they should, use the tokenizer's files of {names[0]} for both"
        return changes + settings, [*findings, *of_the_name, _undecided(path, f"{doubt}. {advice}")]
    if shown := errors or settings:
        rest = f"; others that differ: {listed([change.name for change in shown[1:]])}" if shown[1:] else ""
        finding = TOKENIZER_DIFFERS.finding(both_sides(shown[0], names) + rest, path)
        findings.append(finding.excused(None if errors else WAS_REBUILT))
    return changes + settings, [*findings, *of_the_name, *_unstated(a.tokenizer, b.tokenizer)]


def _compare_pre_tokenizers(
    a: Tokenizer, b: Tokenizer, names: Names
) -> tuple[list[Change], list[Finding | NotChecked]]:
    """Judges the name by which a GGUF file chooses one of llama.cpp's pre-tokenisers, against a folder's steps."""
    gguf, folder, source = (a, b, names[1]) if a.reserved else (b, a, names[0])
    if folder.reserved or not gguf.reserved or not gguf.splitting.merges or not gguf.splitting.merges.data:
        return [], []
    name, (known, fitting, replaced) = gguf.splitting.options[PRE_TOKENIZER], folder.splitting.gguf_names
    if name in fitting:
        return [], []
    stated = f"{PRE_TOKENIZER} is {spelled(name)}"
    has_lost_its_pattern = name == "default" and "Split" in folder.splitting.steps.get("pre_tokenizer", ())
    if name not in known and not has_lost_its_pattern:
        unknown = "that name" if known else f"the pre-tokeniser of {source}"
        advice = "Compare their ids for some texts, and if those agree, pass --ignore tokenizer-differs"
        return [], [_undecided(gguf.path, f"{stated}, and {unknown} is not a known one. {advice}")]
    right = fitting[0] if fitting else "a pattern of its own"
    problem = f"{stated}, so llama.cpp splits a text otherwise than {source}, which has {spelled(right)}"
    is_excused = name in replaced and not any(map(SEVERAL_DIGITS.fullmatch, folder.plain))
    finding = TOKENIZER_DIFFERS.finding(problem, gguf.path, advice=SET_THE_NAME)
    finding = finding.excused(WAS_REPLACED if is_excused else None)
    x, y = (name, right) if gguf is a else (right, name)
    return [Change("setting", PRE_TOKENIZER, x, y, finding.severity)], [finding]


def _undecided(path: str | None, why: str) -> NotChecked:
    reason = f"whether the tokenizers split a text alike: {why}"
    return NotChecked(path=path, reason=reason, blocking=True, rule=TOKENIZER_DIFFERS.name)


def _unstated(a: Tokenizer, b: Tokenizer) -> Iterator[NotChecked]:
    """Lists what a GGUF file does not state, and the folder on the other side does."""
    for gguf, folder in (a, b), (b, a):
        if gguf.reserved and not folder.reserved and folder.splitting.merges and len(set(gguf.splitting.scores)) == 1:
            yield NotChecked(path=gguf.path, reason="the merges, since it has no scores", blocking=False)


def _in_full(documents: Documents) -> Documents:
    tokenizer = documents.tokenizer
    return replace(documents, tokenizer=tokenizer.in_full()) if tokenizer and tokenizer.in_full else documents


def _doubts(first: Tokenizer, second: Tokenizer, settings: list[Change], names: Names) -> Iterator[str]:
    """Says what differs, and is known neither to change a text's ids nor to be the work of a sound save."""
    a, b = first.splitting, second.splitting
    for key, value in a.unjudged.items():
        if key in b.unjudged and not are_equal(value, b.unjudged[key]):
            yield both_sides(Change("setting", key, value, b.unjudged[key], "note"), names)
    for name, file in a.older_files.items():
        if not _say_the_same(file, b.older_files.get(name, file)) and not _is_extended(first, second):
            yield f"their files {name} differ"
    are_folders = a.class_name is not None and b.class_name is not None
    for note in settings:
        if note.name.startswith(ADDED_TOKEN) or (note.name == MERGE_ORDER and not (are_folders and b.is_rebuilt)):
            yield both_sides(note, names)
    if not settings and (a.has_json == b.has_json or not are_folders):
        return
    if are_folders and a.has_json != b.has_json and "tokenizer_class" not in a.options:
        yield "only one has a tokenizer.json, and what their class puts around a text is not known"
    # A known class puts its own steps in the place of any, so those of the original say nothing against a save.
    is_replaced = "tokenizer_class" in a.options and not a.is_rebuilt
    for own, name, is_excused in (b, names[1], False), (a, names[0], is_replaced):
        if own.has_json and not own.is_usual and not is_excused:
            difference = both_sides(settings[0], names) if settings else "only one has a tokenizer.json"
            yield f"{difference}, and the steps of {name} are not known to be what transformers builds"


def _say_the_same(a: OlderFile, b: OlderFile) -> bool:
    try:
        return a.data == b.data or a.parse(a.data) == b.parse(b.data)
    except ValueError:
        return False


def _is_extended(a: Tokenizer, b: Tokenizer) -> bool:
    """Whether the second has new tokens that are not added ones, so that its files had to change."""
    return bool(b.plain.keys() - a.plain.keys() - a.added.keys() - b.added.keys())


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
    if is_one_rebuilt and a.class_name == b.class_name == "llama" and (x := _is_legacy(a)) != _is_legacy(b):
        yield Change("setting", "the space after a special token", x, not x, "error")
    if a.merges and b.merges and a.merges.data != b.merges.data:
        yield from _first_other_merge(a.merges, b.merges)
    if a.scores and b.scores:
        yield from _first_other_score(first, second)
    elif a.scores and b.merges:
        yield from _merges_against_scores(second, first)
    elif a.merges and b.scores:
        yield from (change._replace(a=change.b, b=change.a) for change in _merges_against_scores(first, second))
    if not (a.steps and b.steps) or a.has_json != b.has_json:  # they are in different formats
        return
    for key in differing_keys(a.steps, b.steps):
        if key.startswith(ADDED_TOKEN) and (key not in a.steps or second.id_of(key.removeprefix(ADDED_TOKEN)) is None):
            continue  # it is new or was renamed, which the ids show
        is_excused = is_one_rebuilt and (key in b.steps or not key.startswith(ADDED_TOKEN))
        yield Change("setting", key, a.steps.get(key), b.steps.get(key), "note" if is_excused else "error")


def _is_legacy(own: Splitting) -> bool:
    """Whether Llama's class puts a space after special tokens too. Version 5 saves that step, and not the option."""
    if own.is_rebuilt:
        return own.steps.get("pre_tokenizer.0.prepend_scheme") == "always"
    return bool(own.options.get("legacy") and own.options["add_prefix_space"])


def _words_kept_whole(a: Documents, b: Documents) -> Iterator[Change]:
    """Gives the words of both vocabularies that only one side adds, and so cuts out of a text before it is split."""
    old, new = ({*own.tokenizer.added, *own.special_tokens.values()} if own.tokenizer else set() for own in (a, b))
    words = {token for token in old ^ new if not MARKER.fullmatch(token)}
    for own in a.tokenizer, b.tokenizer:
        if not own or "wav2vec2" in str(own.splitting.class_name):  # whose class adds its own words when it is loaded
            return
        words = {word for word in words if own.id_of(word) is not None} - {*own.splitting.steps.get(WHOLE_PIECES, ())}
    for word in sorted(words)[:MAX_TOKENS]:
        x, y = ("kept whole" if word in tokens else None for tokens in (old, new))
        yield Change("setting", ADDED_TOKEN + word, x, y, "error")


def _type_changes(a: Documents, b: Documents) -> Iterator[Change]:
    """Compares GGUF's types of tokens, by which llama.cpp cuts them out of a text, and hides them in an answer."""
    first, second = a.tokenizer, b.tokenizer
    if not first or not second or not (first.reserved or second.reserved):
        return
    old, new = _token_types(a), _token_types(b)
    shared = [token for token in old | new if first.id_of(token) is not None and second.id_of(token) is not None]
    if first.reserved and second.reserved:
        retyped = [token for token in shared if old.get(token) != new.get(token)]
    else:
        source, gguf = (new, first) if first.reserved else (old, second)
        retyped = [token for token in shared if token in source and not _is_converted(token, source[token], gguf)]
    for token in retyped[:MAX_TOKENS]:
        yield Change("setting", ADDED_TOKEN + token, old.get(token, "normal"), new.get(token, "normal"), "error")


def _token_types(documents: Documents) -> dict[str, str]:
    assert documents.tokenizer
    kept_whole = dict.fromkeys([*documents.tokenizer.added, *documents.special_tokens.values()], "kept whole")
    return kept_whole | dict(documents.tokenizer.splitting.token_types)


def _is_converted(token: str, kind: str, gguf: Tokenizer) -> bool:
    """Whether an added token of this type has one in GGUF that llama.cpp's converter may give it."""
    converted = gguf.splitting.token_types.get(token)
    if (kind, converted) == (USER_DEFINED, CONTROL):
        return bool(LOOKS_SPECIAL.fullmatch(token))
    if (kind, converted) == (CONTROL, USER_DEFINED):  # for other kinds, it may not read which tokens are special
        return gguf.splitting.options["tokenizer.ggml.model"] not in ("gpt2", "bert")
    return token in gguf.added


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
    old, new = _scores(a), _scores(b)
    if a.splitting.has_json != b.splitting.has_json:  # transformers lowers the score of `1,` for ALBERT and XLNet
        old = {token: score for token, score in old.items() if not (token.endswith(",") and token[-2:-1].isdigit())}
    for token, score in old.items():
        if token in new and score != new[token] and not are_equal(score, new[token]):
            yield Change("setting", f"the score of {token}", score, new[token], "error")
            return


def _scores(tokenizer: Tokenizer) -> dict[str, float]:
    """Gives the score of each piece that is not added."""
    scores = tokenizer.splitting.scores
    return {token: scores[number] for token, number in tokenizer.plain.items() if token not in tokenizer.added}


def _merges_against_scores(merging: Tokenizer, scoring: Tokenizer) -> Iterator[Change]:
    """Holds a BPE to SentencePiece, which joins any two pieces that make a third, and first those of the best score.

    A change gives the value of `scoring` first.
    """
    assert merging.splitting.merges
    whole = {*merging.added, *scoring.added, *scoring.splitting.steps.get(WHOLE_PIECES, ())}
    scores = {piece: score for piece, score in _scores(scoring).items() if piece not in whole}
    if len(set(scores.values())) == 1:  # llama.cpp's converter had no SentencePiece model to take them from
        return
    expected = {
        f"{piece[:cut]} {piece[cut:]}": piece
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    }
    stated = merging.splitting.merges.parse(merging.splitting.merges.data)
    merges = [merge for merge in stated if whole.isdisjoint([*merge.split(" "), merge.replace(" ", "")])]
    if odd := min(expected.keys() ^ set(merges), default=None):
        x, y = ("made", None) if odd in expected else (None, "made")
        yield Change("setting", f"the merge {odd}", x, y, "error")
        return
    made = [expected[merge] for merge in merges]
    for early, late in pairwise(made):
        if scores[early] < scores[late]:
            # Version 5 of transformers goes by the ids, which in some models are not in the order of the scores.
            is_excused = merging.splitting.is_rebuilt and made == sorted(made, key=scoring.plain.__getitem__)
            severity: Severity = "note" if is_excused else "error"
            yield Change("setting", MERGE_ORDER, f"{late} before {early}", f"{early} before {late}", severity)
            return
