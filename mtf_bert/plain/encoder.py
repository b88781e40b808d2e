"""The encoder, as in `model/embeddings.py`, `model/stack.py` and `model/bert_model.py`."""

import functools
import operator
from collections.abc import Sequence

from mtf_bert.config.architecture import LayerSpec, blocks, last_layers
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Dim, Part, Place, Role, Weight
from mtf_bert.plain.attention import attend, project_keys_values
from mtf_bert.plain.feedforward import FEEDFORWARDS
from mtf_bert.plain.layers import PlainLayers
from mtf_bert.plain.operations import FIRST, LAST, Operations, Tensor


class PlainEncoder:
    """Runs the whole encoder. Whoever takes its results drops the operations that they don't need."""

    def __init__(
        self, ops: Operations, config: BertConfig, scope: str = MAIN_ENCODER, shares_tables: bool = False
    ) -> None:
        self._ops, self._config = ops, config
        self._layers = PlainLayers(ops, config, f"{scope}/", Place(scope))
        self.heads = self._layers._replace(scope="") if scope == MAIN_ENCODER else self._layers
        """Makes the layers that read its states."""
        self._tables = self._tables_of(MAIN_ENCODER if shares_tables else scope)
        self.word_table = self._tables[0]
        self._keys_values: dict[str, tuple[Tensor, Tensor]] = {}

        self._embeddings, self._distance_vectors = self._embedded(), self._normalized_distances()
        (*lower, last), self._tail = blocks(config), last_layers(config)
        self._before_tail: Tensor = None
        before_last = ops.blocks(lower, self._embeddings, self._run)
        self.states = self._final_norm(ops.blocks([last], before_last, self._run))

    def _tables_of(self, owner: str) -> list[Weight]:
        config, layers = self._config, self._layers._replace(scope=f"{owner}/", place=Place(owner, Part.EMBEDDINGS))
        rows = {"word_embeddings": ("vocab", config.vocab_size)}
        if config.type_vocab_size:
            rows["token_type_embeddings"] = ("token_type_vocab", config.type_vocab_size)
        if config.has_position_table:
            count = config.position_offset + config.max_position_embeddings
            rows["position_embeddings"] = ("max_position_embeddings", count)
        return [layers.weight(f"embeddings/{name}", Role.TABLE, (dim, layers.embedding)) for name, dim in rows.items()]

    def _embedded(self) -> Tensor:
        config, layers = self._config, self._layers.at(Part.EMBEDDINGS).within("embeddings")
        x = functools.reduce(operator.add, map(self._ops.embed, self._tables))
        if config.normalize_embeddings:
            x = layers.normalize(x, layers.embedding)
        x = self._ops.dropout(x, config.layer_output_dropout_prob)
        if config.embedding_size:
            x = layers.dense(x, (layers.embedding,), (layers.hidden,), "projection")
        return x

    def _normalized_distances(self) -> Tensor | None:
        if self._config.position_signal != "disentangled":
            return None
        layers = self._layers.at(Part.EMBEDDINGS).within("encoder")
        dims = (("distances", 2 * self._config.position_buckets), layers.hidden)
        return layers.normalize(self._ops.distance_vectors(layers.weight("distance_embeddings", Role.TABLE, dims)))

    @functools.cached_property
    def _distance_table(self) -> Weight | None:
        if not self._config.has_relative_bias:
            return None
        dims = (("num_heads", self._config.attention_num_heads), ("buckets", DISTANCE_BUCKETS))
        return self._layers.at(Part.EMBEDDINGS).weight("encoder/relative_attention_bias", Role.BIAS, dims)

    def _run(self, x: Tensor, specs: Sequence[LayerSpec], at: Dim | None = None) -> Tensor:
        for spec in specs:
            if at is None and spec in self._tail[:1]:
                self._before_tail = x
            layers = self._layers.at(Part.BLOCK, spec.block).within(spec.scope)
            y = self._branch(layers, layers.normalize(x) if spec.norm_before else x, spec, at)
            x = self._ops.dropout(y, self._config.layer_output_dropout_prob) + x
            if spec.norm_after:
                x = layers.normalize(x)
        return x

    def _branch(self, layers: PlainLayers, x: Tensor, spec: LayerSpec, at: Dim | None) -> Tensor:
        if spec.kind == "convolution":
            taps, hidden = ("taps", self._config.convolution_size), layers.hidden
            y = layers.dense(self._ops.neighbours(self._embeddings, taps[1]), (taps, hidden), (hidden,), "output")
            return self._ops.activate(y, self._config.convolution_activation)
        if spec.kind != "attention":
            return FEEDFORWARDS[spec.kind](layers, x)
        if at is None:
            self._keys_values[spec.scope] = project_keys_values(layers, x, spec)
        return attend(layers, x, self._keys_values[spec.scope], spec, at, self._distance_table, self._distance_vectors)

    def _final_norm(self, x: Tensor) -> Tensor:
        return self._layers.at(Part.FINAL_NORM).normalize(x) if self._config.residual_structure == "direct" else x

    def states_at(self, positions: Dim) -> Tensor:
        """Returns `states` at a few positions. The last layers run only there."""
        if not self._tail or not self._ops.is_worth_picking(positions):
            return self._ops.pick(self.states, positions)
        return self._final_norm(self._run(self._ops.pick(self._before_tail, positions), self._tail, positions))

    def whole_text(self) -> Tensor:
        """Returns the one state that stands for each row, before any pooler."""
        if self._config.pooling == "last":
            return self.states_at(LAST)
        return self.states_at(FIRST) if self._config.pooling == "first" else self._ops.mean(self.states)

    def pooler(self, x: Tensor) -> Tensor:
        if not self._config.has_pooler:
            return x
        hidden = (self._layers.hidden,)
        x = self._layers.at(Part.POOLER).dense(x, hidden, hidden, "pooler", self._config.heads_have_bias)
        return self._ops.activate(x, self._config.pooler_activation)

    @functools.cached_property
    def pooled(self) -> Tensor:
        if self._config.pooling == "late":
            return self._ops.mean(self.pooler(self.states))
        return self.pooler(self.whole_text())
