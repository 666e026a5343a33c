"""What a language model makes of a text, and of a finished answer."""

import math
from collections.abc import Collection, Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from tensorcheck.commands.probe.blocks import Arguments, Runnable
from tensorcheck.commands.probe.inputs import longest_text
from tensorcheck.patterns import regex
from tensorcheck.records.probing import Ending

SHORT, LONG, LONGEST = 256, 1024, 2048  # tokens: alone, against a reference, and of a user's text
MOST_UNKNOWN, FEW_TOKENS, LEAST_BYTES = 0.02, 512, 2  # of a sample that fits; a small vocabulary cannot compress it
COPIED = 64  # tokens that an encoder and a decoder can be asked to copy; t5-small is lost at 256
CHARACTERS_PER_TOKEN = 100  # at the most, so the rest of a long text need not be tokenised
MASK_EVERY = 7
FILLS_MASKS = regex(r"(ForMaskedLM|ForPreTraining|XLMWithLMHeadModel)\Z")
PREDICTS = regex(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|MTModel|ForImageTextToText)\Z")
CHAT = (
    {"role": "user", "content": "What is the capital of France? Answer in one short sentence."},
    {"role": "assistant", "content": "The capital of France is Paris."},
)


class Sample(NamedTuple):
    name: str
    tokens: Any
    is_cut: bool


class Score(NamedTuple):
    loss: float
    guessing: float


def samples_for(tokenizer: Any, config: Any, text: str | None, most: int) -> Iterator[Sample]:
    """Gives the user's text, or else each of the built-in ones that fits the tokenizer."""
    most = COPIED if getattr(config, "is_encoder_decoder", False) else most
    most = min(LONGEST if text is not None else most, longest_text(config) or LONGEST)
    if text is not None:
        yield _sample("the given text", text[: CHARACTERS_PER_TOKEN * most], tokenizer, most)
        return
    for section in _built_in().split("# ")[1:]:
        name, _, own = section.partition("\n")
        ids = tokenizer(own.strip(), add_special_tokens=False)["input_ids"]
        is_compressed = len(tokenizer) <= FEW_TOKENS or len(own.encode()) >= LEAST_BYTES * len(ids)
        unknown = ids.count(tokenizer.unk_token_id)
        is_covered = len(tokenizer.decode(ids)) >= len(own) / 2 and unknown <= MOST_UNKNOWN * len(ids)
        if ids and is_covered and is_compressed:
            yield _sample(name, own.strip(), tokenizer, most)


def all_ids(tokenizer: Any, text: str | None) -> list[int]:
    """Gives the tokens of the user's text, or of all the built-in ones, with those that are added around it."""
    text = _built_in() if text is None else text[: CHARACTERS_PER_TOKEN * LONGEST]
    return list(tokenizer(text)["input_ids"])


def _built_in() -> str:
    return files(__package__).joinpath("samples.txt").read_text("utf-8")


def _sample(name: str, text: str, tokenizer: Any, most: int) -> Sample:
    ids = tokenizer(text, truncation=True, max_length=most)["input_ids"]
    return Sample(name, torch.tensor([ids], dtype=torch.long), len(ids) >= most)


def with_masks(model: Any, tokenizer: Any, tokens: Any) -> Any:
    """Hides some tokens from a model that fills in masks."""
    if not FILLS_MASKS.search(type(model).__name__) or tokenizer.mask_token_id is None:
        return tokens
    masked = tokens.clone()
    masked[0, 3:-1:MASK_EVERY] = tokenizer.mask_token_id
    return masked


def score(model: Any, tokenizer: Any, inputs: dict[str, Any], tokens: Any, logits: Any) -> Score | None:
    """Gives None unless the model predicts text from text. An encoder and a decoder are asked to copy it."""
    given = inputs.get("input_ids")
    if given is None or logits is None or logits.shape[:-1] != tokens.shape or logits.shape[-1] <= int(tokens.max()):
        return None
    logits, wanted, hidden = logits[0], tokens[0].to(logits.device), given[0] != tokens[0].to(given.device)
    if hidden.any():
        logits, wanted = logits[hidden], wanted[hidden]
    elif not PREDICTS.search(type(model).__name__) or len(wanted) < 2:
        return None
    elif "decoder_input_ids" not in inputs:
        logits, wanted = logits[:-1], wanted[1:]
    elif len(wanted) > COPIED or any(hasattr(tokenizer, name) for name in ("tgt_lang", "target_lang")):
        return None  # a translator would put it in another language
    parts = zip(logits.split(128), wanted.split(128), strict=True)
    total = sum(torch.nn.functional.cross_entropy(x.float(), y, reduction="sum").item() for x, y in parts)
    return Score(total / len(wanted), math.log(logits.shape[-1]))


def answered(tokenizer: Any) -> list[int]:
    """Gives a chat up to the last word of its answer. The library renders the template in its sandbox."""
    text = tokenizer.apply_chat_template(list(CHAT), tokenize=False)
    before, answer, _ = text.rpartition(CHAT[-1]["content"])
    if not answer:
        raise ValueError("it leaves out the answer")
    return list(tokenizer(before + answer, add_special_tokens=False)["input_ids"])


def ending_of(model: Runnable, tokenizer: Any, chat: list[int], stops: Collection[int]) -> Ending:
    tokens = torch.tensor([chat], device=model.store.device)
    likeliest = int(model.run(Arguments((), {"input_ids": tokens})).logits[0, -1].argmax())
    return Ending(token=tokenizer.decode([likeliest]), id=likeliest, stops=likeliest in stops)
