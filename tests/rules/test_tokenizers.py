"""Two tokenizers with the same tokens. The libraries say whether they turn a text into the same ids."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import normalizers, pre_tokenizers, processors

import tensorcheck
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.documents.tokenizers import read_tokenizer
from tensorcheck.storage.location import locate
from tests.chat_models import edit_json
from tests.files import alarms, save, weights
from tests.gguf_files import write_gguf

TEXT = "The Café of the 12 other cafés, and then the rest <s> of them  \ufb01"
SPECIAL = ["<s>", "</s>"]
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4  # GGUF's types of tokens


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
    assert tensorcheck.diff(old, new).verdict == "pass"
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
    assert errors(base, converted(base, tmp_path, changes)) == expected


def converted(base, tmp_path, changes):
    stated = json.loads((base / "tokenizer.json").read_text("utf-8"))["model"]
    own = {"model": "gpt2", "tokens": list(stated["vocab"]), "merges": [" ".join(pair) for pair in stated["merges"]]}
    own |= {"pre": "smollm", "add_bos_token": True, "add_eos_token": True, "bos_token_id": 0}
    own |= {"token_type": [CONTROL if token in SPECIAL else NORMAL for token in own["tokens"]]} | changes
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return write_gguf(tmp_path / "model.gguf", {"w": weights(4)}, metadata=metadata)


def test_a_lost_config_makes_the_loader_take_another_class(tmp_path):
    old = with_weights(tmp_path / "old")
    bpe().save(str(old / "tokenizer.json"))
    (old / "config.json").write_text('{"model_type": "llama"}')
    new = shutil.copytree(old, tmp_path / "new")
    (old / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert ids(new) != ids(old)
    assert errors(old, new) == ["the class in tokenizer_config.json"]


def pieces(folder, class_name, **options):
    """Writes a tokenizer that has only a SentencePiece model."""
    with (with_weights(folder) / "tokenizer.model").open("wb") as file:
        options |= {"minloglevel": 2, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT] * 9), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    return folder


def llama(folder):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    return pieces(folder, "LlamaTokenizer", vocab_size=310, **options)


def albert(folder):
    options = {"control_symbols": ["[CLS]", "[SEP]", "[MASK]"], "pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
    (pieces(folder, "AlbertTokenizer", vocab_size=40, **options) / "tokenizer.model").rename(folder / "spiece.model")
    return folder


def saved_again(old, new):
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(with_weights(new))
    return new


def verdicts(a, b):
    """Gives those of `diff` in both directions, and that of `--like`."""
    return {tensorcheck.diff(a, b).verdict, tensorcheck.diff(b, a).verdict, tensorcheck.scan(b, like=a).verdict}


def edit_pieces(file, edit):
    edit(model := ModelProto.FromString(file.read_bytes()))
    file.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("edit", [list.reverse, list.clear, lambda merges: merges.pop(0)])
def test_merges_against_a_sentencepiece_model(tmp_path, edit):
    old = llama(tmp_path / "old")
    new = saved_again(old, tmp_path / "new")
    damaged = edited(new, tmp_path / "damaged", lambda stated: edit(stated["model"]["merges"]))
    assert ids(old) == ids(new) != ids(damaged)
    assert (verdicts(old, new), verdicts(old, damaged)) == ({"pass"}, {"fail"})


def test_merges_in_the_order_of_the_ids_are_excused_only_in_a_save(tmp_path):
    old = llama(tmp_path / "old")
    edit_pieces(old / "tokenizer.model", lambda model: setattr(model.pieces[259], "score", -1e9))  # as in Llama 2
    new = saved_again(old, tmp_path / "new")
    assert (tensorcheck.diff(old, new).verdict, tensorcheck.diff(new, old).verdict) == ("pass", "incomplete")


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=False), "fail"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", add_eos_token=True), "fail"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", keep_accents=True), "fail"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", remove_space=False), "incomplete"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", model_max_length=8), "pass"),
        (lambda folder: edit_pieces(folder / "spiece.model", lambda own: own.ClearField("normalizer_spec")), "fail"),
        (lambda folder: edit_pieces(folder / "spiece.model", lambda own: own.pieces[9].ClearField("score")), "fail"),
    ],
)
def test_albert_without_tokenizer_json(tmp_path, edit, verdict):
    old = albert(tmp_path / "old")
    again = saved_again(old, tmp_path / "again")
    edit(new := shutil.copytree(old, tmp_path / "new"))
    assert verdicts(old, again) == {"pass"}
    assert verdicts(old, new) == verdicts(again, new) == {verdict}


def test_another_sentencepiece_model_beside_the_same_tokenizer_json(tmp_path):
    old = saved_again(llama(tmp_path / "old"), tmp_path / "old")
    new = shutil.copytree(old, tmp_path / "new")
    edit_pieces(new / "tokenizer.model", lambda model: setattr(model.pieces[259], "score", -99))
    assert verdicts(old, new) == {"incomplete"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda stated: stated["normalizer"].update(clean_text=False),
        lambda stated: stated["model"].update(max_input_chars_per_word=3),
        lambda stated: stated["model"].update(unk_token="the"),
    ],
)
@pytest.mark.parametrize("has_json", [False, True])
def test_steps_that_the_class_does_not_build(tmp_path, edit, has_json):
    old = wordpieces(tmp_path / "old")
    new = saved_again(old, tmp_path / "new")
    if has_json:
        shutil.copy(new / "tokenizer.json", old)
    damaged = edited(new, tmp_path / "damaged", edit)
    texts = TEXT, "the\0"
    a, b = (tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (new, damaged))
    assert [a.encode(text).ids for text in texts] != [b.encode(text).ids for text in texts]
    assert ids(damaged) == ids(old)  # so only other readers notice
    assert verdicts(old, new) == {"pass"}
    assert "pass" not in verdicts(old, damaged)


def test_unknown_steps_are_excused_only_in_the_original(base, tmp_path):
    old = shutil.copytree(base, tmp_path / "old")
    config = {"tokenizer_class": "GPT2Tokenizer"} | dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    (old / "tokenizer_config.json").write_text(json.dumps(config))
    new = saved_again(old, tmp_path / "new")
    report = tensorcheck.diff(new, old)
    assert (tensorcheck.diff(old, new).verdict, report.verdict) == ("pass", "incomplete")
    assert "the steps of B are not known" in report.not_checked[0].reason


@pytest.mark.parametrize(
    "name",
    [
        "Bert",
        "MPNet",
        "GPT2",
        "GPTNeoX",
        "Qwen2",
        "Roberta",
        "Whisper",
        "CLIP",
        "Llama",
        "Gemma",
        "T5",
        "XLMRoberta",
        "Albert",
        "Camembert",
    ],
)
def test_the_steps_of_each_class_are_known(tmp_path, name):
    getattr(transformers, f"{name}Tokenizer")().save_pretrained(tmp_path)
    assert read_tokenizer(ConfigFiles(locate(str(tmp_path)))).tokenizer.splitting.is_usual


def as_gguf(path, tokens, **settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (settings | {"tokens": tokens}).items()}
    return write_gguf(path, {"w": weights(4)}, metadata=metadata)


@pytest.mark.parametrize(
    ("token", "kind"),
    [
        ("</s>", NORMAL),
        ("</s>", USER_DEFINED),
        ("<think>", NORMAL),
        ("<think>", CONTROL),
        ("zork", NORMAL),
        ("he", USER_DEFINED),
    ],
)
def test_the_types_of_tokens_in_gguf(base, tmp_path, token, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<think>", "zork", "<|tool|>"])
    tokenizer.save_pretrained(source := with_weights(tmp_path / "source"))
    tokens = sorted(tokenizer.vocab, key=tokenizer.vocab.get)
    merges = [" ".join(pair) for pair in json.loads((source / "tokenizer.json").read_text("utf-8"))["model"]["merges"]]
    settings = {"model": "gpt2", "merges": merges, "add_bos_token": True, "add_eos_token": True, "bos_token_id": 0}
    settings |= {"pre": "smollm"}
    types = dict.fromkeys(tokens, NORMAL) | dict.fromkeys([*SPECIAL, "<|tool|>"], CONTROL)
    types |= {"<think>": USER_DEFINED, "zork": USER_DEFINED}
    sound = as_gguf(tmp_path / "a.gguf", tokens, token_type=list(types.values()), **settings)
    retyped = as_gguf(tmp_path / "b.gguf", tokens, token_type=list((types | {token: kind}).values()), **settings)
    assert errors(source, sound) == errors(sound, source) == []
    assert errors(source, retyped) == errors(retyped, source) == errors(sound, retyped) == [f"the added token {token}"]


def test_the_scores_in_gguf(tmp_path):
    old = llama(tmp_path / "old")
    new = saved_again(old, tmp_path / "new")
    own = ModelProto.FromString((old / "tokenizer.model").read_bytes()).pieces
    tokens, scores = [piece.piece for piece in own], [piece.score for piece in own]
    settings = {"model": "llama", "add_bos_token": False, "token_type": [piece.type for piece in own]}
    sound = as_gguf(tmp_path / "a.gguf", tokens, scores=scores, **settings)
    damaged = as_gguf(tmp_path / "b.gguf", tokens, scores=[-score for score in scores], **settings)
    cut = as_gguf(tmp_path / "c.gguf", tokens, scores=scores[:9], **settings)
    assert errors(old, sound) == errors(new, sound) == []
    assert errors(old, damaged) == errors(sound, damaged) == [f"the score of {tokens[260]}"]
    assert tensorcheck.diff(new, damaged).verdict == tensorcheck.diff(damaged, new).verdict == "incomplete"
    assert "does not have a number for each token" in tensorcheck.diff(sound, cut).not_checked[-1].reason


@pytest.mark.parametrize("legacy", [False, True])
def test_the_space_after_llamas_special_tokens(tmp_path, legacy):
    edit_json((old := llama(tmp_path / "old")) / "tokenizer_config.json", legacy=legacy)
    new = saved_again(old, tmp_path / "new")
    edit_json(new / "tokenizer_config.json", legacy=legacy)
    other = "first" if legacy else "always"
    damaged = edited(new, tmp_path / "damaged", lambda stated: stated["pre_tokenizer"].update(prepend_scheme=other))
    a, b = (tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")) for folder in (new, damaged))
    assert a.encode("<s>the").ids != b.encode("<s>the").ids
    assert (verdicts(old, new), verdicts(old, damaged)) == ({"pass"}, {"fail"})


@pytest.mark.parametrize(("add_prefix_space", "verdict"), [(True, "fail"), (False, "pass")])
def test_a_save_loses_llamas_legacy_option(tmp_path, add_prefix_space, verdict):
    edit_json(
        (old := llama(tmp_path / "old")) / "tokenizer_config.json", legacy=True, add_prefix_space=add_prefix_space
    )
    new = saved_again(old, tmp_path / "new")
    edit_json(new / "tokenizer_config.json", "legacy")  # in case a later version keeps it
    a, b = (transformers.AutoTokenizer.from_pretrained(folder).encode("<s>the") for folder in (old, new))
    assert (a != b) == (verdict == "fail")
    assert verdicts(old, new) == {verdict}


def test_the_older_files_beside_the_same_tokenizer_json(base, tmp_path):
    bpe().model.save(str(old := shutil.copytree(base, tmp_path / "old")))
    new = shutil.copytree(old, tmp_path / "new")
    lines = (old / "merges.txt").read_bytes().splitlines()
    (new / "merges.txt").write_bytes(b"\r\n".join(lines[1:]))
    assert verdicts(old, new) == {"pass"}
    (new / "merges.txt").write_bytes(b"\n".join(lines[:-1]))
    assert verdicts(old, new) == {"incomplete"}
    assert tensorcheck.diff(old, new, ignore="tokenizer-differs").passed
    assert tensorcheck.scan(new, like=old, ignore="tokenizer-differs").passed


def test_an_unknown_class_with_tokenizer_json_on_one_side_only(tmp_path):
    old = pieces(tmp_path / "old", "CamembertTokenizer", vocab_size=40)
    (old / "tokenizer.model").rename(old / "sentencepiece.bpe.model")
    assert "pass" not in verdicts(old, saved_again(old, tmp_path / "new"))
