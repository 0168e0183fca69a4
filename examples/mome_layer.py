"""Put MoME into an attention layer of your own.

python examples/mome_layer.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from megatron_mome import MoME


class Attention(nn.Module):
    def __init__(self, vocab_size, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.memory = MoME(vocab_size, width, heads, head_dim=width // heads, slots=6, top_k=2)

    def forward(self, tokens, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        v = self.memory(tokens, x, v)  # [batch, seq, heads, head_dim]
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


attention = Attention(vocab_size=1000, width=128, heads=4)
tokens, x = torch.randint(1000, (2, 16)), torch.randn(2, 16, 128)
attention(tokens, x).square().mean().backward()

rows_with_gradient = attention.memory.table.grad.flatten(1).any(1).sum().item()
print(f"{len(tokens.unique())} distinct tokens gave a gradient to {rows_with_gradient} of the table's 1000 rows.")
