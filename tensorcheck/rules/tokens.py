"""Rules that hold a model's tokenizer, token ids, chat template and embedding to each other."""

import os
from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, Rule
from tensorcheck.records.documents import Compared, Documents, Template, TokenId
from tensorcheck.rules.contexts import CheckpointContext, each_checkpoint
from tensorcheck.words import counted, listed

TITLE = "Tokenizers and templates"

TOKENIZER_MISMATCH = Rule(
    "tokenizer-mismatch",
    "warning",
    "A token whose id is past the embedding's last row. Extra rows are fine, unless a `vocab.txt` fills under 90% of "
    "them. It is an error if a config or the chat template uses such a token, and only a note if all are mask, image "
    "or audio tokens, which a text model is never given.",
    "Tokens were added without `resize_token_embeddings`, or this is another model's tokenizer. Using one of them "
    "crashes.",
    is_damage=True,
)
PLACEHOLDER = regex(r"(?i)<.*(mask|image|audio|video|soft_token).*>|\[mask\]")
LEAST_SHARE = 0.9  # of the rows; the rest may be padding
WAS_CUT = "The file was cut short, or is another model's. Fetch it again."
NEVER_GIVEN = "Published models have such tokens too. There is nothing to do unless you give them to this model."


@each_checkpoint
def tokenizer_mismatch(checkpoint: CheckpointContext) -> Iterator[Finding | Compared]:
    documents = checkpoint.documents
    if not (tokenizer := documents.tokenizer) or not (table := checkpoint.embedding):
        return
    rows, name = table.shape[0], os.path.basename(tokenizer.path)
    if tokenizer.reserved:  # the metadata's tokens are its vocabulary size, which `config-mismatch` compares
        return
    yield Compared(f"{name}: highest token id")
    if name == "vocab.txt" and tokenizer.size < LEAST_SHARE * rows:  # any other file that is cut cannot be parsed
        problem = f"{name} has only {counted(tokenizer.size, 'token')}, but {table.name} has {counted(rows, 'row')}"
        yield TOKENIZER_MISMATCH.finding(problem, tokenizer.path, advice=WAS_CUT)
    if tokenizer.size <= rows:
        return
    beyond = sorted(
        (token for token, number in tokenizer.added.items() if number >= rows), key=tokenizer.added.__getitem__
    )
    problem = f"{name} has ids up to {tokenizer.size - 1:,}, but {table.name} has {counted(rows, 'row')}"
    are_all_added = bool(beyond) and tokenizer.plain_size <= rows + len(beyond)
    if are_all_added:
        problem += f", and so none for {listed(beyond)}"
    if use := next(_users(documents, rows, beyond), None):
        yield TOKENIZER_MISMATCH.finding(f"{problem}; {use}", tokenizer.path, severity="error")
    else:
        are_placeholders = are_all_added and all(map(PLACEHOLDER.fullmatch, beyond))
        yield TOKENIZER_MISMATCH.finding(problem, tokenizer.path).excused(NEVER_GIVEN if are_placeholders else None)


def _users(documents: Documents, rows: int, beyond: list[str]) -> Iterator[str]:
    """Says who uses a token that has no row."""
    assert documents.tokenizer
    for own in _used_ids(documents):
        if rows <= own.number < documents.tokenizer.size:
            yield f"{_source(own)} has {own.key} {own.number:,}"
    for key in "pad_token", *(("eos_token", "bos_token") if documents.generates_text else ()):
        if (token := documents.special_tokens.get(key)) and (documents.tokenizer.id_of(token) or 0) >= rows:
            yield f"the tokenizer's {key} is {token}"
    for template in documents.templates.values():
        for token in beyond:
            if _uses_token(template, token, documents) and not PLACEHOLDER.fullmatch(token):
                yield f"the chat template uses {token}"


BAD_TOKEN_ID = Rule(
    "bad-token-id",
    "error",
    "An end, start or padding id that the vocabulary lacks. It may be in a config or in GGUF's metadata. null and -1 "
    "are fine, and so are the ids in a model that generates no text, but for its padding id. Without a tokenizer, it "
    "reports only a padding id past the embedding, at which loading crashes.",
    "The id is left over from a model with another tokenizer, so generation will not stop, or will crash. Set it to "
    "the id that this tokenizer has for the token.",
    is_damage=True,
)
TAKES_A_PADDING_ID = regex(r"(embed_tokens|word_embeddings|tok_embeddings|shared)\.weight\Z")


@each_checkpoint
def bad_token_id(checkpoint: CheckpointContext) -> Iterator[Finding]:
    documents = checkpoint.documents
    if not documents.token_ids or "tokenizer" in documents.unreadable:
        return
    tokenizer, table, ids = documents.tokenizer, checkpoint.embedding, _used_ids(documents)
    rows = table.shape[0] if table else 0
    stated = size if type(size := documents.settings.values.get("vocab_size")) is int else 0
    if tokenizer and tokenizer.is_exact:
        size, whose = tokenizer.size, "the tokenizer"
        ids = [own for own in ids if not 0 < stated <= own.number < rows]  # a model may add a row for it
    elif table and tokenizer:
        size, whose = max(rows, tokenizer.size), "the vocabulary"
    elif table and TAKES_A_PADDING_ID.search(table.name):
        sizes = (value for key, value in documents.settings.values.items() if key.endswith("vocab_size"))
        size, whose = max([rows, *(size for size in sizes if type(size) is int)]), table.name
        ids = [own for own in ids if own.role == "pad" and os.path.basename(own.path) == documents.config_name]
    else:
        return
    if lacking := [own for own in ids if own.number >= size]:
        path = lacking[0].path
        named = listed([f"{own.key} {own.number:,}" for own in lacking if own.path == path])
        problem = f"{_source(lacking[0])} has {named}, but {whose} has ids only up to {size - 1:,}"
        if others := [own for own in lacking if own.path != path]:
            problem += f"; {_source(others[0])} has {listed([f'{own.key} {own.number:,}' for own in others])}"
        yield BAD_TOKEN_ID.finding(problem, path)


EOS_MISMATCH = Rule(
    "eos-mismatch",
    "warning",
    "Generation that does not stop at the end of a turn. The chat template ends its turns with the tokenizer's "
    "`eos_token`, and the `eos_token_id` of `generation_config.json`, or else of `config.json`, lacks that token.",
    "The model will go on past its answer. Add the id to `eos_token_id` in generation_config.json.",
)


@each_checkpoint
def eos_mismatch(checkpoint: CheckpointContext) -> Iterator[Finding]:
    documents = checkpoint.documents
    tokenizer, stops, token = documents.tokenizer, documents.stops, documents.special_tokens.get("eos_token")
    if not documents.generates_text or stops is None or not token or not tokenizer or not tokenizer.is_exact:
        return
    number = tokenizer.id_of(token)
    if number is None or number in stops or any(stop >= tokenizer.size for stop in stops):  # the last is `bad-token-id`
        return
    if any(_uses_token(template, token, documents) for template in documents.templates.values()):
        stop = next((own for own in documents.token_ids if own.role == "eos"), None)
        ids = listed(list(map(str, sorted(stops))))
        rest = f"{_source(stop)} stops only on {ids}" if stop else "no config stops on it"
        problem = f"The chat template ends a turn with {token} (id {number}), but {rest}"
        yield EOS_MISMATCH.finding(problem, stop.path if stop else checkpoint.path)


BAD_TEMPLATE = Rule(
    "bad-template",
    "error",
    "A chat template that Jinja cannot parse. It is a warning if the template spells a token that the tokenizer's "
    "config declares special, and that the vocabulary lacks. A template is never run.",
    "Every chat will fail. The template was cut short or mistyped, so correct it, or fetch it again.",
    is_damage=True,
)
UNKNOWN_TOKEN = "The token will be split into pieces, or get an id with no trained row. Use the model's own tokenizer."


@each_checkpoint
def bad_template(checkpoint: CheckpointContext) -> Iterator[Finding]:
    documents, tokenizer = checkpoint.documents, checkpoint.documents.tokenizer
    declared = dict.fromkeys(documents.special_tokens.values())
    lacking = [token for token in declared if tokenizer and tokenizer.is_exact and tokenizer.id_of(token) is None]
    for name, template in documents.templates.items():
        subject = "The chat template" if name == "default" else f"The chat template {name}"
        if template.fault:
            yield BAD_TEMPLATE.finding(f"{subject} cannot be parsed: {template.fault.rstrip('.')}", template.path)
        elif used := [token for token in lacking if _uses_token(template, token, documents)]:
            problem = f"{subject} uses the special {listed(used)}, which the vocabulary lacks"
            yield BAD_TEMPLATE.finding(problem, template.path, severity="warning", advice=UNKNOWN_TOKEN)


def _used_ids(documents: Documents) -> list[TokenId]:
    return [own for own in documents.token_ids if documents.generates_text or own.role == "pad"]


def _uses_token(template: Template, token: str, documents: Documents) -> bool:
    """Whether it spells the token, or names it as `eos_token` does."""
    keys = (key for key, text in documents.special_tokens.items() if text == token)
    return any(spelling in template.text for spelling in (token, *keys))


def _source(token_id: TokenId) -> str:
    return os.path.basename(token_id.path)
