"""A character GPT. Its recipe is all in config.yaml: decay groups, accumulation and global clipping."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

from raytrain import Family

CHARACTERS = 256


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.projection(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Gpt(Family):
    @dataclass
    class Config:
        context: int = 32
        width: int = 64
        depth: int = 2
        heads: int = 4
        dropout: float = 0.05

    objective = ("cross_entropy", "min")

    def __init__(self, config, train):
        super().__init__()
        model = config.model
        self.tokens = nn.Embedding(CHARACTERS, model.width)
        self.positions = nn.Embedding(model.context, model.width)
        self.blocks = nn.Sequential(
            *(Block(model.width, model.heads, model.dropout) for _ in range(model.depth))
        )
        self.norm, self.head = nn.LayerNorm(model.width), nn.Linear(model.width, CHARACTERS, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    @staticmethod
    def load_data(config):
        """The text of `data.path`, or else the language reference that comes with Python."""
        path, window = config.data.path, config.model.context + 1
        text = path.read_bytes() if path else "\n".join(dict.fromkeys(topics.values())).encode()
        characters = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        train, val = characters.tensor_split([-min(len(text) // 10, 2**14)])
        # A window starts at every character. They are views, and take no memory.
        return {"train": train.unfold(0, window, 1), "val": val.unfold(0, window, window)}

    def forward(self, batch):
        inputs, targets = batch[:, :-1].long(), batch[:, 1:].long()
        logits = self.head(self.norm(self.blocks(self.tokens(inputs) + self.positions.weight)))
        return {"cross_entropy": F.cross_entropy(logits.flatten(0, 1), targets.flatten())}
