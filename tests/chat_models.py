"""Small chat models with their tokenizers, as transformers saves them."""

import json

import tokenizers
import torch
import transformers

TEXT_END, TURN_START, TURN_END = 256, 257, 258
TEMPLATE = """{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}"""
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def chat_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    plain.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<|im_end|>", chat_template=TEMPLATE)


def llama(**settings):
    torch.manual_seed(0)
    ids = {"vocab_size": 259, "bos_token_id": None, "eos_token_id": TURN_END}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | ids | settings))


def save_chat_model(folder, **settings):
    llama(**settings).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, *removed, **changes):
    kept = {key: value for key, value in json.loads(path.read_text("utf-8")).items() if key not in removed}
    path.write_text(json.dumps(kept | changes))
