"""A small GPT over characters, with gradient accumulation, autocast, clipping and a warm-up.

It learns from the help texts that ship with Python.
"""

import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import firebrick

ROWS, LENGTH, WIDTH, HEADS, LAYERS = 8, 64, 64, 4, 2
ACCUMULATED, UPDATES = 4, 75

torch.manual_seed(0)
text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        parts = self.project(self.norm_1(x)).split(WIDTH, dim=2)
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.norm_2(x)))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1)))
        return self.head(self.norm(self.blocks(x)))


def rate(update):
    return min((update + 1) / 10, 0.5 + 0.5 * math.cos(math.pi * update / UPDATES))


model = GPT()
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=5e-3, betas=(0.9, 0.95))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


@firebrick.jit
def step(x, y, i):
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
    (loss / ACCUMULATED).backward()
    if (i + 1) % ACCUMULATED == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.item()


for i in range(UPDATES * ACCUMULATED):
    starts = torch.randint(len(text) - LENGTH, (ROWS, 1))
    window = text[starts + torch.arange(LENGTH + 1)]
    loss = step(window[:, :-1], window[:, 1:], i)
    if (i + 1) % 20 == 0:
        print(f"batch {i + 1}: loss {loss:.4f}")
