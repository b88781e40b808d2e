"""PyTorch at its best: the masked-LM head on masked positions only, and fused AdamW."""

import numpy as np
import torch
import transformers


def _onednn_linear(layer, x):
    """PyTorch gives float32 products to MKL, which runs at half of oneDNN's rate on AMD's AVX-512."""
    return torch._C._nn.mkldnn_linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()


def make_product(side, precision):
    """By oneDNN, in float32 where it has no bfloat16."""
    is_narrow = precision == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    square = torch.ones(side, side, dtype=torch.bfloat16 if is_narrow else torch.float32)
    return lambda: float(torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")[0, 0])


def make_step(job, precision, uses_onednn):
    if uses_onednn:
        torch.nn.Linear.forward = _onednn_linear
    config = transformers.BertConfig(
        vocab_size=job.vocabulary,
        hidden_size=job.hidden,
        num_hidden_layers=job.layers,
        num_attention_heads=job.heads,
        intermediate_size=4 * job.hidden,
    )
    model, random = transformers.BertForPreTraining(config).train(), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        x = {name: torch.from_numpy(value).long() for name, value in job.random_batch(random).items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            states = model.bert(x["ids"], x["mask"], x["types"])
            picked = states.last_hidden_state[torch.arange(job.batch)[:, None], x["positions"]]
            words, pairs = model.cls(picked, states.pooler_output)
            loss = torch.nn.functional.cross_entropy(words.flatten(0, 1), x["labels"].flatten())
            loss = loss + torch.nn.functional.cross_entropy(pairs, x["next"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
