"""PyTorch models that are small enough for the emulator."""

import torch
from torch import nn
from torch.nn import functional

WORDS = 23


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.norms[0](x)).chunk(3, -1)
        )
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    def __init__(self, width=16, heads=2, depth=3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))

    def forward(self, words, labels):
        return functional.cross_entropy(self.head(self.blocks(self.embedding(words))).flatten(0, 1), labels.flatten())

    @staticmethod
    def batch(device="cpu", rows=2, length=6):
        words = torch.randint(WORDS, (rows, length), device=device)
        return words, (3 * words + 1) % WORDS


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU(), nn.Conv2d(8, 8, 1))
        self.down, self.head = nn.Conv2d(8, 4, 3, stride=2, padding=1), nn.Linear(4, 5)

    def forward(self, images, labels):
        x = self.stem(images)
        return functional.cross_entropy(self.head(self.down(x + self.branch(x)).mean((2, 3))), labels)

    @staticmethod
    def batch(device="cpu", rows=3):
        return torch.randn(rows, 3, 8, 8, device=device), torch.randint(5, (rows,), device=device)
