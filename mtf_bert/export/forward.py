"""What an export computes for one batch. mtf's own dimensions are static, so it runs the plain model."""

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head, head_modules
from mtf_bert.config.variable_names import POOLER
from mtf_bert.export.math import Math
from mtf_bert.export.operations import ExportOperations
from mtf_bert.plain import heads
from mtf_bert.plain.encoder import PlainEncoder
from mtf_bert.plain.operations import FIRST, Tensor


class Forward:
    def __init__(self, config: BertConfig, math: Math, ids: Tensor, mask: Tensor, token_types: Tensor) -> None:
        self._config, self._math = config, math
        self._ops = ExportOperations(config, math, ids, mask, token_types)
        self._encoder = PlainEncoder(self._ops, config)
        self.states = self._encoder.states

    def first_token_pooled(self) -> Tensor:
        """Returns the pooler's output for the first token, or its state if the source has no pooler."""
        x = self._math.gather(self.states, 0, 1)
        return self._encoder.pooler(x) if f"{POOLER}/kernel" in self._math.names else x

    def _whole_text(self) -> Tensor:
        has_pooler = f"{POOLER}/kernel" in self._math.names
        return self._math.gather(self._encoder.pooled if has_pooler else self._encoder.whole_text(), 0, 1)

    def logits(self, name: str, head: Head, reads_tokens: bool) -> Tensor:
        if modules := head_modules(name, head):
            return self.vectors(modules, None)[1]
        x = self.states if reads_tokens else self._whole_text()
        return heads.head_logits(self._encoder, x, len(head.labels), name)

    def mask_logits(self, positions: Tensor) -> Tensor:
        """Returns the masked-LM logits at `positions`, which is [batch, few]."""
        m, ops = self._math, self._ops
        one_hot = ops.is_zero(m.expand(m.cast(positions, float), 2) - ops.places)
        return heads.masked_lm_logits(self._encoder, m.apply("matmul", one_hot, self.states))

    def vectors(self, embedder: Embedder, prompt_length: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns each text's embedding, and its whole vector before any last normalizing."""
        m, ops, hidden = self._math, self._ops, self._config.d_model
        ranks = ops.mask * (ops.places + 1.0)
        if prompt_length is not None:
            ranks *= ops.is_positive(ranks - m.expand(m.cast(prompt_length, float), 1))
        if embedder.pooling == ("cls",) and prompt_length is None:
            pooled = self._encoder.states_at(FIRST)
        else:
            pooled = m.concat([ops.pool(self.states, ranks, mode) for mode in embedder.pooling])
        whole = heads.vector_layers(ops, m.gather(pooled, 0, 1), embedder, hidden)
        kept = m.slice(whole, 1, 0, embedder.asked_width(None, hidden)) if embedder.dimensions else whole
        return ops.unit(kept) if embedder.normalizes else kept, whole
