"""ModernBERT in PyTorch alone: flash attention in its global blocks, and FlexAttention in the local ones."""

import functools

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention

from benchmarks.jobs import WINDOW


def _is_near(row, head, query, key):
    return (query - key).abs() <= WINDOW


def _local_attention(length):
    device = torch.empty(0).device
    if device.type == "cuda":
        mask = flex_attention.create_block_mask(_is_near, None, None, length, length, device)
        return functools.partial(flex_attention.flex_attention, block_mask=mask)
    places = torch.arange(length)  # FlexAttention has no backward pass on a CPU
    return functools.partial(functional.scaled_dot_product_attention, attn_mask=_is_near(0, 0, places[:, None], places))


def _norm(width):
    return nn.LayerNorm(width, bias=False)


class _Block(nn.Module):
    def __init__(self, job, attend, theta, is_first):
        super().__init__()
        width, half = job.hidden, job.hidden // job.heads // 2
        self.heads, self.attend = job.heads, attend
        self.qkv, self.output = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.wider, self.narrower = nn.Linear(width, 3 * width, False), nn.Linear(3 * width // 2, width, False)
        self.norms = nn.ModuleList([nn.Identity() if is_first else _norm(width), _norm(width)])
        angles = torch.outer(torch.arange(job.length), theta ** (-torch.arange(half) / half))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def _rotated(self, x):
        first, second = x.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1).to(x.dtype)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(self.attend(self._rotated(q), self._rotated(k), v).transpose(1, 2).flatten(2))
        values, gates = self.wider(self.norms[1](x)).chunk(2, -1)
        return x + self.narrower(functional.gelu(values) * gates)


class ModernBert(nn.Module):
    def __init__(self, job):
        super().__init__()
        width, local = job.hidden, _local_attention(job.length)
        kinds = [(functional.scaled_dot_product_attention, 160_000), (local, 10_000), (local, 10_000)]
        self.words, self.embedded = nn.Embedding(job.vocabulary, width), _norm(width)
        self.blocks = nn.ModuleList(_Block(job, *kinds[n % 3], n == 0) for n in range(job.layers))
        self.transform = nn.Sequential(_norm(width), nn.Linear(width, width, False), nn.GELU(), _norm(width))
        self.word_bias = nn.Parameter(torch.zeros(job.vocabulary))

    def embed(self, ids, **_):
        return self.embedded(self.words(ids))

    def other_losses(self, x, **_):
        return 0
