"""What a tensor is for, as far as its name and shape tell."""

import re

from tensorcheck.dtypes import Kind
from tensorcheck.records import Tensor

# GPT-2's `attn.bias` is a mask, and its `c_attn.bias` is an ordinary bias.
_MASK = re.compile(r"(mask|masked_bias|(^|[._])IGNORE|(^|\.)attn\.bias)\Z")
_TOKEN_TABLE = re.compile(
    r"(^|\.)(wte|shared|embed|embed_(tokens|in|out)|(word|tok|token)_embeddings?|lm_head|output)\.weight\Z"
)


def is_mask(tensor: Tensor) -> bool:
    """Whether it is a mask or a buffer of fill values."""
    return bool(_MASK.search(tensor.name))


def is_token_table(tensor: Tensor) -> bool:
    """Whether it is an embedding or an output head, which has one row for each token."""
    return len(tensor.shape) == 2 and tensor.dtype.kind is Kind.FLOAT and bool(_TOKEN_TABLE.search(tensor.name))
