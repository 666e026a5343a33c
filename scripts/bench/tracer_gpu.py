"""What `Tracer` adds to a training step on a GPU."""

import torch
from harness import Table
from tracer import compare, llama

SMALL = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}

if __name__ == "__main__":
    results = Table(f"Tracer on {torch.cuda.get_device_name()}")
    model = llama("cuda", torch.bfloat16, **SMALL, num_key_value_heads=4, vocab_size=32000)
    compare(results, "Llama of 125M, 4,096 tokens", model, (4, 1024), (10, 20))
    model = llama("cuda", torch.bfloat16, **LARGE, num_key_value_heads=8, vocab_size=128256)
    compare(results, "Llama of 1B, 8,192 tokens", model, (4, 2048), (2, 7))
    results.exit()
