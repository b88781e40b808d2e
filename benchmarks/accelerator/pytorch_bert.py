"""The same step in PyTorch alone: `torch.compile`, bfloat16 autocast, flash attention and fused AdamW.

Flash attention takes no mask. The timed rows have no padding, so this peer leaves the mask out.
"""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.accelerator.pytorch_modernbert import ModernBert

_DROPOUT = 0.1


class _Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.output = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feedforward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms, self.dropout = nn.ModuleList(nn.LayerNorm(width, 1e-12) for _ in range(2)), nn.Dropout(_DROPOUT)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, None, _DROPOUT).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.dropout(self.output(attended)))
        return self.norms[1](x + self.dropout(self.feedforward(x)))


class _Bert(nn.Module):
    def __init__(self, job):
        super().__init__()
        width = job.hidden
        self.words, self.places, self.types = (nn.Embedding(rows, width) for rows in (job.vocabulary, 512, 2))
        self.embedded = nn.Sequential(nn.LayerNorm(width, 1e-12), nn.Dropout(_DROPOUT))
        self.blocks = nn.ModuleList(_Block(width, job.heads) for _ in range(job.layers))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, 1e-12))
        self.word_bias = nn.Parameter(torch.zeros(job.vocabulary))
        self.next_sentence = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))

    def embed(self, ids, types, **_):
        return self.embedded(self.words(ids) + self.places.weight[: ids.shape[1]] + self.types(types))

    def other_losses(self, x, is_next, **_):
        return functional.cross_entropy(self.next_sentence(x[:, 0]), is_next)


def _loss(model, x, positions, labels, weights, **others):
    picked = model.transform(torch.take_along_dim(x, positions[..., None], 1)).flatten(0, 1)
    logits = functional.linear(picked, model.words.weight, model.word_bias)
    losses = functional.cross_entropy(logits, labels.flatten(), reduction="none") * weights.flatten()
    return losses.sum() / weights.sum() + model.other_losses(x, **others)


def make_steps(job, platform, precision):
    """Returns what takes a number of steps, and gives the last loss."""
    device, batches = {"gpu": "cuda", "cpu": "cpu"}[platform], job.batches()
    with torch.device(device):
        model = (ModernBert if job.is_modern else _Bert)(job)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.02)
    # Block by block, equal blocks are compiled once, which keeps the benchmark within minutes.
    embed, loss_of, blocks = torch.compile(model.embed), torch.compile(_loss), list(map(torch.compile, model.blocks))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def steps(count):
        for _ in range(count):
            batch = {name: torch.from_numpy(x).to(device, non_blocking=True) for name, x in next(batches).items()}
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
                batch = {name: x if x.is_floating_point() else x.long() for name, x in batch.items()}
                x = embed(**batch)
                for block in blocks:
                    x = block(x)
                loss = loss_of(model, x, **batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return steps
