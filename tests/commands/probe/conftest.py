import shutil
from importlib.resources import files

import pytest

from tests.commands.probe.copies import SIZES


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A chat model that has learnt the start of the built-in text, and one answer, by heart."""
    import tokenizers
    import torch

    from tensorcheck.commands.probe.language import CHAT
    from tests.chat_models import chat_tokenizer, llama

    model, tokenizer, folder = llama(**SIZES), chat_tokenizer(), tmp_path_factory.mktemp("trained")
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    text = files("tensorcheck.commands.probe").joinpath("samples.txt").read_text("utf-8").partition("\n")[2][:128]
    lessons = [
        torch.tensor([tokenizer.encode(own)]) for own in (text, tokenizer.apply_chat_template(CHAT, tokenize=False))
    ]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(60):
        sum(model(input_ids=ids, labels=ids).loss for ids in lessons).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")
