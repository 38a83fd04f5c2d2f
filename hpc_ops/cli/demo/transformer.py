"""One small GPT-style model, written in stock PyTorch and on hpc_ops, with the same state dict."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops.nn

HEAD_WIDTH = 64


class Size(NamedTuple):
    layers: int
    heads: int
    vocabulary: int
    batch: int
    length: int

    @property
    def width(self) -> int:
        return self.heads * HEAD_WIDTH


class StockBlock(torch.nn.Module):
    def __init__(self, size: Size, nn: ModuleType = torch.nn) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.projection = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.projection(self.attend(self.attention_norm(x)))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))

    def attend(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class FusedBlock(StockBlock):
    """The GELU and both sums happen inside the kernels of their neighbours."""

    def __init__(self, size: Size) -> None:
        super().__init__(size, hpc_ops.nn)
        self.up.activation = "gelu"

    def forward(self, x: Tensor) -> Tensor:
        update = self.projection(self.attend(self.attention_norm(x)))
        normed, x = self.mlp_norm(update, residual=x)
        return self.down(self.up(normed), residual=x)


class Transformer(torch.nn.Module):
    """Maps tokens and their targets to the loss. Attention and the loss are always torch's."""

    def __init__(self, size: Size, *, fused: bool) -> None:
        super().__init__()
        nn, block = (hpc_ops.nn, FusedBlock) if fused else (torch.nn, StockBlock)
        self.embedding = torch.nn.Embedding(size.vocabulary, size.width)
        self.positions = torch.nn.Parameter(torch.randn(size.length, size.width))
        self.blocks = torch.nn.Sequential(*(block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions)))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
