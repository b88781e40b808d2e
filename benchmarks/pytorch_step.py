"""PyTorch at its best: the masked-LM head on masked positions only, and fused AdamW."""

import itertools

import torch
import transformers


def onednn_linear(layer, x):
    """PyTorch gives float32 products to MKL, which runs at half of oneDNN's rate on AMD's AVX-512."""
    return torch._C._nn.mkldnn_linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()


def make_product(side, precision):
    """By oneDNN, in float32 where it has no bfloat16."""
    is_narrow = precision == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    square = torch.ones(side, side, dtype=torch.bfloat16 if is_narrow else torch.float32)
    return lambda: float(torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")[0, 0])


class PreTraining(torch.nn.Module):
    def __init__(self, job, uses_onednn):
        super().__init__()
        if uses_onednn:
            torch.nn.Linear.forward = onednn_linear
        config = transformers.BertConfig(
            vocab_size=job.vocabulary,
            hidden_size=job.hidden,
            num_hidden_layers=job.layers,
            num_attention_heads=job.heads,
            intermediate_size=4 * job.hidden,
        )
        self.model = transformers.BertForPreTraining(config).train()

    def forward(self, x):
        states = self.model.bert(x["ids"], x["mask"], x["types"])
        picked = states.last_hidden_state[torch.arange(len(x["ids"]))[:, None], x["positions"]]
        words, pairs = self.model.cls(picked.flatten(0, 1), states.pooler_output)
        words_loss = torch.nn.functional.cross_entropy(words, x["labels"].flatten())
        words_loss = words_loss.to_local() if hasattr(words_loss, "to_local") else words_loss
        return words_loss + torch.nn.functional.cross_entropy(pairs, x["is_next"])


def training(job, model, precision, rows=slice(None)):
    """Returns a step on those `rows` of each batch."""
    kinds = [list(each) for _, each in itertools.groupby(sorted(model.parameters(), key=_kind), _kind)]
    optimizer, batches = (
        torch.optim.AdamW([{"params": each} for each in kinds], 1e-4, fused=True),
        job.batches(),
    )

    def step():
        x = {name: torch.from_numpy(value[rows]).long() for name, value in next(batches).items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(x)
        loss.backward()
        norms = [torch.nn.utils.get_total_norm([x.grad for x in each], foreach=True) for each in kinds]
        norm = torch.stack([x.full_tensor() if hasattr(x, "full_tensor") else x for x in norms]).norm()
        for each in kinds:
            torch.nn.utils.clip_grads_with_norm_(each, 1.0, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _kind(parameter):
    """Split and whole tensors can't share a fused kernel."""
    return type(parameter).__name__


def make_step(job, precision, uses_onednn):
    return training(job, PreTraining(job, uses_onednn), precision)
