"""These tasks train nothing. They return the encoder's hidden states, or its logits at a masked position."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.config.shapes import POOLER
from mtf_bert.model.bert_model import layers_of
from mtf_bert.model.pretraining_heads import pool
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.training.context import PACKED_FEATURES, Context, Inputs
from mtf_bert.training.task import Task, TaskOutput

MOST_TEXTS = 12


@dataclass
class States(Task):
    """Returns the hidden states of packed rows. Each row holds up to `MOST_TEXTS` texts, which start at `firsts`."""

    has_pooler: bool

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**PACKED_FEATURES, "firsts": ("texts",)}

    def feature_examples(self) -> Row:
        return {"firsts": [0] * MOST_TEXTS}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        model = context.encoder(inputs)
        firsts = ops.lookup(model.get_sequence_output(), inputs["firsts"], model.seq_dim)
        pooled = pool(layers_of(model), firsts, POOLER) if self.has_pooler else firsts
        return TaskOutput({}, {"sequence": mtf.to_float(model.get_sequence_output()), "pooled": mtf.to_float(pooled)})


class MaskLogits(Task):
    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"position": ("predictions",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        position = inputs["position"]
        _, _, logits = context.encoder(inputs).get_masked_lm_output(position, mtf.zeros_like(position), position)
        return TaskOutput({}, {"logits": mtf.to_float(logits)})
