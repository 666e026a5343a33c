"""Tiny models of five kinds, and ways to plant a fault in one of their modules."""

import math
from contextlib import contextmanager

import torch
import transformers

TOKENS = torch.arange(32).view(2, 16)
TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def text_loss(model):
    return model(input_ids=TOKENS.to(model.device), labels=TOKENS.to(model.device)).loss


def pictures(model):
    return torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).to(model.device)


def decoder(**settings):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | settings)), text_loss


def encoder_decoder():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), text_loss


def mixture_of_experts():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config), text_loss


def resnet():
    """Its ReLUs and its residual sums work in place."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = True
    return model, lambda model: model(pictures(model), labels=torch.tensor([0, 1], device=model.device)).loss


def unet():
    import diffusers  # which takes seconds

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(16, **blocks, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4)
    return model, lambda model: model(pictures(model), 5).sample.square().mean()


ARCHITECTURES = decoder, encoder_decoder, mixture_of_experts, resnet, unet


class BadGradient(torch.autograd.Function):
    """Changes no value, and puts one NaN into the gradient."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return with_one(gradient, math.nan)


def with_one(x, value):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[x.numel() // 3] = value
    return x


FAULTS = {
    "NaN": (lambda x: with_one(x, math.nan), "forward"),
    "Inf": (lambda x: with_one(x, math.inf), "forward"),
    "gradient": (lambda x: BadGradient.apply(x) if x.requires_grad else None, "backward"),
}


@contextmanager
def planted(module, spoil):
    """Spoils the first float that the module returns. Gives a list, which is empty unless that has happened."""
    done = []

    def hook(_module, _inputs, output):
        is_one = torch.is_tensor(output)
        parts = {0: output} if is_one else dict(output if isinstance(output, dict) else enumerate(output))
        key = next((key for key, x in parts.items() if torch.is_tensor(x) and x.is_floating_point()), None)
        spoilt = None if key is None else spoil(parts[key])
        if spoilt is None:
            return None
        done.append(key)
        parts[key] = spoilt
        return spoilt if is_one else type(output)(**parts) if isinstance(output, dict) else tuple(parts.values())

    with module.register_forward_hook(hook):
        yield done
