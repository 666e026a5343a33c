"""Two tokenizers with the same tokens. The libraries say whether they turn a text into the same ids."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import tensorcheck
from tests.chat_models import edit_json
from tests.files import alarms, save, weights
from tests.gguf_files import write_gguf

TEXT = "The Café of the 12 other cafés, and then the rest <s> of them  \ufb01"
SPECIAL = ["<s>", "</s>"]


def with_weights(folder):
    save(folder / "model.safetensors", {"w": weights(4)})
    return folder


def bpe():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = normalizers.NFKC()
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(
        [TEXT], tokenizers.trainers.BpeTrainer(vocab_size=290, show_progress=False, **options)
    )
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return tokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = with_weights(tmp_path_factory.mktemp("base"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe(), bos_token="<s>").save_pretrained(folder)
    return folder


def edited(base, folder, edit):
    file = shutil.copytree(base, folder) / "tokenizer.json"
    edit(stated := json.loads(file.read_text("utf-8")))
    file.write_text(json.dumps(stated))
    return folder


def ids(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]


def errors(a, b):
    return [change.name for change in tensorcheck.diff(a, b).changes if change.severity == "error"]


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda stated: stated.update(post_processor=None), "the ids around a text"),
        (lambda stated: stated["post_processor"].update(cls=["</s>", 1]), "the ids around a text"),
        (lambda stated: stated.update(normalizer={"type": "NFC"}), "normalizer"),
        (lambda stated: stated["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "add_prefix_space"),
        (lambda stated: stated["model"]["merges"].pop(0), "merge 1"),
        (lambda stated: stated["added_tokens"][0].update(lstrip=True), "the added token <s>"),
    ],
)
def test_a_tokenizer_that_gives_other_ids(base, tmp_path, edit, name):
    new = edited(base, tmp_path / "new", edit)
    assert ids(new) != ids(base)
    assert errors(base, new)[0] == name
    assert alarms(new, like=base) == ["error tokenizer-differs"]


def test_other_spellings_of_the_same_steps(base, tmp_path):
    def respell(stated):
        stated["model"]["merges"] = [" ".join(pair) for pair in stated["model"]["merges"]]
        del stated["model"]["byte_fallback"], stated["model"]["type"]
        del stated["pre_tokenizer"]["pretokenizers"][1]["use_regex"]
        stated["normalizer"] = {"type": "Sequence", "normalizers": [stated["normalizer"]]}
        template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 1)])
        stated["post_processor"] = json.loads(processors.Sequence([processors.ByteLevel(), template]).__getstate__())

    new = edited(base, tmp_path / "new", respell)
    assert ids(new) == ids(base)
    assert tensorcheck.diff(base, new).findings == ()


def test_steps_that_the_library_would_refuse(base, tmp_path):
    new = edited(base, tmp_path / "new", lambda stated: stated.update(post_processor=[3]))
    assert alarms(new, like=base) == ["error tokenizer-differs"]


def test_steps_that_a_class_rebuilds_are_a_note(base, tmp_path):
    old, new = shutil.copytree(base, tmp_path / "old"), with_weights(tmp_path / "new")
    (old / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}))
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new)
    assert ids(new) == ids(old)
    assert {change.severity for change in tensorcheck.diff(old, new).changes} == {"note"}
    lost = edited(new, tmp_path / "lost", lambda stated: stated.update(post_processor=None))
    assert ids(lost) != ids(old)
    assert errors(old, lost)[0] == "the ids around a text"


def test_options_beside_a_plain_vocabulary(tmp_path):
    old = with_weights(tmp_path / "old")
    (old / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "The", "the"]))
    (old / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", "do_lower_case": False}))
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new := with_weights(tmp_path / "new"))
    edit_json(new / "tokenizer_config.json", add_prefix_space=True)  # which this class ignores
    assert (ids(new), errors(old, new)) == (ids(old), [])
    edit_json(new / "tokenizer_config.json", "do_lower_case")
    assert ids(new) != ids(old)
    assert errors(old, new)[0] == "do_lower_case"


def wordpieces(folder):
    (with_weights(folder) / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n[unused1]\nthe\nother\nthen")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return folder


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda own: own.add_tokens(["the"]), ["the added token the"]),
        (lambda own: own.add_special_tokens({"pad_token": "the"}), ["the added token the"]),
        (lambda own: own.add_special_tokens({"pad_token": "[unused1]"}), []),
        (lambda own: own.add_special_tokens({"pad_token": "[SEP]"}), []),
    ],
)
def test_a_token_of_the_vocabulary_that_is_added(tmp_path, edit, expected, is_saved_again):
    old, new = wordpieces(tmp_path / "old"), with_weights(tmp_path / "new")
    tokenizer = transformers.AutoTokenizer.from_pretrained(old)
    if is_saved_again:
        tokenizer.save_pretrained(old)
    edit(tokenizer)
    tokenizer.save_pretrained(new)
    assert (ids(new) != ids(old)) == bool(expected)
    assert errors(old, new) == expected
    assert alarms(new, like=old) == ["error tokenizer-differs"] * len(expected)
    assert not expected or errors(new, old) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["input_ids", "attention_mask"], ["model_input_names"]),
        (["input_ids", "attention_mask", "token_type_ids"], []),
    ],
)
def test_the_inputs_that_a_model_is_handed(tmp_path, names, expected):
    old, new = wordpieces(tmp_path / "old"), with_weights(tmp_path / "new")
    transformers.AutoTokenizer.from_pretrained(old, model_input_names=names).save_pretrained(new)
    a, b = (transformers.AutoTokenizer.from_pretrained(folder)("the", "other") for folder in (old, new))
    assert (dict(a) != dict(b)) == bool(expected)
    assert errors(old, new) == errors(new, old) == expected


def test_a_character_tokenizer_adds_its_own_words(tmp_path):
    old, new = with_weights(tmp_path / "old"), with_weights(tmp_path / "new")
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "t", "h", "e", "th"]
    (old / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (old / "tokenizer_config.json").write_text('{"tokenizer_class": "Wav2Vec2CTCTokenizer"}')
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new)
    assert (ids(new), errors(old, new)) == (ids(old), [])


def test_a_piece_that_sentencepiece_keeps_whole_may_be_added(tmp_path):
    old, new = with_weights(tmp_path / "old"), with_weights(tmp_path / "new")
    with (old / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 40, "minloglevel": 2, "hard_vocab_limit": False, "user_defined_symbols": ["the"]}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT] * 9), model_writer=file, **options)
    shutil.copy(old / "tokenizer.model", new)
    (new / "tokenizer_config.json").write_text(json.dumps({"additional_special_tokens": ["the", "s"]}))
    assert errors(old, new) == ["the added token s"]


def test_merges_and_the_first_token_without_tokenizer_json(tmp_path):
    bpe().model.save(str(old := with_weights(tmp_path / "old")))
    config = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
    config |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<s>")
    (old / "tokenizer_config.json").write_text(json.dumps(config))
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new := with_weights(tmp_path / "new"))
    assert (ids(new), errors(old, new)) == (ids(old), [])
    edit_json(old / "tokenizer_config.json", "add_bos_token")
    (old / "merges.txt").write_text("#version: 0.2\n")
    assert errors(new, old) == ["add_bos_token", "merge 1"]


def test_a_sentencepiece_model_with_other_scores_or_another_normalizer(tmp_path):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    with (with_weights(tmp_path / "a") / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 30, "minloglevel": 2, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT] * 9), model_writer=file, **options)
    model = ModelProto.FromString((tmp_path / "a/tokenizer.model").read_bytes())
    model.pieces[5].score, model.normalizer_spec.add_dummy_prefix = -99, False
    (with_weights(tmp_path / "b") / "tokenizer.model").write_bytes(model.SerializeToString())
    assert errors(tmp_path / "a", tmp_path / "b") == [f"the score of {model.pieces[5].piece}", "normalizer_spec"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"add_bos_token": False}, ["add_bos_token"]),
        ({"add_eos_token": False}, ["add_eos_token"]),
        ({"bos_token_id": 1}, ["the id of bos_token"]),
        ({"merges": ["e h"]}, ["merge 1"]),
    ],
)
def test_gguf_against_its_source(base, tmp_path, changes, expected):
    stated = json.loads((base / "tokenizer.json").read_text("utf-8"))["model"]
    own = {"model": "gpt2", "tokens": list(stated["vocab"]), "merges": [" ".join(pair) for pair in stated["merges"]]}
    own |= {"add_bos_token": True, "add_eos_token": True, "bos_token_id": 0} | changes
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    assert errors(base, write_gguf(tmp_path / "model.gguf", {"w": weights(4)}, metadata=metadata)) == expected


def test_a_lost_config_makes_the_loader_take_another_class(tmp_path):
    old = with_weights(tmp_path / "old")
    bpe().save(str(old / "tokenizer.json"))
    (old / "config.json").write_text('{"model_type": "llama"}')
    new = shutil.copytree(old, tmp_path / "new")
    (old / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert ids(new) != ids(old)
    assert errors(old, new) == ["the class in tokenizer_config.json"]
