"""Tasks that train nothing, and return the encoder's hidden states, a text's vector, or a head's logits."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mtf_bert.config.embedder import Embedder
from mtf_bert.config.variable_names import POOLER
from mtf_bert.data.features import PACKED_FEATURES
from mtf_bert.graph.task import Outputs, Task, TaskOutput
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tokenization.tokenizer import Row

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs

ENCODE, EMBED, FILL_MASK = "encode", "embed", "fill_mask"
UNSCALED = "unnormalized_embedding"


class SharingTask(Task):
    """On a mesh, up to `most_texts` short texts share a row. They start at its `firsts`."""

    most_texts = 12

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**PACKED_FEATURES, "firsts": ("texts",)}

    def feature_examples(self) -> Row:
        return {"firsts": [0] * self.most_texts}

    @abc.abstractmethod
    def of_text(self, outputs: Outputs, place: int, tokens: slice) -> Outputs:
        """Returns one text's part of a row's outputs."""


@dataclass
class States(SharingTask):
    has_pooler: bool
    export_name = ENCODE

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf
        from mtf_bert.model.bert_model import layers_of
        from mtf_bert.model.pretraining_heads import pool

        model = context.encoder(inputs)
        firsts = ops.lookup(model.get_sequence_output(), inputs["firsts"], model.seq_dim)
        pooled = pool(layers_of(model), firsts, POOLER) if self.has_pooler else firsts
        return TaskOutput({}, {"sequence": mtf.to_float(model.get_sequence_output()), "pooled": mtf.to_float(pooled)})

    def of_text(self, outputs: Outputs, place: int, tokens: slice) -> Outputs:
        return {"sequence": outputs["sequence"][tokens], "pooled": outputs["pooled"][place]}

    def from_export(self, outputs: Outputs) -> Outputs:
        return {"sequence": outputs["last_hidden_state"], "pooled": outputs["pooler_output"]}


class Vectors(SharingTask):
    export_name = EMBED

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        if "max" in embedder.pooling:  # it would need a copy of the states for each text
            self.most_texts = 1

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().features(), "ranks": ("seq",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert.compat import mtf, tf
        from mtf_bert.model.pooling import text_vectors

        (batch, seq), texts = inputs["ranks"].shape.dims, inputs["firsts"].shape.dims[1]
        is_own = mtf.equal(inputs["example_ids"], mtf.range(inputs["ranks"].mesh, texts, tf.int32), [batch, texts, seq])
        vectors = text_vectors(context.encoder(inputs), self._embedder, mtf.to_int32(is_own) * inputs["ranks"])
        return TaskOutput({}, {"vector": vectors})

    def of_text(self, outputs: Outputs, place: int, tokens: slice) -> Outputs:
        return {"vector": outputs["vector"][place]}

    def from_export(self, outputs: Outputs) -> Outputs:
        return {"vector": outputs[UNSCALED]}


class MaskLogits(Task):
    export_name = FILL_MASK

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"position": ("predictions",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert.compat import mtf

        position = inputs["position"]
        _, _, logits = context.encoder(inputs).get_masked_lm_output(position, mtf.zeros_like(position), position)
        return TaskOutput({}, {"logits": mtf.to_float(logits)})

    def from_export(self, outputs: Outputs) -> Outputs:
        return outputs


@dataclass
class HeadLogits(HeadTask):
    """Returns the logits of any head that ends in one dense layer."""

    of_tokens: bool = False

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert.compat import mtf

        labels = mtf.Dimension("labels", len(self.head.labels))
        if not self.of_tokens:
            return TaskOutput({}, {"logits": self.text_logits(inputs, context, labels)})
        model = context.encoder(inputs)
        return TaskOutput({}, {"logits": context.head(model, model.get_sequence_output(), labels, self.name)})
